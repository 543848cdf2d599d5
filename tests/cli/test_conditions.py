from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from distributed import LocalCluster
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib

GAMES = """id,zip,week,Team,rival,home,day,p,y
1,01001,9,NE,NE,TRUE,2024-01-05,0.2,0
2,1001,10,49ers,NE,FALSE,2024-02-05,0.6,1
3,02002,11,NE,LA,TRUE,2024-03-05,0.4,0.5
4,02002,NA,LA,NE,FALSE,2024-04-05,0.7,1
"""


@pytest.mark.parametrize(
    "condition, kept",
    [
        ("y != 0.5", [1, 2, 4]),
        ("week > 9", [2, 3]),
        ("week > id * 4", [1, 2]),
        ("week IN (9, 11) OR week IS NULL", [1, 3, 4]),
        ("zip = 1001", [1, 2]),
        ("zip = '01001'", [1]),
        ("zip LIKE '0%' AND week >= 10", [3]),
        ("COALESCE(zip, '') != '01001'", [2, 3, 4]),
        ("CAST(zip AS TEXT) != '01001'", [2, 3, 4]),
        ("rival || id != 'NE2'", [1, 3, 4]),
        ("team = rival", [1]),
        ("home = TRUE", [1, 3]),
        ("home = 'TRUE'", [1, 3]),
        ("DATE(day) > DATE '2024-03-01'", [3, 4]),
        ("home", [1, 3]),
        ("NOT home", [2, 4]),
        ("home IS TRUE", [1, 3]),
        ("home AND y != 0.5", [1]),
        ("day > '2024-03-01'", [3, 4]),
        ("day > DATE '2024-03-01'", [3, 4]),
        ("NOT home AND day BETWEEN DATE '2024-01-01' AND DATE '2024-03-01'", [2]),
        ("home = 'TRUE' AND day > DATE '2024-03-01'", [3]),
        ("p > AVG(p)", [2, 4]),
    ],
)
def test_csv_rows_are_picked_by_value_and_written_as_read(shell, condition, kept):
    Path("in.csv").write_text(GAMES)
    shell(f'rake in.csv out.csv --target p=0.5 --suffix _new --where "{condition}"')
    lines = GAMES.splitlines()
    written = [line.rpartition(",")[0] for line in Path("out.csv").read_text().splitlines()]
    assert written == [lines[place] for place in [0, *kept]]
    assert pl.read_csv("out.csv")["p_new"].mean() == approx(0.5)


@pytest.mark.parametrize("condition", ["seen > DATE '2024-01-02'", "seen > TIMESTAMP '2024-01-01 12:00:00'", "y"])
def test_times_and_flags_of_0_and_1(shell, condition):
    Path("in.csv").write_text("seen,p,y\n2024-01-01 10:00:00,0.2,0\n2024-01-02 10:00:00,0.7,1\n,0.4,0\n")
    shell(f'score in.csv --forecast p --outcome y -o s.parquet --where "{condition}"')
    assert pl.read_parquet("s.parquet")["n", "mean_forecast"].row(0) == (1, 0.7)


OTHER_DATES = ["1/5/2024", "05-01-24", "05.01.24", "05.01.2024 10:00", "5-Jan-2024", "5 Jan 2024", "Jan 5, 2024"]


@pytest.mark.parametrize("day", OTHER_DATES)
def test_the_order_of_day_and_month_is_not_guessed(shell, day):
    Path("in.csv").write_text(f'day,p,y\n"{day}",0.2,0\n')
    line = """score in.csv --forecast p --outcome y --where "day < DATE '2025-01-01'" """
    assert "Write dates as 2024-11-05" in shell(line, 1)


@pytest.mark.parametrize("day", [*OTHER_DATES, "2024/01/05", "2024.01.05", "2024-1-5"])
@pytest.mark.parametrize(
    "condition", ["day > '2024-03-01'", "day NOT IN ('2024-01-05', '2024-01-06')", "day BETWEEN '0' AND 'Z'"]
)
def test_dates_that_do_not_sort_as_text_are_not_compared_as_text(shell, day, condition):
    Path("in.csv").write_text(f'day,p,y\n"{day}",0.2,0\n')
    error = shell(f'score in.csv --forecast p --outcome y --where "{condition}"', 1)
    assert "dates in column 'day' as text" in error


@pytest.mark.parametrize("day", ["45296", "20240105"])
def test_numbers_are_not_compared_with_a_date_in_quotes(shell, day):
    Path("in.csv").write_text(f"day,p,y\n{day},0.2,0\n")
    error = shell("""score in.csv --forecast p --outcome y --where "day != '2024-01-05'" """, 1)
    assert "dates in column 'day' as text" in error


@pytest.mark.parametrize("condition", ["day = '1/5/2024' AND p > 0", "day LIKE '%/2024'"])
def test_any_dates_can_be_matched_as_they_are_written(shell, condition):
    Path("in.csv").write_text("day,p,y\n1/5/2024,0.2,0\n12/7/2023,0.9,1\n")
    shell(f'score in.csv --forecast p --outcome y -o s.parquet --where "{condition}"')
    assert pl.read_parquet("s.parquet")["n", "mean_forecast"].row(0) == (1, 0.2)


