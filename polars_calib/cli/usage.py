"""What every command does around its own work."""

from collections import Counter
from typing import Any

import click

from polars_calib import CalibError
from polars_calib.cli import messages, paths


class Command(click.Command):
    """Refuses repeated options and clashing paths before any work, and words errors for a command line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))  # Click itself would keep the last value
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple and not parameter.is_eager:
                spellings = " / ".join(parameter.opts)
                raise click.UsageError(f"{spellings} is given {count} times, but may be given only once.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            ctx.invoke(paths.require_apart, ctx)  # through Click, which adds the usage line to its errors
            return super().invoke(ctx)
        except CalibError as error:
            raise CalibError(messages.for_command_line(error, ctx)) from error
