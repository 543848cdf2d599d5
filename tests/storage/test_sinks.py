from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.storage.datasets import Dataset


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


@pytest.mark.parametrize("failure", [PermissionError, KeyboardInterrupt])
def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_place(forecasters, tmp_path, monkeypatch, failure):
    folder = tmp_path / "out"
    forecasters.calib.sink_parquet(folder)
    rename = Path.rename
    failures = [failure("the swap failed")]

    def rename_or_fail_once(source, target):
        if target == folder and failures:
            assert not folder.exists()  # the old one has been moved aside
            raise failures.pop()
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail_once)
    with pytest.raises(failure, match="the swap failed"):
        forecasters.head(1).calib.sink_parquet(folder)
    assert_frame_equal(pl.read_parquet(folder), forecasters)
    assert list(tmp_path.iterdir()) == [folder]


def test_another_tools_folder_is_replaced_only_on_request(forecasters, tmp_path):
    theirs = tmp_path / "out" / "part-00000.parquet"
    theirs.parent.mkdir()
    forecasters.head(1).write_parquet(theirs)
    with pytest.raises(calib.InputError, match="overwrite=True"):
        forecasters.calib.sink_parquet(theirs.parent)
    assert pl.read_parquet(theirs).height == 1
    forecasters.calib.sink_parquet(theirs.parent, overwrite=True)
    assert_frame_equal(pl.read_parquet(theirs.parent), forecasters)


@pytest.mark.parametrize("on_workers", [False, True])
@pytest.mark.parametrize("lake", ["lake", "./my [lake], too"])
def test_one_hive_folder_does_not_replace_the_others(tmp_path, monkeypatch, lake, on_workers):
    monkeypatch.chdir(tmp_path)
    rows = pl.DataFrame({"g": list("aabbcc"), "p": [0.2, 0.4] * 3})
    rows.calib.sink_parquet(lake, partition_by="g")
    with ThreadPoolExecutor(1) as executor:
        part = pl.scan_parquet(f"{lake}/g=a", glob=False)
        raked = (calib.Partitions([part], executor=executor) if on_workers else part).calib.rake({"p": 0.5})
        with pytest.raises(calib.InputError, match="does not write back 'g=b/', 'g=c/'"):
            raked.calib.sink_parquet(tmp_path / lake, partition_by="g")
        assert_frame_equal(pl.read_parquet(lake, glob=False), rows)
        assert list(tmp_path.iterdir()) == [tmp_path / lake]
        raked.calib.sink_parquet(lake, partition_by="g", overwrite=True)
    assert pl.read_parquet(lake, glob=False).height == 2


@pytest.mark.parametrize("read", [pl.read_parquet, lambda path: pl.read_parquet(path).lazy()])
def test_nor_does_one_that_was_read_into_memory(tmp_path, read):
    lake = tmp_path / "my [lake]"
    rows = pl.DataFrame({"g": list("aabbcc"), "p": [0.2, 0.4] * 3})
    rows.calib.sink_parquet(lake, partition_by="g")
    raked = read(next(lake.glob("g=a/*")).read_bytes()).calib.rake({"p": 0.5})
    with pytest.raises(calib.InputError, match="does not write back 'g=b/', 'g=c/'"):
        raked.calib.sink_parquet(lake, partition_by="g")
    assert_frame_equal(pl.read_parquet(lake, glob=False), rows)
    rows.filter(g="a").reverse().calib.sink_parquet(lake, partition_by="g")  # can only mean to drop the others
    assert pl.read_parquet(lake, glob=False).height == 2


@pytest.mark.parametrize("days", [[3, 3], [3, 4], [4]], ids=["late rows", "yesterday and today", "today"])
def test_the_latest_days_do_not_replace_the_others(tmp_path, days):
    rows = pl.DataFrame({"day": [1, 2, 3], "p": 0.5})
    rows.calib.sink_parquet(tmp_path / "lake", partition_by="day")
    with pytest.raises(calib.InputError, match="does not write back 'day=1/', 'day=2/'"):
        pl.DataFrame({"day": days, "p": 0.4}).calib.sink_parquet(tmp_path / "lake", partition_by="day")
    assert_frame_equal(pl.read_parquet(tmp_path / "lake"), rows)


