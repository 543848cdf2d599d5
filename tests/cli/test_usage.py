from pathlib import Path

import click
import polars as pl
import pytest

from polars_calib.cli import paths
from polars_calib.cli.commands import cli

SINGLE_OPTIONS = [
    pytest.param(name, option, id=f"{name} {option.opts[0]}")
    for name, command in cli.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not option.multiple
]


@pytest.mark.parametrize("command, option", SINGLE_OPTIONS)
def test_a_repeated_option_is_refused_under_any_spelling(shell, command, option):
    values = "" if option.is_flag else " 1" * option.nargs
    assert "only once" in shell(f"{command} {option.opts[0]}{values} {option.opts[-1]}{values}", 2)


def test_attached_values_count_as_repeats_and_values_that_look_like_options_do_not(shell):
    score = "score forecasters.parquet --forecast calibrated"
    assert "--output / -o" in shell(f"{score} --outcome won -oa.csv --output=b.csv", 2)
    assert "no outcome column '--outcome'" in shell(f"{score} --outcome --outcome", 1)


def test_every_path_has_a_role_and_so_is_checked():
    for command in cli.commands.values():
        for parameter in command.params:
            if isinstance(parameter, click.Argument) or parameter.metavar == "FILE":
                assert isinstance(parameter.type, paths.PathRole)


@pytest.mark.parametrize(
    "line, advice",
    [
        ("score in.csv --forecast p --outcome y", "out with `--where`, or pass `--positive 1` to"),
        ("score in.csv --forecast p --outcome y", "event with `--positive`."),
        ("score in.csv --forecast p --outcome g --positive 'no `by`'", "`--positive 'no `by`'` never occurs"),
        ("score in.csv --forecast p --outcome y --by g --by g", "`--by` names 'g' more than once.\n"),
        ("rake in.csv out.csv --targets a.csv --by g", "`--unmatched keep`"),
        ("rake in.csv out.csv --target p=3", "`--kind totals`"),
        ("rake in.csv theirs --target p=0.5", "`--overwrite`"),
        ("apply in.csv out.csv --fit voters.parquet", "`--save-fit`"),
    ],
)
def test_advice_names_options_as_they_are_typed(shell, line, advice):
    Path("in.csv").write_text("g,p,y\na,0.2,0.5\nb,0.4,1\nc,0.4,1\n")
    Path("a.csv").write_text("g,p\na,0.3\n")
    Path("theirs").mkdir()
    Path("theirs/notes.md").write_text("mine")
    assert advice in shell(line, 1)


@pytest.mark.parametrize("name", ["`positive=1`", 'a kind="totals"', "it's `by`", "utf-8", "more fields than"])
def test_the_users_names_and_values_are_never_reworded(shell, name):
    pl.DataFrame({"p": [0.5], name: [0.5], "g": [name]}).write_parquet("in.parquet")
    quoted = "'" + name.replace("'", "'\\''") + "'"
    message = shell(f"score in.parquet --forecast p --outcome {quoted}", 1)
    assert f"Column {name!r} must" in message and "`--positive 1`" in message
    Path("a.csv").write_text("g,p\na,0.3\n")
    assert repr(name) in shell("rake in.parquet out.csv --targets a.csv --by g", 1)
    assert f"no file at {name}." in shell(f"score {quoted} --forecast p --outcome y", 1)
