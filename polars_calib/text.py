"""Users' names and values as text for messages."""

from collections.abc import Iterable
from typing import Any


def listing(values: Iterable[Any], most: int = 5) -> str:
    shown = [repr(value) for value in values]
    text = ", ".join(shown[:most])
    if len(shown) > most:
        text += f" and {len(shown) - most:,} more"
    return text


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or break a page."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
