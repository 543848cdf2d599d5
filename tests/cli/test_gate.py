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
