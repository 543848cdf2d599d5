"""`Fit`: what a rake or a recalibration has learnt, and its file format."""

import base64
import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.execution.groups import labels
from polars_calib.execution.publishing import publishing, read_bytes
from polars_calib.inputs.columns import TEXT, nameless, select
from polars_calib.inputs.guards import floats

if TYPE_CHECKING:
    import altair as alt

FORMAT = 1
_SETTINGS, _DIAGNOSTICS = "polars_calib", "polars_calib.diagnostics"


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted rake or recalibration. `frame.calib.apply(fit)` applies it to any frame."""

    method: str  # "rake", "isotonic", "logistic", "beta" or "temperature"
    columns: list[str]  # the columns that it transforms
    margins: list[list[str]]  # the keys of each margin; only a rake has more than one
    table: pl.DataFrame  # the keys and the fitted values
    diagnostics: pl.DataFrame = field(repr=False)
    floor: float = 0.0

    @property
    def by(self) -> list[str]:
        """All the key columns."""
        return list(dict.fromkeys(name for keys in self.margins for name in keys))

    def shares(self, margin: int = 0, *, pooled: bool = False) -> pl.DataFrame:
        """A rake's diagnostics in long form: the shares before and after beside the target, by group or `pooled`."""
        if self.method != "rake":
            raise InputError(f"Only a rake has shares, and this fit is {self.method}.")
        groups = (
            self.diagnostics
            if len(self.margins) == 1
            else self.diagnostics.filter(self.diagnostics["margin"] == margin)
        )
        classes = [name for name in self.columns if f"{name}_target" in groups.schema]
        values = {
            stage: np.stack([floats(groups[f"{name}_{stage}"]) for name in classes])
            for stage in ("before", "after", "target")
        }
        captions = labels(select(groups, self.margins[margin]))
        if pooled:
            weight = floats(groups["weight"])
            used, captions = weight > 0, ["all groups"]
            values = {stage: v[:, used] @ (weight[used] / weight.sum())[:, None] for stage, v in values.items()}
        names = {"group": [caption for caption in captions for _ in classes], "class": classes * len(captions)}
        return pl.DataFrame(names | {stage: v.T.ravel() for stage, v in values.items()}, nan_to_null=True)

    def write_parquet(self, path: str | Path) -> None:
        """Store the fit. The file appears whole or not at all."""
        self.diagnostics.write_parquet(diagnostics := io.BytesIO())
        settings = {"format": FORMAT, **self._settings(), "checksum": self._checksum()}
        metadata = {_SETTINGS: json.dumps(settings), _DIAGNOSTICS: base64.b64encode(diagnostics.getvalue()).decode()}
        with publishing(path) as draft:
            self.table.write_parquet(draft, metadata=metadata)

    def plot(self) -> "alt.TopLevelMixin":
        """A chart of the shares and shifts, or of the recalibration curve. Needs the `plot` extra."""
        from polars_calib.reporting.fit_charts import fit_chart

        return fit_chart(self)

    def _settings(self) -> dict[str, Any]:
        return {"method": self.method, "columns": self.columns, "margins": self.margins, "floor": float(self.floor)}

    def _checksum(self) -> str:
        """Parquet does not notice a changed number, so the values are hashed, in a form that any release can repeat."""
        digest = hashlib.sha256(json.dumps(self._settings()).encode())
        for column in [*self.table, *self.diagnostics]:
            digest.update(column.name.encode())
            column = nameless(column)
            if column.dtype == pl.Float64:
                digest.update(column.fill_null(-0.125).to_numpy().astype("<f8").tobytes())
            else:
                plain = column.cast(pl.String) if isinstance(column.dtype, TEXT) else column.to_physical()
                digest.update(json.dumps(plain.to_list(), default=str).encode())
        return digest.hexdigest()


def read_fit(path: str | Path) -> Fit:
    """Read a fit that `Fit.write_parquet` stored."""
    content = read_bytes(path)
    try:
        metadata = pl.read_parquet_metadata(io.BytesIO(content))
        if _SETTINGS not in metadata:
            raise InputError(
                f"{path} is not a fit: it has no polars-calib metadata. Write it with `Fit.write_parquet`."
            )
        settings = json.loads(metadata[_SETTINGS])
        if (version := settings.pop("format")) > FORMAT:
            raise InputError(
                f"{path} has the newer fit format {version}; this release reads up to {FORMAT}. Upgrade polars-calib."
            )
        checksum = settings.pop("checksum")
        diagnostics = pl.read_parquet(base64.b64decode(metadata[_DIAGNOSTICS]))
        fit = Fit(**settings, table=pl.read_parquet(content), diagnostics=diagnostics)
        if fit._checksum() != checksum:
            raise ValueError("its checksum does not match")
    except InputError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:  # damage can surface as any error of any reader
        raise InputError(f"{path} is damaged, or is not a fit file: {error}. Restore it, or fit again.") from error
    return fit