def test_a_whole_new_run_may_lack_a_few_of_the_old_hive_folders(tmp_path):
    for days in ([1, 2, 3], [2, 3, 3, 4]):
        pl.DataFrame({"day": days, "p": 0.5}).calib.sink_parquet(tmp_path / "lake", partition_by="day")
        assert pl.read_parquet(tmp_path / "lake")["day"].to_list() == days


def test_other_rows_replace_all_hive_folders_of_an_earlier_output(forecasters, tmp_path):
    forecasters.calib.sink_parquet(tmp_path / "out", partition_by="season")
    forecasters.head(5).calib.sink_parquet(tmp_path / "out2")
    pl.scan_parquet(tmp_path / "out2").calib.sink_parquet(tmp_path / "out", partition_by="season")
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), forecasters.head(5))


@pytest.mark.parametrize("keys", [(), "won"])
def test_a_whole_data_set_may_be_filtered_or_given_other_keys_in_place(forecasters, tmp_path, keys):
    lake, is_kept = tmp_path / "lake", pl.col("calibrated") > 0.5
    forecasters.calib.sink_parquet(lake, partition_by="season")
    pl.scan_parquet(lake).filter(is_kept).calib.sink_parquet(lake, partition_by="season")
    with pytest.raises(calib.InputError, match="does not write back"):
        pl.scan_parquet(lake / "season=2021").calib.sink_parquet(lake, partition_by=keys)
    pl.scan_parquet(lake).calib.sink_parquet(lake, partition_by=keys)
    assert_frame_equal(pl.read_parquet(lake), forecasters.filter(is_kept), check_row_order=False)


