"""Numbers and faults in plain words."""

import math
import zlib

from polars_calib.text import printable

LONGEST_NAME = 120


def short_name(name: str) -> str:
    """A checksum stands for the rest of a long name, since charts tell forecasters apart by their names."""
    text = printable(name)
    if len(text) <= LONGEST_NAME:
        return text
    return f"{text[: LONGEST_NAME - 10]}\u2026 {zlib.crc32(text.encode()):08x}"


def number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "\u2013"
    if math.isinf(value):
        text = str(value).replace("inf", "\u221e")
    elif abs(value) < 1e-14:
        text = "0"
    elif abs(value) < 1e-5:
        text = f"{value:.{digits - 2}e}".replace("e-0", "e-")
    else:
        decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
        text = f"{value:,.{decimals}f}"
    return text.replace("-", "\u2212")


def percent(value: float | None) -> str:
    return number(None) if value is None else number(100 * value, 3 if abs(value) < 0.99 else 5) + "%"


def p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else number(value, 2)


def p_clause(value: float) -> str:
    """With spaces at which no line breaks."""
    return f"p {'= ' if value >= 0.001 else ''}{p_value(value)}".replace(" ", "\u00a0")


def rough_percent(share: float) -> str:
    """Whole points, unless that would show nothing."""
    if share >= 0.0095:
        return f"{share:.0%}"
    return f"{100 * share:.1g}%" if share >= 0.0001 else "under 0.01%"


def off_by(forecast: float, observed: float) -> str:
    """How forecasts compare with what happened: 0.111 against 0.1 is "11% too high"."""
    if forecast == observed:
        return "right on average"
    if observed == 0:
        return "too high, with no event at all"
    multiple = forecast / observed
    if multiple == 0:
        return "too low, with events that were given no chance"
    if multiple >= 1.995:
        return f"{number(multiple, 2)} times too high"
    return f"{rough_percent(abs(multiple - 1))} too {'high' if multiple > 1 else 'low'}"
