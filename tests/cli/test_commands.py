import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib
from polars_calib.cli.commands import cli

SCORE = "score forecasters.parquet --forecast overconfident --forecast calibrated --outcome won"
RAKE = "rake voters.parquet out.parquet"
BOTH = ["overconfident", "calibrated"]


@pytest.mark.parametrize(
    "name, read", [("s.parquet", pl.read_parquet), ("s.csv", pl.read_csv), ("s.json", pl.read_json)]
)
def test_score_writes_each_format(shell, forecasters, name, read):
    shell(f"{SCORE} --by season --buckets edges:0,0.3,1 --rule log --confidence 0.9 --output {name}")
    expected = forecasters.calib.score(
        BOTH, "won", by="season", buckets=calib.Edges([0, 0.3, 1]), rule="log", confidence=0.9
    )
    assert_frame_equal(read(name), expected)


def test_other_summaries(shell, forecasters, voters):
    shell(SCORE.replace("score", "buckets", 1) + " --by season -o b.csv")
    shell("rollup b.csv -o s.parquet")
    assert_frame_equal(pl.read_parquet("s.parquet"), forecasters.calib.score(BOTH, "won"))
    shell(SCORE.replace("score", "compare", 1) + " --baseline uninformed --cluster season -o s.parquet")
    assert_frame_equal(
        pl.read_parquet("s.parquet"), forecasters.calib.compare(BOTH, "won", baseline="uninformed", cluster="season")
    )
    shell(
        "score voters.parquet --class white=white --class black=black --class other=other --outcome race -o s.parquet"
    )
    assert_frame_equal(
        pl.read_parquet("s.parquet"), voters.calib.score({c: c for c in ["white", "black", "other"]}, "race")
    )
    assert str(voters.calib.rank_flips("white", "black")["flipped"].item()) in shell(
        "rank-flips voters.parquet --before white --after black"
    )


def test_rake_reads_target_keys_as_the_datas_and_may_overwrite_its_input(shell, voters, county_totals):
    county_totals.write_csv("totals.csv")
    voters.cast({"county": pl.Int16}).write_parquet("numbered.parquet")
    expected = voters.calib.rake(county_totals, by="county", kind="ratios")
    for name in ("voters", "numbered"):
        printed = shell(f"rake {name}.parquet {name}.parquet --targets totals.csv --by county --kind ratios")
        assert_frame_equal(pl.read_parquet(f"{name}.parquet").drop("county"), expected.drop("county"))
        assert f"{voters.filter(county='01001')['white'].mean():.6g}" in printed


def test_many_groups_get_a_summary(shell):
    printed = shell(f"{RAKE} --target turnout=40% --by voter")
    assert "12,000 groups" in printed and len(printed.splitlines()) < 10


def test_several_margins_and_a_stored_fit(shell):
    Path("age.csv").write_text("age,turnout\n18-34,0.4\n35-64,0.5\n65+,0.6\n")
    Path("race.csv").write_text("race,turnout\nwhite,0.6\nblack,0.5\nother,0.5\n")
    shell(f"{RAKE} --targets age.csv --targets race.csv --by age --by race --reconcile --save-fit fit.parquet")
    shell("apply voters.parquet again.parquet --fit fit.parquet")
    assert_frame_equal(found := pl.read_parquet("again.parquet"), pl.read_parquet("out.parquet"))
    assert found.filter(age="65+")["turnout"].mean() == approx(0.6)


def test_recalibrate_and_weights(shell, voters):
    shell(
        "recalibrate voters.parquet out.parquet --forecast turnout --outcome "
        "voted --method logistic --by age --save-fit fit.parquet"
    )
    assert_frame_equal(pl.read_parquet("out.parquet"), voters.calib.apply(calib.read_fit("fit.parquet")))
    assert pl.read_parquet("out.parquet")["turnout"].mean() == approx(voters["voted"].mean())
    Path("voted.csv").write_text("voted,total\nTRUE,7000\nFALSE,5000\n")
    shell("weights voters.parquet out.parquet --margins voted.csv --bounds 0.5 2 --alias w")
    assert pl.read_parquet("out.parquet").filter("voted")["w"].sum() == approx(7000)


def test_the_gate_writes_its_output_and_names_the_groups(shell):
    shell(f"{SCORE} --fail-above calibration=0.02")
    complaint = shell(f"{SCORE} --by season --fail-above brier=0.2 --output s.json", 3)
    assert "season=2024, forecast='overconfident'" in complaint and "calibrated" not in complaint
    assert len(json.loads(Path("s.json").read_text())) == 8
    Path("none.csv").write_text("p,y\n0.5,NA\n")
    assert "unknown" in shell("score none.csv --forecast p --outcome y --fail-above brier=1", 3)


