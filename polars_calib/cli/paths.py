"""Checks all of a command's paths against each other, so that no output destroys or joins another file."""

import itertools
from dataclasses import dataclass
from typing import Any

import click

from polars_calib import InputError
from polars_calib.cli.formats import format_of
from polars_calib.cli.listings import list_files
from polars_calib.cli.places import Places
from polars_calib.storage.sinks import is_folder_name


class PathRole(click.types.StringParamType):
    """The type of a parameter that names a path. Having one is what gets the path checked."""

    name = "path"

    def __init__(self, *, is_written: bool, holds_rows: bool) -> None:
        self.is_written = is_written
        self.holds_rows = holds_rows

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value:  # an unset variable of the shell, which would stand for the current folder
            self.fail("the path is empty.", param, ctx)
        return super().convert(value, param, ctx)


ROWS_READ = PathRole(is_written=False, holds_rows=True)
ROWS_WRITTEN = PathRole(is_written=True, holds_rows=True)
READ = PathRole(is_written=False, holds_rows=False)
WRITTEN = PathRole(is_written=True, holds_rows=False)


@dataclass(frozen=True, kw_only=True)
class NamedPath:
    path: str
    role: PathRole
    parameter: str  # as the help spells it

    def __str__(self) -> str:
        return f"{self.parameter} {self.path}"


def named_paths(context: click.Context) -> list[NamedPath]:
    found = []
    for parameter in context.command.params:
        given = context.params.get(parameter.name or "")
        if not isinstance(parameter.type, PathRole) or given is None:
            continue
        spelling = parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name
        paths = given if parameter.multiple else [given]
        found += [NamedPath(path=path, role=parameter.type, parameter=spelling) for path in paths]
    return found


def require_apart(context: click.Context) -> None:
    paths = named_paths(context)
    outputs = [path for path in paths if path.role.is_written]
    inputs = [path for path in paths if not path.role.is_written]
    places = Places()
    for outer, inner in itertools.permutations(outputs, 2):
        if places.held(outer.path, [inner.path]):
            raise _clash(places, outer, inner)
    for source, output in itertools.product(inputs, outputs):
        _require_spared(places, source, output, context.params)


def _require_spared(places: Places, source: NamedPath, output: NamedPath, options: dict[str, Any]) -> None:
    files = list_files(source.path)
    replaced = places.held(output.path, files)
    if replaced and source.role.holds_rows and output.role.holds_rows:
        _require_whole_input(places, source, output, files=files, replaced=replaced)
        if options["where"] and not options["overwrite"]:
            raise click.UsageError(
                f"{output} would replace {source}, and the rows that --where leaves out would be lost. "
                "Choose another output, or pass --overwrite."
            )
    elif replaced:
        raise _clash(places, output, source)
    elif places.would_list(source.path, output.path, inside=_first_part(output, options)):
        raise click.UsageError(
            f"{output} lies within {source}, so the next run would read it as data. Write it somewhere else."
        )


def _require_whole_input(
    places: Places, source: NamedPath, output: NamedPath, *, files: list[str], replaced: list[str]
) -> None:
    """A transform may replace its input only if that is all of the input, and no other data."""
    if len(replaced) < len(files):
        raise click.UsageError(
            f"{output} is only a part of {source}, whose other rows would then be there twice. Write it somewhere else."
        )
    unread = places.others(list_files(output.path), files)
    if unread:
        raise InputError(
            f"Cannot replace {output}: beside the input it holds {unread[0]}, which would be lost. "
            "Choose another output."
        )


def _first_part(output: NamedPath, options: dict[str, Any]) -> list[str]:
    """The way from an output folder to a file that it will hold."""
    if not output.role.holds_rows or format_of(output.path) == "csv":
        return []
    keys = options["partition_by"]
    if not (keys or options["scheduler"] or is_folder_name(output.path)):
        return []
    return [*(f"{key}=0" for key in keys), "part-00000.parquet"]


def _clash(places: Places, output: NamedPath, other: NamedPath) -> click.UsageError:
    if places.same(output.path, other.path):
        return click.UsageError(
            f"{other.path} is named twice, as {other.parameter} and as {output.parameter}, "
            "and one of its uses would destroy the other."
        )
    return click.UsageError(f"Writing {output} would destroy all or part of {other}. Keep the two apart.")
