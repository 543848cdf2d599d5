import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib


@pytest.mark.parametrize("name, keys", [("out.parquet", ()), ("out", ()), ("out", "season")])
def test_an_output_may_replace_its_input_and_survives_a_failed_job(forecasters, tmp_path, name, keys):
    path = tmp_path / name
    forecasters.calib.sink_parquet(path, partition_by=keys)
    bad = pl.scan_parquet(path).with_columns(pl.col("calibrated") * 100).calib.rake({"calibrated": 0.4})
    with pytest.raises(calib.InputError, match="percentages"):
        bad.calib.sink_parquet(path, partition_by=keys)
    assert_frame_equal(pl.read_parquet(path), forecasters)
    pl.scan_parquet(path).calib.rake({"calibrated": 0.4}).calib.sink_parquet(path, partition_by=keys)
    assert_frame_equal(pl.read_parquet(path), forecasters.calib.rake({"calibrated": 0.4}))
    assert list(tmp_path.iterdir()) == [path]


def test_another_tools_folder_is_replaced_only_on_request(forecasters, tmp_path):
    theirs = tmp_path / "out" / "part-00000.parquet"
    theirs.parent.mkdir()
    forecasters.head(1).write_parquet(theirs)
    with pytest.raises(calib.InputError, match="overwrite=True"):
        forecasters.calib.sink_parquet(theirs.parent)
    assert pl.read_parquet(theirs).height == 1
    forecasters.calib.sink_parquet(theirs.parent, overwrite=True)
    assert_frame_equal(pl.read_parquet(theirs.parent), forecasters)


def test_a_computed_key_makes_folders(forecasters, tmp_path):
    forecasters.calib.sink_parquet(tmp_path / "out", partition_by=(pl.col("season") // 2).alias("era"))
    assert sorted(folder.name for folder in (tmp_path / "out").iterdir()) == ["era=1010", "era=1011", "era=1012"]
