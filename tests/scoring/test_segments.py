import datetime
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import stats

import polars_calib as calib
from polars_calib.scoring.segments import tallying

FEATURES = ["country", "device", "age"]
PLANTED = (pl.col("country") == "BR") & (pl.col("device") == "android")


def clicks(seed, rows, factor=1.0):
    """The true rate is the forecast times the factor."""
    rng = np.random.default_rng(seed)
    log = pl.DataFrame(
        {
            "country": pl.Series(["BR", "DE", "IN", "JP"]).gather(rng.integers(0, 4, rows)),
            "device": pl.Series(["android", "ios", "web"]).gather(rng.integers(0, 3, rows)),
            "age": rng.uniform(18, 80, rows),
            "p": rng.beta(2, 20, rows),
            "luck": rng.random(rows),
        }
    )
    return log.with_columns(y=pl.col("luck") < pl.col("p") * factor)


def times(factor, where):
    return pl.when(where).then(factor).otherwise(1.0)


def test_a_finding_has_the_figures_of_its_rows(call):
    log = clicks(0, 100_000, times(1.6, PLANTED))
    (found,) = call(log, "segments", "p", "y", FEATURES).rows(named=True)
    own = log.filter(PLANTED)
    assert [found[name] for name in ["forecast", *FEATURES, "n"]] == ["p", "BR", "android", None, own.height]
    assert (found["mean_forecast"], found["base_rate"]) == approx((own["p"].mean(), own["y"].mean()))
    assert found["ratio"] == approx(own["y"].sum() / own["p"].sum())
    interval = stats.binomtest(own["y"].sum(), own.height).proportion_ci(method="wilson")
    assert (found["ratio_lower"], found["ratio_upper"]) == approx(np.array(interval) / own["p"].mean(), rel=0.005)


@pytest.mark.parametrize(
    "factor, expected",
    [
        (0.7, [(None, None, None)]),
        (times(1.5, pl.col("device") == "web"), [(None, "web", None)]),
        (times(0.0, PLANTED), [("BR", "android", None)]),
        (0.8 * times(2.5, PLANTED), [("BR", "android", None), (None, None, None)]),
        (times(2.0, PLANTED) * times(0.7, pl.col("device") == "ios"), [("BR", "android", None), (None, "ios", None)]),
        (
            times(2.0, pl.col("country") == "DE") * times(1.4, pl.col("device") == "web"),
            [("DE", None, None), (None, "web", None)],
        ),
    ],
)
@pytest.mark.parametrize("records", [1 << 20, 20_000])
def test_one_fault_is_one_row(factor, expected, records, monkeypatch):
    monkeypatch.setattr(tallying, "MOST_RECORDS", records)
    log = clicks(1, 300_000, factor).with_columns(twin=pl.col("country") + pl.col("device").str.len_chars().cast(str))
    assert log.calib.segments("p", "y", FEATURES)[FEATURES].rows() == expected
    assert log.calib.segments("p", "y", [*FEATURES, "twin"]).height == len(expected)


@pytest.mark.parametrize("start", [33.3, 58.0, 71.0])
def test_a_fault_across_ranges_is_one_row(call, start):
    found = call(clicks(2, 300_000, times(2.0, pl.col("age") >= start)), "segments", "p", "y", FEATURES)
    assert found.height == 1 and found["country", "device"].row(0) == (None, None)
    assert float(found["age"].item().removeprefix(">= ")) == approx(start, abs=4)


@pytest.mark.parametrize(
    "feature, label",
    [
        (pl.col("place") % 7 - 3, "-3"),
        ((pl.col("place") % 7 / 10).cast(pl.Float32), "0"),
        (pl.col("place") % 7 == 0, "true"),
        (pl.when(pl.col("place") % 7 > 0).then("age"), "(null)"),
        (pl.when(pl.col("place") % 7 > 0).then("age").otherwise(np.nan), "(null)"),
        (pl.when(pl.col("place") % 7 > 0).then("country").cast(pl.Categorical), "(null)"),
        (pl.lit(datetime.date(2026, 1, 1)) + pl.duration(days=pl.col("place") % 7), "2026-01-01"),
    ],
)
def test_labels(call, feature, label):
    log = (
        clicks(3, 20_000, times(2.0, pl.int_range(pl.len()) % 7 == 0)).with_row_index("place").cast({"place": pl.Int64})
    )
    assert call(log, "segments", "p", "y", feature.alias("f"))["f"].to_list() == [label]


