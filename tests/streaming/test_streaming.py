import gc
import tempfile
import weakref

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib
from polars_calib.solver import kernels
from polars_calib.streaming import spool

SHARES = {"white": 0.4, "black": 0.2, "other": 0.4}


def counted(frame):
    """A plan of the frame, and how many times it has been read so far."""
    heights = []
    plan = frame.lazy().map_batches(lambda batch: heights.append(batch.height) or batch, streamable=True)
    return plan, lambda: sum(heights) / frame.height


@pytest.mark.parametrize(
    "build, reads",
    [
        (lambda c: c.score(["turnout", "white"], "voted", by="county", confidence=0.9), 1),
        (lambda c: c.buckets(["turnout", "white"], "voted", buckets=calib.Isotonic()), 1),
        (lambda c: c.compare("turnout", "voted", baseline="white"), 1),
        (lambda c: c.rake(SHARES, by="county"), 2),
        (lambda c: c.poststratify({"voted": {True: 5, False: 7}}), 2),
        (lambda c: c.rake(SHARES).calib.rake({"turnout": 0.5}).calib.rake(SHARES, by="age"), 4),
    ],
)
def test_nothing_is_read_until_collect_and_then_little(voters, tiny_memory, build, reads):
    plan, read = counted(voters)
    result = build(plan.calib)
    assert result.collect_schema() and result.explain() and read() == 0
    assert_frame_equal(result.collect(), build(voters.calib))
    assert read() == reads


def test_later_steps_change_no_fit_and_skip_no_guard(voters, tiny_memory):
    bad = voters.lazy().with_columns(pl.when(pl.col("voter") < 11_000).then("turnout").otherwise(9))
    for step in [
        lambda f: f.head(3),
        lambda f: f.filter(pl.col("voter") < 5),
        lambda f: f.select("voter"),
        lambda f: f.select(pl.len()),
        lambda f: f.tail(2).filter(pl.col("turnout") > 0.1),
    ]:
        assert_frame_equal(
            step(voters.lazy().calib.rake({"turnout": 0.5})).collect(), step(voters.calib.rake({"turnout": 0.5}))
        )
        with pytest.raises(calib.InputError):
            step(bad.calib.rake({"turnout": 0.5})).collect()
    with pytest.raises(calib.InputError):
        bad.calib.score("turnout", "voted", by="county").select("county").head(1).collect()


def test_each_collect_fits_afresh(dirichlet):
    versions = [dirichlet]
    plan = dirichlet.lazy().map_batches(lambda _: versions[-1]).calib.rake({"white": 0.3}).calib.rake({"black": 0.3})
    assert plan.head(1).collect().height == 1
    versions.append(dirichlet.select(pl.all() ** 2))
    assert plan.collect().mean().row(0)[:2] == approx((0.3, 0.3))


@pytest.mark.parametrize("method, targets", [("rake", {"p": 0.4}), ("poststratify", {"g": dict.fromkeys("abc", 1)})])
def test_a_source_that_changes_fails_the_job(games, method, targets):
    versions = iter([games.head(2000), games.tail(2000)])
    plan = games.lazy().map_batches(lambda _: next(versions))
    with pytest.raises(calib.InputError, match="changed between two reads"):
        getattr(plan.calib, method)(targets).collect()


@pytest.mark.parametrize(
    "scheme", [calib.Isotonic(), calib.Quantile(7), calib.Exact(), calib.Nearest(), calib.LogOdds()], ids=repr
)
@pytest.mark.parametrize("options", [{}, {"by": ["g", "w"]}, {"by": "g", "weight": "w", "confidence": 0.9}], ids=str)
def test_out_of_core_buckets_are_exact(games, request, scheme, options):
    games = games.with_columns(pl.col("q").round(1)).sort("g")
    expected = games.calib.buckets(["p", "q"], "y", buckets=scheme, **options)
    request.getfixturevalue("tiny_memory")
    assert_frame_equal(
        games.lazy().calib.buckets(["p", "q"], "y", buckets=scheme, **options).collect(), expected, rel_tol=1e-10
    )


