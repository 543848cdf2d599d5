import polars as pl
import pytest
from polars.testing import assert_frame_equal

GAMES = "games.csv --forecast calibrated --outcome won"


@pytest.fixture(autouse=True)
def games_file(shell, forecasters):
    forecasters.write_csv("games.csv")


def test_clusters(shell, forecasters):
    shell(f"score {GAMES} --cluster season --confidence 0.9 -o s.parquet")
    expected = forecasters.calib.score("calibrated", "won", cluster="season", confidence=0.9)
    assert_frame_equal(pl.read_parquet("s.parquet"), expected)
    shell(f"score {GAMES} --cluster season --fail-above calibration_lower=0.001")
    shell(f"report {GAMES} --cluster season -o report.html")


@pytest.mark.parametrize("stored", ["day.csv", "day.parquet"])
def test_stored_buckets_keep_their_intervals(shell, forecasters, stored):
    assert "moment_" not in shell(f"buckets {GAMES} --buckets uniform:2 --confidence 0.9")
    shell(f"buckets {GAMES} --by season --confidence 0.9 -o {stored}")
    shell(f"rollup {stored} --confidence 0.95 -o s.parquet")
    assert_frame_equal(pl.read_parquet("s.parquet"), forecasters.calib.score("calibrated", "won", confidence=0.95))