def test_a_label_selects_the_rows_that_were_counted(call, tiny_memory, monkeypatch):
    monkeypatch.setattr(tallying, "MOST_RECORDS", 4000)
    log = (
        clicks(4, 30_000, times(2.5, pl.col("age").is_between(25, 45)))
        .with_columns(x=(pl.col("age") - 50) ** 3)
        .sort("x")
    )
    found = call(log, "segments", "p", "y", "x")
    low, high = map(float, found["x"].item().strip("[)").split(", "))
    assert found["n"].item() == log["x"].is_between(low, high, closed="left").sum()


def test_each_forecaster_has_its_own_findings(call):
    log = clicks(5, 60_000, times(2.0, PLANTED)).with_columns(
        right=pl.col("p") * times(2.0, PLANTED).clip(0, 1 / pl.col("p")), high=pl.when(~PLANTED).then(pl.col("p") * 1.2)
    )
    found = call(log, "segments", ["p", "right", "high"], "y", FEATURES, limit=1)
    assert found["forecast", "country"].rows() == [("p", "BR"), ("high", None)]
    assert call(log, "segments", "p", "y", FEATURES, depth=1).select(pl.col("country", "device").count()).row(0) == (
        1,
        1,
    )
    assert call(log.clear(), "segments", "p", "y", FEATURES).is_empty()


def test_counts_classes_and_partitions_give_the_same():
    log = clicks(6, 40_000, times(2.0, PLANTED)).with_columns(pl.col("p").round(2).clip(0.01, 0.49))
    expected = log.calib.segments("p", "y", FEATURES[:2])
    counts = log.group_by("country", "device", "p").agg(pl.sum("y"), n=pl.len())
    assert_frame_equal(counts.calib.segments("p", "y", FEATURES[:2], trials="n"), expected)
    top = log.calib.segments({True: "p", False: (1 - pl.col("p")).alias("q")}, "y", FEATURES[:2])
    assert top["country", "base_rate"].row(0) == ("BR", approx(1 - expected["base_rate"].item()))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        parts = calib.Partitions(log.sort("country").iter_slices(15_000), executor=executor)
        assert_frame_equal(parts.calib.segments("p", "y", FEATURES[:2]), expected)


def test_a_fault_in_most_values_is_not_taken_for_a_shared_one():
    log = clicks(8, 200_000, times(1.5, pl.col("country") != "BR"))
    assert sorted(log.calib.segments("p", "y", FEATURES)["country"]) == ["DE", "IN", "JP"]


@pytest.mark.parametrize("where, expected", [(True, None), (pl.col("device") == "web", "web")])
def test_a_shift_in_log_odds_is_one_row(where, expected):
    odds = ((pl.col("age") - 50) / 12).exp()
    true_odds = odds * times(1.4, where)
    log = clicks(9, 200_000).with_columns(p=odds / (1 + odds), y=pl.col("luck") < true_odds / (1 + true_odds))
    assert log.calib.segments("p", "y", FEATURES)[FEATURES].rows() == [(None, expected, None)]


def test_a_part_of_a_fault_does_not_stand_for_it():
    log = clicks(10, 100_000).with_columns(p=(pl.col("age") - 17) / 64, constant=pl.lit("a"), empty=None)
    log = log.with_columns(y=pl.col("luck") < pl.col("p") * times(0.5, pl.col("country") == "DE"))
    for other in ("age", "constant", "empty"):
        assert log.calib.segments("p", "y", ["country", other])["country", other].rows() == [("DE", None)]


def test_runs_of_hours_have_their_true_ends():
    hour = (pl.int_range(pl.len()) % 24).alias("hour")
    assert (
        clicks(11, 100_000, times(1.6, hour.is_between(3, 6))).calib.segments("p", "y", hour)["hour"].item() == "3 to 6"
    )


@pytest.mark.parametrize("certain", [0.0, 1.0])
def test_certain_forecasts_in_one_segment_are_one_row(certain):
    log = clicks(12, 40_000).with_columns(p=pl.when(country="DE").then(certain).otherwise("p"))
    found = log.calib.segments("p", "y", FEATURES)
    assert found[FEATURES].rows() == [("DE", None, None)]
    assert found["ratio_upper"].item() == approx(found["ratio"].item(), rel=0.1)


def test_overlapping_faults_are_off_by_more_than_either(call):
    log = clicks(13, 300_000, times(1.3, pl.col("country") == "BR") * times(1.3, pl.col("device") == "web"))
    assert call(log, "segments", "p", "y", FEATURES)["ratio_lower"].max() < 1.5
    assert call(log, "segments", "p", "y", FEATURES, off_by=1.5)[FEATURES].rows() == [("BR", "web", None)]
    assert call(log, "segments", "p", "y", FEATURES, off_by=1.7).is_empty()


