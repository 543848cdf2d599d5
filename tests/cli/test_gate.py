import numpy as np
import polars as pl
import pytest

SMALL = "score small.parquet --outcome won --by segment"
CLASSES = "score voters.parquet --class white=white --class black=black --class other=other --outcome race"


@pytest.fixture(autouse=True)
def small(shell, forecasters):
    """Segments of 1, 3, 20 and 200 rows."""
    sizes = [1, 3, 20, *[200] * 10]
    segment = pl.Series("segment", [place for place, size in enumerate(sizes) for _ in range(size)])
    rows = forecasters.head(len(segment)).with_columns(segment, backwards=1 - pl.col("calibrated"))
    rows.write_parquet("small.parquet")


def test_the_lower_end_needs_no_other_option(shell):
    shell(f"{SMALL} --forecast calibrated --fail-above calibration_lower=0.005")
    complaint = shell(f"{SMALL} --forecast backwards --fail-above calibration_lower=0.005", 3)
    assert all(f"segment={place}," in complaint for place in range(3, 13)) and "noise" not in complaint


def test_a_gate_prints_what_it_judges_and_stores_everything(shell):
    command = f"{SMALL} --forecast calibrated --fail-above calibration_lower=0.005"
    printed = shell(command)
    assert all(name in printed for name in ("calibration_lower", "calibration_p_value", "brier", "n_missing"))
    assert "skill_upper" not in printed
    assert "skill_upper" in shell(f"{command} --confidence 0.99")
    shell(f"{command} -o out.parquet")
    assert "skill_upper" in pl.read_parquet("out.parquet").columns


def test_many_calibrated_groups_pass_together(shell):
    rng = np.random.default_rng(0)
    p = rng.choice([0.2, 0.5, 0.8], 400_000)
    rows = pl.DataFrame({"g": np.arange(len(p)) // 200, "p": p, "y": rng.random(len(p)) < p})
    rows.write_parquet("many.parquet")
    command = "score many.parquet --forecast p --outcome y --by g --fail-above calibration_lower=0 -o out.parquet"
    assert "Failed" in shell(f"{command} --confidence 0.99", 3)
    assert "To allow for 2,000 scores" in shell(f"{command} --fail-above brier=0.9")
    rows.with_columns(y=pl.col("y") & (pl.col("g") != 7)).write_parquet("many.parquet")
    assert shell(command, 3).count("Failed") == 1


def test_many_small_groups_of_sharp_forecasts_pass_together(shell):
    rng = np.random.default_rng(0)
    p = rng.beta(0.2, 0.2, 150_000)
    pl.DataFrame({"g": np.arange(len(p)) // 30, "p": p, "y": rng.random(len(p)) < p}).write_parquet("many.parquet")
    command = "score many.parquet --forecast p --outcome y --by g --fail-above calibration_lower=0 -o out.parquet"
    assert "Failed" not in shell(command)


def test_one_high_forecast_does_not_hide_a_shuffle_of_rare_events(shell):
    rng = np.random.default_rng(0)
    p = rng.lognormal(-8, 1, 10**6).clip(max=0.0049)
    rows = pl.DataFrame({"true": p, "shuffled": rng.permutation(p), "y": rng.random(len(p)) < p})
    pl.concat([rows, pl.DataFrame({"true": 0.3, "shuffled": 0.3, "y": False})]).write_parquet("rare.parquet")
    command = "score rare.parquet --outcome y --fail-above calibration_lower=0 --forecast"
    shell(f"{command} true")
    assert "calibration_p_value is" in shell(f"{command} shuffled", 3)


@pytest.mark.parametrize("limit", ["calibration=0.01", "calibration_index=2", "ece=0.05"])
def test_a_failure_that_noise_explains_says_so(shell, limit):
    complaint = shell(f"{SMALL} --forecast calibrated --fail-above {limit} -o s.parquet", 3)
    assert "segment=5, forecast='calibrated'. That is within noise." in complaint and "calibration_lower=" in complaint
    assert "calibration_lower" not in pl.read_parquet("s.parquet").columns
    assert "segment=5, forecast='backwards'.\n" in shell(f"{SMALL} --forecast backwards --fail-above {limit}", 3)


def test_a_lower_end_that_cannot_exist_is_a_usage_error(shell):
    gate = "--fail-above calibration_lower=0.1"
    assert "--top-label" in shell(f"{CLASSES} {gate}", 2)
    assert "Isotonic" in shell(f"{SMALL} --forecast calibrated --buckets isotonic {gate}", 2)
    assert "top_label" in shell(f"{CLASSES} --top-label --buckets graded {gate}")


def test_one_row_with_weight_is_too_little_to_fail(shell):
    pl.DataFrame({"p": [0.5, 0.5], "y": [1, 0], "w": [1, 0]}).write_csv("w.csv")
    assert "calibration_lower" in shell(
        "score w.csv --forecast p --outcome y --weight w --fail-above calibration_lower=0"
    )


def test_the_gate_on_a_comparison(shell):
    compare = "compare forecasters.parquet --outcome won --fail-above lower=0"
    shell(f"{compare} --forecast calibrated --baseline overconfident")
    assert "forecast='overconfident'" in shell(f"{compare} --forecast overconfident --baseline calibrated", 3)
    assert "cannot test" in shell(f"{compare} --fail-above ece=1 --forecast overconfident --baseline calibrated", 2)


@pytest.mark.parametrize("events", [100, 400])
@pytest.mark.parametrize("source", ["log.csv", "log.parquet"])
def test_the_gate_on_segments(shell, events, source):
    log = pl.DataFrame({"g": ["a", "b", "c"] * 1000, "p": 0.2}).with_columns(
        y=pl.int_range(pl.len()).over("g") < pl.when(g="a").then(events).otherwise(200)
    )
    log.write_csv("log.csv")
    log.write_parquet("log.parquet")
    segments = f"segments {source} --forecast p --outcome y --feature g"
    assert "g='a'" in shell(f"{segments} --fail-off-by 1.5 -o found.csv", 3)
    assert pl.read_csv("found.csv")["g", "ratio"].row(0) == ("a", pytest.approx(events / 200))
    shell(f"{segments} --fail-off-by 2")
    shell(f"{segments} --fail-above ratio_lower=1.5", 3 if events > 200 else 0)
    assert "No segment" in shell(f"""{segments} --fail-off-by 1 --where "g != 'a'" """)


def test_a_search_without_rows_does_not_pass(shell):
    pl.DataFrame({"g": ["a"], "p": pl.Series([None], dtype=pl.Float64), "y": 1}).write_parquet("log.parquet")
    assert "nothing was searched" in shell(
        "segments log.parquet --forecast p --outcome y --feature g --fail-off-by 2", 3
    )


def test_a_clustered_log_loss_has_no_lower_end_to_gate_on(shell):
    score = "score voters.parquet --forecast turnout --outcome voted --cluster county --rule log"
    assert "Brier" in shell(f"{score} --fail-above calibration_lower=0.01", 2)


def test_no_rows_do_not_pass_the_gate(shell):
    pl.read_parquet("small.parquet").clear().write_parquet("small.parquet")
    assert "no rows, so brier is unknown" in shell(f"{SMALL} --forecast calibrated --fail-above brier=0.5", 3)


def test_a_p_value_is_no_upper_limit(refused):
    line = "score forecasters.parquet --forecast overconfident --outcome won --fail-above calibration_p_value=0.01"
    assert "calibration_lower=0" in refused(line)
