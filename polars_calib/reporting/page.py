"""Fills the report's template."""

import math
import re
from pathlib import Path
from typing import Any

from polars_calib.reporting import style, wording
from polars_calib.text import counted

LONGEST_TEXT = 400

_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")


def render(**content: Any) -> str:
    jinja = style.library("jinja2")
    environment = jinja.Environment(
        autoescape=True, lstrip_blocks=True, undefined=jinja.StrictUndefined, finalize=_shortened
    )
    environment.filters |= {
        "number": wording.number,
        "percent": wording.percent,
        "p_value": wording.p_value,
        "p_clause": wording.p_clause,
        "count": "{:,}".format,
        "counted": counted,
        "dates": _with_whole_dates,
    }
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(infinity=math.inf, **content).lstrip()


def _shortened(value: Any) -> Any:
    """Any text may hold a user's label of any length. Markup is left whole."""
    is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")
    if is_plain_text and len(value) > LONGEST_TEXT:
        return f"{value[: LONGEST_TEXT // 2]}\u2026{value[-LONGEST_TEXT // 2 :]}"
    return value


def _with_whole_dates(text: str) -> Any:
    """A user's text, escaped, with its dates marked so that no line breaks at their hyphens."""
    markup = style.library("markupsafe")
    return markup.Markup(_DATE.sub(r"<time>\g<0></time>", str(markup.escape(_shortened(text)))))
