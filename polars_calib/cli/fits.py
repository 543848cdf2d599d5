"""Commands that work on a stored fit alone."""

import click

from polars_calib import Fit, read_fit
from polars_calib.cli import options, paths
from polars_calib.cli.usage import Command
from polars_calib.storage.fits import changed_names

rename = click.option(
    "--rename", multiple=True, metavar="OLD=NEW", help="What the data calls one of the fit's columns. Repeat for more."
)


def load_fit(path: str, renames: tuple[str, ...]) -> Fit:
    fit = read_fit(path)
    known = [*changed_names(fit), *fit.by, fit.options.get("alias")]
    mapping: dict[str, str] = {}
    for pair in renames:
        splits = [(pair[:place], pair[place + 1 :]) for place, character in enumerate(pair) if character == "="]
        if not splits or not splits[0][1]:
            raise click.BadParameter(f"{pair!r} is not OLD=NEW.", param_hint="--rename")
        old, new = next((split for split in splits if split[0] in known), splits[0])  # a name may hold "=" too
        if old in mapping:
            raise click.BadParameter(f"{old!r} is renamed twice.", param_hint="--rename")
        mapping[old] = new
    return fit.rename(mapping) if mapping else fit


@click.command(cls=Command)
@click.argument("fit_path", metavar="FIT", type=paths.READ)
@click.option("--table", required=True, metavar="NAME", help="The table or view to read. A dot is part of its name.")
@click.option("--schema", metavar="NAME", help="The schema that holds it.")
@click.option("--column", "columns", multiple=True, metavar="NAME", help="A column to keep. By default all are kept.")
@options.suffix
@rename
def sql(
    fit_path: str, table: str, schema: str | None, columns: tuple[str, ...], suffix: str, rename: tuple[str, ...]
) -> None:
    """Print a SELECT that applies a stored fit in DuckDB, PostgreSQL or SQLite.

    Without --suffix or --column, the results come first, and the old values follow under the same names.

    \b
    Example:
      polars-calib sql fit.parquet --table scores --suffix _fixed
    """
    fit = load_fit(fit_path, rename)
    query = fit.to_sql(table if schema is None else (schema, table), suffix=suffix, columns=columns or None)
    click.echo(query.encode())  # as bytes, or Click would strip what looks like a colour from a key


COMMANDS = [sql]
