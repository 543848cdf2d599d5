from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable

ROWS = pl.DataFrame({"g": ["a", "a", "b", "b"], "p": [0.2, 0.6, 0.3, 0.9], "y": [0, 1, 0, 1]})
SCORING = "--forecast p --outcome y"
TARGET = "--target p=0.5 --overwrite"


@pytest.fixture(autouse=True)
def files(shell):
    for name in ("in.parquet", "data/a.parquet", "data/b.parquet"):
        ROWS.write_parquet(name, mkdir=True)
    Path("config").mkdir()
    Path("config/targets.csv").write_text("g,p\na,0.4\nb,0.5\n")
    Path("config/margins.csv").write_text("g,total\na,4\nb,5\n")
    shell("rake in.parquet out --target p=0.5 --save-fit config/fit.parquet")
    Path("link.parquet").symlink_to("in.parquet")
    Path("shortcut").symlink_to("data")
    Path("links").mkdir()
    Path("links/a.parquet").symlink_to("../data/a.parquet")
    Path("targets.csv").symlink_to("config/targets.csv")


@pytest.mark.parametrize(
    "line",
    [
        f"score in.parquet {SCORING} -o in.parquet",
        f"buckets in.parquet {SCORING} -o data/../in.parquet",
        f"compare link.parquet {SCORING} --baseline p -o in.parquet",
        f"report in.parquet {SCORING} -o link.parquet",
        "rollup 'data/*.parquet' -o data/b.parquet",
        "rank-flips links --before p --after p -o data/a.parquet",
        f"score shortcut {SCORING} -o data/a.parquet",
        "rake in.parquet config/targets.csv --targets targets.csv --by g",
        "rake in.parquet config --targets targets.csv --by g --overwrite",
        "rake config/targets.csv config/targets.csv --targets targets.csv --by g",
        "weights in.parquet config/margins.csv --margins config/margins.csv",
        "apply in.parquet config/fit.parquet --fit config/fit.parquet",
        "apply in.parquet config --fit config/fit.parquet --overwrite",
        f"rake in.parquet out {TARGET} --save-fit out/fit.parquet",
        f"rake in.parquet new {TARGET} --save-fit new/fit.parquet",
        f"rake in.parquet new.parquet {TARGET} --save-fit ./new.parquet",
        f"recalibrate data {SCORING} --method logistic --save-fit data/a.parquet",
        f"rake 'data/*.parquet' data/a.parquet {TARGET}",
        f"rake in.parquet '' {TARGET}",
        f"rake in.parquet s3://bucket/out {TARGET} --save-fit s3://bucket/out/fit.parquet",
        f"rake in.parquet s3://bucket/out/ {TARGET} --save-fit s3a://bucket/out",
    ],
)
def test_no_output_destroys_another_file(refused, line):
    refused(line)


@pytest.mark.parametrize(
    "line",
    [
        f"score data {SCORING} -o data/scores.csv",
        f"score shortcut {SCORING} -o data/scores.csv",
        f"score data {SCORING} -o shortcut/scores.csv",
        f"score 'data/*.parquet' {SCORING} -o data/scores.parquet",
        f"report 'dat?' {SCORING} -o data/report.html",
        f"rake data data/raked {TARGET}",
        f"rake 'data/**/*.parquet' data/raked {TARGET} --partition-by g",
    ],
)
def test_no_output_joins_the_input(refused, line):
    assert "next run" in refused(line)


@pytest.mark.parametrize("output", ["data", "shortcut", "."])
def test_a_folder_with_the_input_and_other_data_is_not_replaced(refused, output):
    assert "would be lost" in refused(f"rake data/a.parquet {output} {TARGET}", 1)


@pytest.mark.parametrize(
    "line",
    [
        f"score 'data/*.parquet' {SCORING} -o data/scores.csv",
        f"score data {SCORING} -o data.csv",
        "rake 'data/*.parquet' data/raked --target p=0.5",
        "rake data data/../raked --target p=0.5",
        "rake in.parquet link.parquet --target p=0.5",
        "rake 'data/*.parquet' data --target p=0.5",
        "rake shortcut data --target p=0.5 --partition-by g",
        "rake out out --target p=0.5 --save-fit out.parquet",
        "rake out/../in.parquet out --target p=0.5",
    ],
)
def test_harmless_paths_work_run_after_run(shell, line):
    assert shell(line).count("\n") == shell(line).count("\n")


def test_remote_inputs_are_spared(refused, monkeypatch):
    monkeypatch.setattr("polars_calib.cli.paths.list_files", lambda _: ["s3://bucket/in/a.parquet"])
    assert "destroy" in refused(f"score s3://bucket/in {SCORING} -o s3://bucket/in/a.parquet")
    assert "next run" in refused(f"score 's3://bucket/in/*.parquet' {SCORING} -o s3://bucket/in/b.parquet")


def test_a_hidden_summary_may_lie_in_the_inputs_folder(shell, voters):
    voters.write_parquet("lake/a.parquet", mkdir=True)
    for _ in range(2):
        shell("score lake --forecast turnout --outcome voted -o lake/_scores.json")
    Path("lake/_scores.json").rename("lake/Thumbs.db")
    shell("rake lake lake --target turnout=0.5")


def test_a_hive_key_that_was_not_read_is_not_lost(shell, voters):
    voters.write_parquet("lake/state=OH/a.parquet", mkdir=True)
    assert "would be lost" in shell("rake lake/state=OH/a.parquet lake --target turnout=0.5", 1)


def test_an_empty_commit_does_not_bring_deleted_rows_back(shell, voters):
    voters.write_delta("table")
    voters.head(5).write_delta("table", mode="overwrite")
    max(Path("table/_delta_log").glob("*.json")).write_text("")
    assert "is empty" in shell("score table --forecast turnout --outcome voted", 1)


def test_an_emptied_delta_table_is_said_to_have_no_rows(refused):
    ROWS.write_delta("games")
    DeltaTable("games").delete()
    assert "The Delta table games has no rows." in refused(f"score games {SCORING}", 1)


@pytest.mark.parametrize("stores_keys", [False, True])
@pytest.mark.parametrize("source", ["lake/g=a", "'lake/g=a/*.parquet'"])
def test_a_hive_partition_replaced_in_place_keeps_the_data_sets_schema(shell, source, stores_keys):
    ROWS.lazy().sink_parquet(pl.PartitionBy("lake", key="g", include_key=stores_keys), mkdir=True)
    for _ in range(2):
        shell(f"rake {source} lake/g=a --target p=0.5 --by g")
    shell(f"score lake {SCORING} --by g -o s.parquet")
    assert pl.read_parquet("s.parquet")["mean_forecast"].to_list() == pytest.approx([0.5, 0.6])
    shell("rake lake/g=a elsewhere --target p=0.5")
    assert "g" in pl.read_parquet("elsewhere").columns


@pytest.mark.parametrize("options", ["", "--partition-by y", "--partition-by g --overwrite"])
def test_a_hive_partition_that_would_differ_from_its_neighbours_is_not_replaced(refused, options):
    ROWS.lazy().sink_parquet(pl.PartitionBy("lake", key=["g", "y"], include_key=False), mkdir=True)
    assert "one partition of" in refused(f"rake lake/g=a lake/g=a --target p=0.5 {options}", 1)


def test_one_of_our_own_partitions_is_replaced_with_its_subfolders(shell):
    shell("rake in.parquet lake --target p=0.5 --partition-by g --partition-by y")
    shell("rake lake/g=a lake/g=a --target p=0.5 --partition-by y")
    shell(f"score lake {SCORING}")
