"""Fills the report's template."""

import re
from pathlib import Path
from typing import Any

from polars_calib.reporting import style, wording

_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")


def render(**content: Any) -> str:
    jinja = style.library("jinja2")
    environment = jinja.Environment(autoescape=True, lstrip_blocks=True, undefined=jinja.StrictUndefined)
    environment.filters |= {
        "number": wording.number,
        "percent": wording.percent,
        "p_value": wording.p_value,
        "p_clause": wording.p_clause,
        "count": "{:,}".format,
        "dates": _with_whole_dates,
    }
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(**content).lstrip()


def _with_whole_dates(text: str) -> Any:
    """A user's text, escaped, with its dates marked so that no line breaks at their hyphens."""
    markup = style.library("markupsafe")
    return markup.Markup(_DATE.sub(r"<time>\g<0></time>", str(markup.escape(text))))
