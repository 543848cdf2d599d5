"""The entry point, which turns errors and signals into messages and exit codes."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import click
import polars as pl

from polars_calib import CalibError, __version__
from polars_calib.cli import fits, summaries, terminal, transforms
from polars_calib.cli.startup import load_pandera
from polars_calib.storage.datasets import naming_damage
from polars_calib.storage.publishing import drafts

BAD_DATA = 1
INTERRUPTED = 130
_NO_WORK = {"-h", "--help", "--version"}


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="polars-calib")
def cli() -> None:
    """Score, recalibrate and rake probabilities in Parquet and CSV files.

    INPUT is a file, a folder or a quoted glob, on a disk or at s3://, gs:// or az://.
    Outputs appear whole or not at all.
    Exit codes: 0 done, 1 bad data, 2 bad usage, 3 a failed --fail-above.

    \b
    Example:
      polars-calib score games.csv --forecast p --outcome won
    """


for _command in [*summaries.COMMANDS, *transforms.COMMANDS, *fits.COMMANDS]:
    cli.add_command(_command)


def run(arguments: list[str]) -> int:
    files_read: dict[str, pl.LazyFrame] = {}
    try:
        with naming_damage(files_read):
            return cli.main(arguments, "polars-calib", standalone_mode=False, obj=files_read) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:  # Polars heard the interruption first
        return INTERRUPTED
    except (CalibError, OSError, ImportError) as error:
        terminal.complain(f"Error: {error}")
        return BAD_DATA
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        # Polars follows the cause with its plan, and with advice on options that a command line does not have.
        cause = str(error).split("\n\n")[0]
        terminal.complain(f"Error: Cannot read or write the data: {cause}")
        return BAD_DATA


def _reads_rows(arguments: list[str]) -> bool:
    if not arguments or not _NO_WORK.isdisjoint(arguments):
        return False
    return cli.commands.get(arguments[0]) not in fits.COMMANDS


def main() -> None:
    """Signal handlers run only in the main thread, and only between calls, so the command runs in another."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)  # Polars' own handler would leave the wait below asleep
    try:
        gc.disable()  # imports leave no garbage to find
        if _reads_rows(sys.argv[1:]):
            load_pandera()
        gc.freeze()  # spares the modules every later collection, and the long one at exit
        gc.enable()
        code = ThreadPoolExecutor(1).submit(run, sys.argv[1:]).result()
    except KeyboardInterrupt:
        code = INTERRUPTED
    if code == INTERRUPTED:
        drafts.abandon()
        terminal.complain("Interrupted.")
        os._exit(code)  # without waiting for the threads that are still at work
    sys.exit(code)