@pytest.mark.parametrize(
    "line, code, message",
    [
        (f"{SCORE} --by saeson", 1, "Did you mean 'season'"),
        ("score absent.csv --forecast p --outcome y", 1, "no file"),
        (f"{RAKE} --target voter=0.5", 1, "from 0 to 1"),
        (f"{RAKE} --target white=0.5 --save-fit absent/fit.parquet", 1, "does not exist"),
        (f"{SCORE} --buckets uniform:0", 2, "whole number"),
        (f"{SCORE} --buckets bins", 2, "quantile:10"),
        (f"{SCORE} --fail-above calibraton=1", 2, "cannot test"),
        (f"{SCORE} --output s.xlsx", 2, ".json"),
        (f"{RAKE} --target white", 2, "NAME=VALUE"),
        (f"{RAKE} --target white=0.5 --save-fit voters.parquet", 2, "twice"),
        (RAKE, 2, "--targets"),
    ],
)
def test_errors_leave_the_output_alone(shell, line, code, message):
    Path("out.parquet").write_text("old")
    before = sorted(Path().iterdir())
    assert message in shell(line, code)
    assert Path("out.parquet").read_text() == "old" and sorted(Path().iterdir()) == before


def test_labels_stay_text(shell):
    labels = ["[red]x[/red]", "<b>", "\x1b[2J", "=1+1", ":smile:"]
    pl.DataFrame({"g": labels, "p": 0.5, "y": 1}).write_parquet("odd.parquet")
    printed = shell("score odd.parquet --forecast p --outcome y --by g")
    assert all(label.replace("\x1b", "\\x1b") in printed for label in labels) and "\x1b" not in printed
    shell("score odd.parquet --forecast p --outcome y --by g -o s.csv")
    assert "'=1+1" in pl.read_csv("s.csv")["g"]


@pytest.mark.parametrize("options", ["", "--by season --confidence 0.9"])
def test_tables_fit_80_columns_with_every_digit(shell, options):
    printed = shell(f"{SCORE} {options}")
    assert max(map(len, printed.splitlines())) <= 80 and "…" not in printed and "classification_index" in printed


def test_help_and_version(shell):
    assert calib.__version__ in shell("--version")
    for name in cli.commands:
        assert f"polars-calib {name} " in shell(f"{name} --help").partition("Example:")[2]


def test_progress_shows_on_a_terminal(shell):
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "polars_calib", *RAKE.split(), "--target", "white=0.3"], stderr=theirs, check=True
    )
    assert b"fitting: pass 2, gap" in (shown := os.read(ours, 9999)) and b"writing" in shown
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    "line",
    [
        "score damaged --forecast calibrated --outcome won",
        "recalibrate damaged damaged --forecast calibrated --outcome won --method logistic",
        "rake damaged out.parquet --target calibrated=0.4",
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(shell, damaged, line):
    before = {path: path.read_bytes() for path in Path().rglob("*.parquet")}
    assert "c.parquet" in shell(line, 1)
    assert {path: path.read_bytes() for path in Path().rglob("*.parquet")} == before


def test_the_last_line_names_a_damaged_file_whatever_polars_printed(shell, damaged):
    command = [sys.executable, "-m", "polars_calib", "score", "damaged", "--forecast", "calibrated", "--outcome", "won"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"Error: Cannot read {Path('damaged/c.parquet')}")


def test_ctrl_c_stops_a_command_and_leaves_no_draft(shell):
    """The command would run for ever, since its solver never returns."""
    program = """
import threading
from polars_calib.cli.commands import main
from polars_calib.solver import newton
newton.solve = lambda *_, **__: print("fitting", flush=True) or threading.Event().wait()
main()
"""
    before = sorted(Path().iterdir())
    command = [sys.executable, "-c", program, *RAKE.split(), "--target", "turnout=0.3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "fitting\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].strip() == "Interrupted."
        finally:
            process.kill()
    assert process.returncode == 130 and sorted(Path().iterdir()) == before


def test_the_summary_counts_what_had_no_target(shell, voters):
    Path("some.csv").write_text("age,turnout\n65+,0.6\n")
    printed = shell(f"{RAKE} --targets some.csv --by age --unmatched keep")
    assert f"2 groups with {voters.filter(pl.col('age') != '65+').height:,} rows" in printed
    Path("none.csv").write_text("age,turnout\nold,0.6\n")
    assert "No group at all" in shell(f"{RAKE} --targets none.csv --by age --unmatched keep", 1)


def test_a_report_reads_numbered_periods_from_csv(shell, games):
    rows = games.with_columns(week=pl.int_range(pl.len()) // 300)
    rows = rows.with_columns(p=pl.when(pl.col("week") < 6).then(pl.col("p") ** 1.3).otherwise(pl.col("p") ** 4))
    rows.write_csv("games.csv")
    shell("report games.csv --forecast p --outcome y --time week -o report.html")
    assert "A change began around week = <time>6</time>" in Path("report.html").read_text()