def test_rows_that_are_left_out_are_not_parsed_or_checked(shell):
    Path("in.csv").write_text("g;p;y\na;0,25;1\nb;withdrawn;1\nTotal;1,6;2\n")
    shell("""score in.csv --forecast p --outcome y --where "g = 'a'" -o s.parquet""")
    assert pl.read_parquet("s.parquet")["n", "brier"].row(0) == (1, 0.5625)


@pytest.mark.parametrize(
    "line",
    [
        "score {} --forecast turnout --outcome voted -o out.parquet",
        "buckets {} --forecast turnout --outcome voted -o out.parquet",
        "compare {} --forecast turnout --baseline white --outcome voted -o out.parquet",
        "rank-flips {} --before turnout --after white -o out.parquet",
        "rake {} out.parquet --target turnout=0.5",
        "recalibrate {} out.parquet --forecast turnout --outcome voted --method logistic",
        "apply {} out.parquet --fit fit.parquet",
        "weights {} out.parquet --margins voted.csv",
    ],
)
def test_the_result_is_that_of_the_filtered_file(shell, voters, line):
    voters.calib.fit_rake({"turnout": 0.4}).write_parquet("fit.parquet")
    Path("voted.csv").write_text("voted,total\nTRUE,70\nFALSE,50\n")
    voters.filter(age="65+").write_parquet("old.parquet")
    shell(line.format("old.parquet"))
    expected = pl.read_parquet("out.parquet")
    shell(line.format("voters.parquet") + """ --where "age = '65+'" """)
    assert_frame_equal(pl.read_parquet("out.parquet"), expected)


def test_rollup_picks_stored_groups(shell, forecasters):
    shell("buckets forecasters.parquet --forecast calibrated --outcome won --by season -o b.csv")
    shell("rollup b.csv --where 'season = 2024' -o s.parquet")
    assert_frame_equal(pl.read_parquet("s.parquet"), forecasters.filter(season=2024).calib.score("calibrated", "won"))


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
@pytest.mark.parametrize(
    "condition, code, message",
    [
        ("y !=", 2, "not a SQL condition"),
        ("y = 1 p", 2, "not a SQL condition"),
        ("", 2, "not a SQL condition"),
        ("wek > 1", 1, "Did you mean 'week'"),
        ("rival = NE", 1, "single quotes"),
        ("p + 1", 1, "does not fit"),
        ("rival = 'ne'", 1, "No row meets"),
    ],
)
def test_a_bad_condition_names_the_cause(refused, source, condition, code, message):
    Path("in.csv").write_text(GAMES)
    pl.read_csv("in.csv").write_parquet("in.parquet")
    assert message in refused(f'rake {source} out.csv --target p=0.5 --where "{condition}"', code)


def test_numbers_are_not_silently_compared_as_text(shell):
    Path("in.csv").write_text("p;y;h;a\n0,7;1;10;9,000\n0,4;0;9;10,000\n")
    line = "score in.csv --forecast p --outcome y -o s.parquet --where"
    assert "CAST" in shell(f"""{line} "h > a AND h != ''" """, 1)
    shell(f"{line} 'h > a'")
    assert pl.read_parquet("s.parquet")["n", "mean_forecast"].row(0) == (1, 0.7)


def test_long_identifiers_are_not_compared_as_floats(shell):
    Path("in.csv").write_text("id,p,y\n9007199254740992,0.5,1\n9007199254740993,0.5,1\n")
    assert "too many digits" in shell("score in.csv --forecast p --outcome y --where 'id = 9007199254740993'", 1)


@pytest.mark.parametrize("path", ["rows.csv", "rows.parquet", "rows"])
def test_the_input_is_replaced_only_when_asked(shell, refused, path):
    shell(f"rake voters.parquet {path} --target turnout=0.5")
    line = f"rake {path} {path} --target turnout=0.5 --where 'turnout > 0.5'"
    assert "--overwrite" in refused(line)
    shell(f"{line} --overwrite")


def test_a_cluster_takes_conditions_on_one_row_only(shell, refused, voters):
    for number, part in enumerate(voters.sort("age").iter_slices(3000)):
        part.write_parquet(f"in/{number}.parquet", mkdir=True)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, scheduler_kwargs=scheduler, **local) as cluster:
        line = f"rake {Path('in').resolve()} out --target turnout=0.5 --scheduler {cluster.scheduler_address} --where"
        shell(f"""{line} "age IN ('65+')" """)
        assert "other rows" in refused(f"{line} 'turnout / 2 > AVG(turnout)'", 1)
        assert "No row meets" in refused(f"{line} 'turnout > 1'", 1)
    expected = voters.filter(age="65+").calib.rake({"turnout": 0.5})
    assert_frame_equal(pl.read_parquet("out").sort("voter"), expected)


def test_partitions_are_filtered_only_before_a_transform(voters):
    with ThreadPoolExecutor(1) as executor:
        raked = calib.Partitions([voters.lazy()], executor=executor).calib.rake({"turnout": 0.5})
        with pytest.raises(calib.InputError, match="before a transform"):
            raked.filter(pl.col("turnout") > 0.5)
