import base64
import json
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime

import polars as pl
import pytest
from deltalake import DeltaTable
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.cli.commands import run
from polars_calib.storage.datasets import Dataset

ROWS = pl.DataFrame(
    {
        "county": ["01001", "a b/c%20", None, "01001"],
        "day": [date(2024, 1, 1), date(2024, 1, 2), date(2024, 1, 1), None],
        "seen": [datetime(2024, 1, 1, 12, tzinfo=UTC)] * 4,
        "p": [0.2, 0.4, 0.6, 0.8],
    }
)


@pytest.fixture
def table(tmp_path):
    """Its folder still holds the files of an overwritten version."""
    path = tmp_path / "lake" / "my table"
    ROWS.with_columns(p=0.9).write_delta(path, delta_write_options={"partition_by": ["county", "day"]})
    ROWS.write_delta(path, mode="overwrite")
    return path


def assert_reads_as(table, expected):
    dataset = Dataset(table)
    assert_frame_equal(dataset.scan().collect().sort("p"), expected)
    assert_frame_equal(
        (dataset.scan_some(dataset.files) if dataset.is_divisible else dataset.scan()).collect().sort("p"), expected
    )


def commit(table, *actions):
    version = DeltaTable(table).version() + 1
    (table / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(table, kind):
    lines = (table / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def test_only_live_files_are_read_with_the_keys_of_the_log(table):
    assert_reads_as(table, ROWS)
    assert len(Dataset(table).files) == len(Dataset(table).heights()) == 4


def test_later_columns_and_fields_are_null_in_older_files(tmp_path):
    old = pl.DataFrame({"p": [0.1], "place": [{"x": 1}]})
    new = pl.DataFrame({"p": [0.2], "place": [{"x": 2, "y": 3}], "weight": [4]})
    old.write_delta(tmp_path)
    new.write_delta(tmp_path, mode="append", delta_write_options={"schema_mode": "merge"})
    assert_reads_as(tmp_path, pl.concat([old, new], how="diagonal_relaxed"))


def test_a_files_own_types_give_way_to_the_tables(tmp_path):
    """Spark stores times without a zone, and a column may have been widened or added since."""
    rows = ROWS.select("p", "seen", count=pl.lit(3, pl.Int64), classes=pl.lit(None, pl.List(pl.Float64)))
    rows.write_delta(tmp_path)
    (file,) = Dataset(tmp_path).files
    as_stored = rows.select("p", pl.col("seen").cast(pl.Datetime("ns")), pl.col("count").cast(pl.Int32))
    as_stored.write_parquet(file)
    assert_frame_equal(Dataset(tmp_path).scan_some([file]).collect(), rows)


@pytest.mark.parametrize(
    "in_table, in_file",
    [
        (pl.Series([1]), pl.Series([0.7])),
        (pl.Series([1]), pl.Series(["01001"])),
        (pl.Series(["a"]), pl.Series([1001])),
        (pl.Series([True]), pl.Series([7])),
        (pl.Series([[0.5]]), pl.Series([["x"]])),
        (pl.Series([[1]], dtype=pl.List(pl.Int8)), pl.Series([[1000]])),
        (pl.Series([{"x": 1}]), pl.Series([{"x": 0.5}])),
        (pl.Series([{"x": 1}]), pl.Series([{"z": 1}])),
    ],
)
def test_a_file_whose_values_would_change_is_refused(tmp_path, in_table, in_file):
    in_table.to_frame("y").write_delta(tmp_path)
    (file,) = Dataset(tmp_path).files
    in_file.to_frame("y").write_parquet(file)
    with pytest.raises(calib.InputError, match=r"Column 'y' is .* in its Delta table"):
        Dataset(tmp_path).scan_some([file])


@pytest.fixture
def thinned_table(tmp_path):
    """Its one file has all of `ROWS`, but a deletion vector leaves only the first and the last."""
    path = tmp_path / "thinned"
    ROWS.write_delta(path)
    added = first_action(path, "add")
    # A portable Roaring bitmap of the rows 1 and 2, in Z85, which is Base85 with another alphabet.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 2)
    digits = "0123456789"
    lower = "abcdefghijklmnopqrstuvwxyz"
    base85 = digits + lower.upper() + lower + "!#$%&()*+-;<=>?@^_`{|}~"
    z85 = digits + lower + lower.upper() + ".-:+=^!/*?&<>()[]{}@%$#"
    inline = base64.b85encode(bitmap).decode().translate(str.maketrans(base85, z85))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 2}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(
        path,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    )
    return path


def test_rows_in_a_deletion_vector_are_left_out(thinned_table):
    assert_reads_as(thinned_table, ROWS[[0, 3]])


def test_partitions_leave_out_the_rows_in_a_deletion_vector(thinned_table, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions.scan_parquet(thinned_table, executor=executor, partition_rows=1)
        parts.calib.rake({"p": 0.3}).sink_parquet(tmp_path / "out")
    expected = ROWS[[0, 3]].calib.rake({"p": 0.3})
    assert_frame_equal(pl.read_parquet(tmp_path / "out").sort("p"), expected)


def test_column_mapping_is_refused(table):
    commit(table, {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}})
    with pytest.raises(calib.InputError, match="column mapping"):
        Dataset(table)


def test_a_commit_between_passes_is_not_seen(table):
    dataset = Dataset(table)
    ROWS.write_delta(table, mode="append")
    assert dataset.scan().collect().height == ROWS.height


def test_an_emptied_table_has_no_rows(table):
    DeltaTable(table).delete()
    assert_reads_as(table, ROWS.clear())


def test_partitions_and_commands_read_the_log(table, tmp_path):
    expected = ROWS.calib.rake({"p": 0.3})
    with ThreadPoolExecutor(2) as executor:
        parts = calib.Partitions.scan_parquet(table, executor=executor)
        parts.calib.rake({"p": 0.3}).sink_parquet(tmp_path / "parts")
    assert run(["rake", str(table), str(tmp_path / "command"), "--target", "p=0.3"]) == 0
    for output in ("parts", "command"):
        assert_frame_equal(pl.read_parquet(tmp_path / output).sort("p"), expected)


@pytest.mark.parametrize("source", ["**/*.parquet", "*", "county=01001", "..", "../*", "../../link"])
def test_part_of_a_table_or_a_folder_around_it_is_refused(table, tmp_path, source):
    (tmp_path / "link").symlink_to(table / "county=01001")
    with pytest.raises(calib.InputError, match="table's own folder"):
        Dataset(table / source)


def test_one_file_of_a_table_is_refused_but_not_its_neighbours(table):
    with pytest.raises(calib.InputError, match="table's own folder"):
        Dataset(Dataset(table).files[0])
    ROWS.write_csv(table / "targets.csv")
    ROWS.write_parquet(table.parent / "plain.parquet")
    assert len(Dataset(table / "targets.csv").files) == len(Dataset(table.parent / "*.parquet").files) == 1


def test_a_table_is_not_replaced_by_its_own_rows(table):
    assert run(["rake", str(table), str(table), "--target", "p=0.3"]) != 0
    assert_reads_as(table, ROWS)


def test_options_for_plain_files_are_refused(table):
    with pytest.raises(calib.InputError, match="hive_partitioning"):
        Dataset(table, hive_partitioning=False)


def test_the_missing_extra_is_named(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(calib.InputError, match='"delta" extra'):
        Dataset(table)


@pytest.mark.parametrize("source", ["", "data", "data/*.parquet", ".."])
@pytest.mark.parametrize(
    "name, log",
    [
        ("Iceberg", "metadata/00001-a.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "schema/schema-0"),
        ("Lance", "_versions/1.manifest"),
        ("Spark streaming", "_spark_metadata/0"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, log, source):
    table = tmp_path / "table"
    ROWS.write_parquet(table / "data" / "0.parquet", mkdir=True)
    (table / log).parent.mkdir()
    (table / log).touch()
    with pytest.raises(calib.InputError, match=f"the {name} format"):
        Dataset(table / source)
