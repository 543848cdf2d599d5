"""The finished report."""

import html
from dataclasses import dataclass, field
from pathlib import Path

from polars_calib.storage.publishing import publishing

NOTEBOOK_HEIGHT = 800  # pixels; without a script, a frame cannot grow to fit its page


@dataclass(frozen=True)
class Report:
    """A whole HTML page, which a notebook displays."""

    html: str = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Write a file that appears whole or not at all."""
        with publishing(path) as draft:
            draft.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        """In a frame of its own, so that neither the page's styles nor the notebook's reach the other."""
        size = f"width: 100%; height: {NOTEBOOK_HEIGHT}px; border: 0; resize: vertical"
        return f'<iframe title="Report" sandbox="" style="{size}" srcdoc="{html.escape(self.html)}"></iframe>'