def test_a_computed_key_makes_folders(forecasters, tmp_path):
    forecasters.calib.sink_parquet(tmp_path / "out", partition_by=(pl.col("season") // 2).alias("era"))
    assert sorted(folder.name for folder in (tmp_path / "out").iterdir()) == ["era=1010", "era=1011", "era=1012"]


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_looking_at_our_folder_does_not_make_it_foreign(forecasters, tmp_path, name):
    forecasters.calib.sink_parquet(tmp_path / "out", partition_by="season")
    for folder in (tmp_path / "out", tmp_path / "out" / "season=2021"):
        (folder / name).write_text("icons")
    assert Dataset(tmp_path / "out").scan().collect().height == forecasters.height
    forecasters.head(1).calib.sink_parquet(tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").height == 1


def test_a_file_that_appears_during_the_job_is_not_lost(forecasters, tmp_path):
    forecasters.calib.sink_parquet(tmp_path / "out")
    notes = tmp_path / "out" / "notes.txt"

    def take_notes(batch):
        notes.write_text("theirs")
        return batch

    with pytest.raises(calib.InputError, match="would be lost"):
        forecasters.lazy().map_batches(take_notes).calib.sink_parquet(tmp_path / "out")
    assert notes.exists()


@pytest.mark.parametrize("key, added", [("season", []), ((pl.col("season") // 2).alias("era"), ["era"])])
def test_an_empty_result_can_be_read(forecasters, tmp_path, key, added):
    forecasters.clear().calib.sink_parquet(tmp_path / "out", partition_by=key)
    found = pl.read_parquet(tmp_path / "out")
    assert found.columns == forecasters.columns + added
    assert_frame_equal(found.drop(added), forecasters.clear())


@pytest.mark.parametrize("name", ["county name", "région", "share %", "_id", "a[0]"])
@pytest.mark.parametrize(
    "values",
    [["a/b %20", "", None], [True, None], [0.5], [date(2024, 1, 2)], [datetime(2024, 1, 2, 3)], [time(1, 2, 3, 4)]],
)
def test_keys_come_back_as_they_were(tmp_path, name, values):
    rows = pl.DataFrame({name: values}).with_row_index()
    rows.calib.sink_parquet(tmp_path / "out", partition_by=name)
    assert all(folder.name.startswith(f"{name}=") for folder in (tmp_path / "out").iterdir())
    assert_frame_equal(Dataset(tmp_path / "out").scan().collect().sort("index"), rows)


@pytest.mark.parametrize(
    "name, value",
    [
        *[(name, 1) for name in ["a/b", "a\\b", "a=b", "*", "a%20b", "a\nb", ""]],
        *[("key", value) for value in [timedelta(days=1), b"x", None]],
    ],
)
def test_keys_that_cannot_be_folders_are_refused(tmp_path, name, value):
    with pytest.raises(calib.InputError, match="Cannot partition by"):
        pl.DataFrame({name: [value], "p": [0.5]}).calib.sink_parquet(tmp_path / "out", partition_by=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", ["_hold/part-00000-00000.parquet", "_backup.parquet", "january/part-00000.parquet"])
def test_our_files_that_were_put_elsewhere_in_the_folder_are_not_replaced(forecasters, tmp_path, kept):
    folder = tmp_path / "out"
    forecasters.calib.sink_parquet(folder, partition_by="season")
    (folder / kept).parent.mkdir(exist_ok=True)
    next(folder.glob("season=2021/*")).rename(folder / kept)
    with pytest.raises(calib.InputError, match="would be lost"):
        forecasters.calib.sink_parquet(folder, partition_by="season")


@pytest.mark.parametrize("inside", ["part", "new.parquet", "_delta_log/00000000000000000000.json"])
def test_nothing_is_written_into_a_table(forecasters, tmp_path, inside):
    forecasters.write_delta(tmp_path)
    with pytest.raises(calib.InputError, match="Delta table"):
        forecasters.calib.sink_parquet(tmp_path / inside, overwrite=True)


def test_a_day_is_added_by_writing_to_its_own_folder(tmp_path):
    rows = pl.DataFrame({"date": [date(2024, 11, day) for day in (3, 4, 5)], "p": [0.2, 0.4, 0.6]})
    rows.head(2).calib.sink_parquet(tmp_path / "lake", partition_by="date")
    with pytest.raises(calib.InputError, match="does not write back 'date=2024-11-03/', 'date=2024-11-04/'"):
        rows.tail(1).calib.sink_parquet(tmp_path / "lake", partition_by="date")
    for _ in range(2):
        rows.tail(1).calib.sink_parquet(tmp_path / "lake" / "date=2024-11-05")
        assert_frame_equal(pl.read_parquet(tmp_path / "lake"), rows)
    rows.tail(2).head(1).calib.sink_parquet(tmp_path / "lake" / "date=2024-11-04", overwrite=True)
    assert_frame_equal(pl.read_parquet(tmp_path / "lake"), rows)


def test_a_file_is_not_replaced_by_a_folder(forecasters, tmp_path):
    (tmp_path / "out").write_text("theirs")
    with pytest.raises(calib.InputError, match="a file has that name"):
        forecasters.calib.sink_parquet(tmp_path / "out", overwrite=True)


def test_a_folder_is_not_replaced_by_a_file(forecasters, tmp_path):
    theirs = tmp_path / "fit.parquet" / "notes.txt"
    theirs.parent.mkdir()
    theirs.write_text("theirs")
    fit = forecasters.calib.fit_rake({"calibrated": 0.4})
    with pytest.raises(calib.InputError, match="it exists and is not a file"):
        fit.write_parquet(theirs.parent)
    assert theirs.read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [theirs.parent]


def test_a_damaged_part_is_not_taken_for_ours(forecasters, tmp_path):
    (tmp_path / "part-00000.parquet").write_text("not Parquet")
    with pytest.raises(calib.InputError, match="would be lost"):
        forecasters.calib.sink_parquet(tmp_path)
