"""Rewords the library's errors for a command line. The user's own names, values and paths stay as they are."""

import ast
import re
import shlex

import click

from polars_calib import CalibError
from polars_calib.cli.paths import named_paths
from polars_calib.text import without_polars_context

_PHRASES = {
    "filter them out to drop them": "leave them out with `--where`",
    "A multiclass mapping,": "`--class`,",
    "`forecast` needs a column, or a mapping of two or more outcome labels to columns": (
        "`--class` must be given for two or more outcome labels"
    ),
    " Give an expression its own `alias`.": "",
    "`Fit.write_parquet`": "`--save-fit`",
    ", in a `Margin`,": "",
    " in a `Margin`": "",
    " in a `Vector`": "",
    "`keep_order=True`": "`--keep-order` without a class",
    "`rank_flips`": "`rank-flips`",
}
_TOTAL_ROW = " If it is a row of totals, remove it or leave it out with `--where`."

# The library shows names and values as Python literals. An apostrophe after a letter starts none.
_LITERAL = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_QUOTED = rf"(?<!\w){_LITERAL}"
_PAIR = rf"\((?:{_LITERAL}|[\w.+-]+), (?:{_LITERAL}|[\w.+-]+)\)"
_IN_BACKTICKS = rf"`(?P<name>[a-z_]+)(?:=(?P<value>{_LITERAL}|{_PAIR}|[^`\s]*))?`"
_BARE = r'(?<!\S)(?P<bare_name>[a-z_]+)="(?P<bare_value>[a-z]+)"'


def for_command_line(error: CalibError, context: click.Context) -> str:
    message = _respelt(without_polars_context(str(error)), context)
    if error.fault is not None and error.fault.rule.percentages and _may_be_a_total(error.fault.examples):
        return message + _TOTAL_ROW
    return message


def _may_be_a_total(values: list[float | None]) -> bool:
    return len(values) == 1 and values[0] is not None and float(values[0]) > 1


def _respelt(message: str, context: click.Context) -> str:
    # Paths are shown unquoted. Only one that looks like a quote or an option needs protecting.
    paths = [named.path for named in named_paths(context) if re.search("[`'\" ]", named.path)]
    own_text = [*map(re.escape, sorted(paths, key=len, reverse=True)), _QUOTED]
    phrases = "|".join(map(re.escape, _PHRASES))
    pieces = re.compile("|".join([*own_text, f"(?P<phrase>{phrases})", _IN_BACKTICKS, _BARE]))

    def respell(piece: re.Match[str]) -> str:
        if piece["phrase"]:
            return _PHRASES[piece["phrase"]]
        if piece["name"]:
            return _as_option(piece["name"], piece["value"], context) or piece[0]
        if piece["bare_name"]:
            return _as_option(piece["bare_name"], piece["bare_value"], context) or piece[0]
        return piece[0]

    return pieces.sub(respell, message)


def _as_option(name: str, value: str | None, context: click.Context) -> str | None:
    """A Python argument as it is typed here, if it can be."""
    commands = [context.command]
    group = context.find_root().command
    if value is not None and isinstance(group, click.Group):
        commands = [*commands, *group.commands.values()]  # `apply` may advise on how to fit
    spelling = "--" + name.replace("_", "-")
    options = [option for command in commands for option in command.params if spelling in option.opts]
    if not options:
        return None
    is_flag = isinstance(options[0], click.Option) and options[0].is_flag
    if is_flag and value == "False":
        return None
    if is_flag or not value:
        return f"`{spelling}`"
    if re.fullmatch(_LITERAL, value):
        value = shlex.quote(ast.literal_eval(value))
    elif re.fullmatch(_PAIR, value):
        value = shlex.join("inf" if part is None else str(part) for part in ast.literal_eval(value))
    return f"`{spelling} {value}`"
