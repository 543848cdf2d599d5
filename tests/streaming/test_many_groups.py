"""Many groups are added up in pieces, and joined by their place. Neither may change an answer."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.streaming import bin_sums, summing


@pytest.fixture
def rows():
    """Small groups, in some of which a forecaster has no row that counts."""
    rng = np.random.default_rng(0)
    size = 3000
    trials = rng.integers(0, 3, size)
    columns = {"p": rng.random(size), "q": rng.random(size), "w": rng.integers(0, 3, size), "trials": trials}
    frame = pl.DataFrame(columns).with_columns(y=rng.binomial(trials, 0.4), g=rng.integers(0, 900, size))
    return frame.with_columns(pl.when(pl.Series(rng.random(size) < 0.7)).then(name) for name in ("p", "q", "y"))


@pytest.mark.parametrize("dense_values", [2000, 100_000, 10**8])
@pytest.mark.parametrize("by", [[], ["g"]])
def test_each_groups_loss_stays_with_its_forecaster(call, rows, tiny_memory, monkeypatch, by, dense_values):
    monkeypatch.setattr(bin_sums, "MOST_DENSE_VALUES", dense_values)
    scores = call(rows, "score", ["p", "q"], "y", by=by, weight="w", trials="trials")
    for name in ("p", "q"):
        p, events, trials, weight = pl.col(name), pl.col("y"), pl.col("trials"), pl.col("w")
        loss = weight * (events * (1 - p) ** 2 + (trials - events) * p**2)
        mass = (weight * trials).filter(loss.is_not_null()).sum()
        brier = pl.when(mass > 0).then(loss.sum() / mass).alias("brier")
        expected = rows.group_by(by).agg(brier).sort(by) if by else rows.select(brier)
        assert_frame_equal(scores.filter(forecast=name).select(*by, "brier"), expected, rel_tol=1e-12)


def test_a_lazy_rake_of_many_groups_can_run_twice_in_one_query(rows, tiny_memory):
    rows = rows.drop_nulls("p").with_columns(pl.when(pl.col("g") > 5).then("g"))
    raked = rows.lazy().calib.rake({"p": 0.3}, by="g")
    halves = pl.collect_all([raked.filter(pl.col("w") > 0), raked.filter(pl.col("w") == 0)])
    means = pl.concat(halves).group_by("g").agg(pl.col("p").mean())
    assert means.height == rows["g"].n_unique()
    np.testing.assert_allclose(means["p"], 0.3, rtol=1e-8)


def test_lazy_and_short_targets_give_the_same_rake(rows):
    rows = rows.drop_nulls("p")
    targets = rows.select("g").unique().with_columns(p=0.2 + pl.col("g") / 2000)
    gathered = rows.lazy().calib.rake(calib.Margin(targets.lazy(), by="g")).collect()
    assert_frame_equal(gathered, rows.lazy().calib.rake(targets, by="g").collect())


def test_an_infinite_loss_spoils_no_other_sum(call):
    """Shuffled groups add up each two terms as one complex number."""
    rng = np.random.default_rng(1)
    size = 5000
    columns = {"p": rng.uniform(-0.05, 1, size).clip(0), "y": rng.random(size) < 0.4, "w": rng.random(size)}
    frame = pl.DataFrame(columns).with_columns(g=rng.integers(0, 500, size))
    p, weight = pl.col("p"), pl.col("w")
    loss = -pl.when("y").then(p).otherwise(1 - p).log()
    expected = frame.group_by("g").agg(
        mean_forecast=(weight * p).sum() / weight.sum(), log_loss=(weight * loss).sum() / weight.sum()
    )
    assert 0 < expected["log_loss"].is_infinite().sum() < expected.height
    scores = call(frame, "score", "p", "y", by="g", weight="w", rule="log")
    assert_frame_equal(scores.select(expected.columns), expected.sort("g"), rel_tol=1e-12)


def test_a_frame_of_many_short_chunks_is_raked_row_for_row(rows):
    rows = rows.drop_nulls("p")
    chunked = pl.concat(rows.iter_slices(7), rechunk=False)
    with pl.Config(streaming_chunk_size=7):
        raked = pl.concat([chunked] * 15, rechunk=False).calib.rake({"p": 0.3}, by="g")
    assert_frame_equal(raked, pl.concat([rows.calib.rake({"p": 0.3}, by="g")] * 15), abs_tol=1e-7)


@pytest.mark.parametrize("dense_values", [1, 10**8])
def test_a_total_goes_to_a_bucket_that_has_rows(monkeypatch, dense_values):
    """An empty bucket may be dropped later, as when partitions are merged."""
    monkeypatch.setattr(bin_sums, "MOST_DENSE_VALUES", dense_values)
    contribution = summing.Contribution(pl.col("bucket") * 2, {"n": pl.col("n"), "loss": pl.col("loss")})
    options = {"buckets": 5, "event_parts": {}, "planned": False, "total_only": "loss"}
    collector = summing.Summing(contributions=[contribution], **options).collector()
    collector.add(pl.DataFrame({"bucket": [1, 3], "n": [0.0, 2.0], "loss": [0.0, 0.68]}), None, 1)
    assert collector.result(1).select("bucket", "n", "loss").rows() == [(3, 2, 0.68)]