def test_certain_forecasts(call):
    rows = pl.DataFrame({"g": [1, 2] * 50, "p": [0.0, 1.0] * 50, "y": [0, 1] * 50})
    assert call(rows, "segments", "p", "y", "g").is_empty()
    assert call(rows.with_columns(y=1), "segments", "p", "y", "g")["g", "ratio", "p_value"].rows() == [
        ("1", np.inf, approx(0))
    ]


@pytest.mark.parametrize(
    "features, options, cause",
    [
        (pl.col("luck").cast(pl.String).alias("user"), {}, "'user' has too many values"),
        ("y", {}, "outcome"),
        ([], {}, "features"),
        (pl.col("age").alias("ratio"), {}, "named like a result"),
        ("age", {"cluster": pl.lit(1)}, "one cluster"),
        ("age", {"depth": 3}, "depth"),
        ("age", {"weight": -pl.col("age")}, "weights"),
    ],
)
@pytest.mark.parametrize("rows", [300, 3000])
def test_bad_requests(call, features, options, cause, rows):
    with pytest.raises(calib.InputError, match=cause):
        call(clicks(7, rows), "segments", "p", "y", features, **options)


def sampled(log, rng, dropped):
    """Keeps one in ten of the rows with this outcome, and weights them back."""
    kept = log.filter((pl.col("y") != dropped) | pl.Series(rng.random(log.height) < 0.1))
    return kept.with_columns(w=times(10.0, pl.col("y") == dropped)), {"weight": "w"}


def repeated(log, rng):
    """Each row comes up to 20 times, with its outcome."""
    rows = log.head(log.height // 4).with_row_index("user")
    return rows[np.repeat(np.arange(rows.height), rng.integers(1, 20, rows.height))], {"cluster": "user"}


def daily_swings(log, rng):
    """Each of 30 days has its own error in each country."""
    day = rng.integers(0, 30, log.height)
    swing = rng.uniform(0.6, 1.4, (30, 4))[day, log["country"].rank("dense").to_numpy() - 1]
    return log.with_columns(day=day, y=pl.col("luck") < pl.col("p") * swing * pl.col("factor")), {"cluster": "day"}


DESIGNS = {
    "plain": lambda log, rng: (log, {}),
    "few events": lambda log, rng: (log.head(log.height // 20), {}),
    "heavy weights": lambda log, rng: (log.with_columns(w=rng.lognormal(0, 1.2, log.height)), {"weight": "w"}),
    "non-events sampled": lambda log, rng: sampled(log, rng, False),
    "events sampled": lambda log, rng: sampled(log, rng, True),
    "repeated rows": repeated,
    "daily swings": daily_swings,
}


def search(design, seed, rows, factor):
    log, options = DESIGNS[design](
        clicks(seed, rows, factor).with_columns(factor=factor), np.random.default_rng(~seed % 2**32)
    )
    return log.calib.segments("p", "y", FEATURES, **options)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_calibrated_forecaster_rarely_has_a_finding(design):
    alarms = sum(search(design, seed, 8000, 1.0).height > 0 for seed in range(60))
    assert alarms <= 6  # 3 would be 5%


@pytest.mark.parametrize("design", [design for design in DESIGNS if design != "few events"])
def test_a_planted_fault_is_found_alone(design):
    found = [search(design, seed, 60_000, times(2.5, PLANTED))[FEATURES].rows() for seed in range(10)]
    assert found.count([("BR", "android", None)]) >= 8


def test_the_one_value_without_a_fault_is_listed_as_an_exception():
    log = clicks(14, 200_000, times(1.5, pl.int_range(pl.len()) % 12 > 0))
    found = log.calib.segments("p", "y", (pl.int_range(pl.len()) % 12).cast(pl.String).alias("shop"))
    assert found["shop", "ratio"].rows() == [(None, approx(1.46, abs=0.03)), ("0", approx(1, abs=0.06))]


def test_sums_in_an_array_find_what_a_group_by_finds(call, monkeypatch):
    rng = np.random.default_rng(0)
    size = 30_000
    features = {name: rng.choice(["x", "y", "z", None], size).tolist() for name in "abcdef"}
    frame = pl.DataFrame({**features, "p": rng.uniform(0.1, 0.3, size), "w": rng.uniform(0.5, 2, size)})
    chance = pl.col("p") * pl.when(pl.col("a").is_null() & (pl.col("f") == "z")).then(2).otherwise(1)
    frame = frame.with_columns(y=chance > pl.Series(rng.random(size)), p=pl.when(pl.col("w") > 0.6).then("p"))
    found = call(frame, "segments", "p", "y", list(features), weight="w")
    assert found["a", "f"].rows() == [("(null)", "z")]
    monkeypatch.setattr(tallying, "MOST_PLACES", 0)
    assert_frame_equal(found, call(frame, "segments", "p", "y", list(features), weight="w"))
