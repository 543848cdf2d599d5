"""The finished report."""

import html
from dataclasses import dataclass, field
from pathlib import Path

from polars_calib.storage.publishing import publishing

NOTEBOOK_HEIGHT = 800  # pixels; without a script, a frame cannot grow to fit its page


@dataclass(frozen=True)
class Report:
    """The page that `frame.calib.report` gives when it has no `path`. A notebook displays it.

    Attributes
    ----------
    html
        The whole page as text. It needs no scripts and no other files.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
    >>> report = games.calib.report("p", "won", title="Last season")
    >>> "Last season" in report.html
    True
    """

    html: str = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Write the page to a file, which appears whole or not at all.

        Parameters
        ----------
        path
            The file. An existing one is replaced.

        Raises
        ------
        InputError
            If `path` is a folder, or its folder does not exist.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
        >>> games.calib.report("p", "won").save("report.html")
        """
        with publishing(path) as draft:
            draft.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        """In a frame of its own, so that neither the page's styles nor the notebook's reach the other."""
        size = f"width: 100%; height: {NOTEBOOK_HEIGHT}px; border: 0; resize: vertical"
        return f'<iframe title="Report" sandbox="" style="{size}" srcdoc="{html.escape(self.html)}"></iframe>'