@pytest.mark.parametrize("interruption", [None, KeyboardInterrupt])
def test_the_spool_is_in_the_temp_folder_and_goes_away(dirichlet, tiny_memory, tmp_path, monkeypatch, interruption):
    files, opener = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(opener(**options)) or files[-1])
    if interruption:
        monkeypatch.setattr(kernels, "add_shifted", lambda *_: (_ for _ in ()).throw(interruption))
        with pytest.raises(interruption):
            dirichlet.lazy().calib.fit_rake(SHARES)
    else:
        dirichlet.lazy().calib.rake(SHARES).collect()
    assert [file.closed for file in files] == [True] and not list(tmp_path.iterdir())


def test_a_temp_folder_that_cannot_be_written_is_named(dirichlet, tiny_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(OSError, match="TMPDIR"):
        dirichlet.lazy().calib.fit_rake(SHARES)


def test_the_namespace_does_not_keep_a_frame_alive():
    frame = pl.DataFrame({"p": [0.5]})
    frame.calib.rake({"p": 0.4})
    reference = weakref.ref(frame)
    gc.disable()
    try:
        del frame
        assert reference() is None
    finally:
        gc.enable()


def test_many_groups_across_threads_agree_with_polars():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"a": rng.integers(-300, 300, 900_000), "b": rng.integers(0, 300, 900_000), "p": rng.random(900_000)}
    )
    frame = frame.with_columns(pl.col("b").cast(str), y=pl.col("p") > 0.5)
    expected = frame.group_by("a", "b").agg(brier=((pl.col("p") - pl.col("y")) ** 2).mean()).sort("a", "b")
    assert_frame_equal(frame.calib.score("p", "y", by=["a", "b"])["a", "b", "brier"], expected)


def test_an_abandoned_stream_keeps_no_fit_alive(dirichlet, tiny_memory):
    targets = [pl.DataFrame({"white": [0.3]})]
    first = dirichlet.lazy().calib.rake(targets[0].lazy().map_batches(lambda _: targets[-1]))
    stream = pl.concat([first] * 30).calib.rake({"black": 0.3}).collect_batches(chunk_size=10)
    next(stream)
    targets.append(pl.DataFrame({"white": [0.7]}))
    assert first.collect()["white"].mean() == approx(0.7)


def test_a_transform_that_needs_no_column(voters):
    weighted = voters.lazy().calib.poststratify(pl.DataFrame({"total": [5]}))
    assert weighted.select(pl.sum("calibrated_weight")).collect().item() == approx(5)


@pytest.mark.parametrize("values", [[0.5, 0.25, 1, 0, 2**-30], [0.5, 0.25, 1, 0, 0.1], [1e300] * 5])
def test_the_spool_loses_no_digit(values):
    kept = spool.Spool(0)
    (found,) = kept[kept.append([np.array(values)])]
    assert found.dtype == np.float64 and found.tolist() == values
    kept.close()


@pytest.mark.parametrize(
    "change",
    [
        pl.when(pl.col("voter") == 7).then(pl.lit("01003")).otherwise("county").alias("county"),
        pl.when(pl.col("voter") == 7).then(pl.lit("new")).otherwise("county").alias("county"),
        pl.when(pl.col("voter") == 7).then(0.01).otherwise("turnout").alias("turnout"),
    ],
)
def test_one_changed_row_fails_the_job(voters, change):
    versions = iter([voters, voters.with_columns(change)])
    plan = voters.lazy().map_batches(lambda _: next(versions))
    with pytest.raises(calib.InputError, match="changed between two reads"):
        plan.calib.rake({"turnout": 0.5}, by=["county", "age"]).collect()


def test_a_fit_too_long_to_join_whole_is_applied_in_order(call):
    rng = np.random.default_rng(0)
    groups = 70_000
    shares = rng.uniform(0.1, 0.9, groups)
    targets = pl.DataFrame({"g": np.arange(groups), "p": shares})
    fit = targets.with_columns(p=0.5).calib.fit_rake(targets, by="g")
    group = rng.integers(0, groups + 500, 200_000)
    rows = {"g": group, "p": 0.5}
    found = call(rows, "apply", fit, unmatched="keep")
    assert found["p"].to_numpy() == pytest.approx(np.append(shares, [0.5] * 500)[group], abs=1e-8)
    with pytest.raises(calib.InputError, match=f"must be in the fit, but {(group >= groups).sum():,} rows"):
        call(rows, "apply", fit)
