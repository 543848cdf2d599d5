"""Users' names and values as text, mostly for messages."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

LONGEST_VALUE = 200
MISSING_SPELLINGS = ["", "NA", "N/A", "#N/A", "NULL", "NONE"]  # in upper case


def listing(values: Iterable[Any], most: int = 5) -> str:
    shown = list(values)
    text = ", ".join(_short(repr(value)) for value in shown[:most])
    if len(shown) > most:
        text += f" and {len(shown) - most:,} more"
    return text


def _short(text: str) -> str:
    """A row of a thousand classes would drown the message."""
    if len(text) <= LONGEST_VALUE or text[0] not in "[{":
        return text
    return f"{text[:LONGEST_VALUE]}...{text[-1]}"


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or break a page."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def no_such_column(columns: Collection[str], name: str, role: str, place: str) -> str:
    folded = {known.casefold(): known for known in columns}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.5)
    hint = f"The columns are {listing(columns, 12)}."
    if nearest:
        hint = f"Did you mean {folded[nearest[0]]!r}?"
    return f"There is no {role} column {name!r} in {place}. {hint}"


def without_polars_context(message: str) -> str:
    """Polars adds our own expression and plan to an error that is raised inside them, which tells the user nothing."""
    cause, *context = re.split("Resolved plan until failure|This error occurred in the following expression", message)
    return cause.strip() if context else message
