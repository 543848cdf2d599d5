"""What a rake or a recalibration has learnt, and its file format."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import TEXT, Schema, nameless, select
from polars_calib.inputs.columns import Column, Formula, find_again, require_numbers, schema_of
from polars_calib.inputs.vectors import Packed
from polars_calib.keys import require_matching_types
from polars_calib.storage.publishing import publishing, read_bytes
from polars_calib.text import listing

FORMAT = 2
_SETTINGS = "polars_calib"
_DIAGNOSTICS = "polars_calib.diagnostics"  # format 1 kept them in the footer, which readers limit in size
_DIAGNOSTICS_BYTES = "polars_calib.diagnostics_bytes"  # format 2 keeps them just before the footer
_TRAILER_BYTES = 8  # a Parquet file ends with its footer's length and "PAR1"

type PathOrFile = str | Path | IO[bytes]


def vector_option(columns: Sequence[Column]) -> dict[str, Any]:
    """For a fit's options, if these are the classes of a Vector. `names` are what the fit calls them, in its order."""
    origin = columns[0].origin
    if origin is None:
        return {}
    names = {column.source: column.name for column in columns}
    return {"vector": origin.vector.stored | {"names": [names[source] for source in origin.sources]}}


def status_name(keys: Collection[str]) -> str:
    """The diagnostics' column, which gives way to a key of that name."""
    name = "status"
    while name in keys:
        name += "_"
    return name


@dataclass(frozen=True, eq=False)
class FitRecord:
    """The data of a `Fit`, which the jobs make and apply without knowing what else a `Fit` can do."""

    method: str  # "rake", "weights", "isotonic", "logistic", "beta", "temperature" or "vector"
    columns: list[str]  # the columns that it transforms
    margins: list[list[str]]  # the keys of each margin; a recalibration has one
    table: pl.DataFrame  # the keys and the fitted values
    diagnostics: pl.DataFrame = field(repr=False)
    floor: float = 0.0
    options: Mapping[str, Any] = field(default_factory=dict)  # what else `apply` needs, as JSON values
    formulas: Mapping[str, Formula] = field(default_factory=dict, repr=False)  # of computed columns; never stored

    @property
    def by(self) -> list[str]:
        """All the key columns."""
        return list(dict.fromkeys(name for keys in self.margins for name in keys))


def changed_names(fit: FitRecord) -> list[str]:
    """The data's columns that the fit transforms. A Vector is one column."""
    return [fit.options["vector"]["column"]] if "vector" in fit.options else fit.columns


def changed_columns(fit: FitRecord, schema: Schema, role: str) -> list[Column]:
    """The columns that the fit transforms, in this data. A Vector is its classes."""
    vector = fit.options.get("vector")
    if vector is not None:
        (column,) = find_again(schema, [vector["column"]], fit.formulas, role)
        packed = Packed.restored(column, vector)
        by_name = dict(zip(vector["names"], packed.classes(vector["names"]), strict=True))
        return [by_name[name] for name in fit.columns]
    columns = find_again(schema, fit.columns, fit.formulas, role)
    require_numbers(schema_of(columns), role)
    return columns


def key_columns(fit: FitRecord, schema: Schema, margin: int = 0) -> list[Column]:
    """One margin's keys, in this data."""
    keys = find_again(schema, fit.margins[margin], fit.formulas, "by")
    require_matching_types(select(fit.table, fit.margins[margin]).schema, schema_of(keys), "the fit")
    return keys


def margin_table(fit: FitRecord, margin: int) -> pl.DataFrame:
    """One margin's rows of the fit's table."""
    return _of_margin(fit, fit.table, margin)


def raked_groups(fit: FitRecord, margin: int) -> pl.DataFrame:
    """A rake's diagnostics for one margin, without the groups that had no target or could not meet it."""
    groups = _of_margin(fit, fit.diagnostics, margin)
    status = groups.get_column(status_name(fit.by), default=None)  # format 1 has none
    if status is None:
        return groups
    return groups.filter(status.is_in(["raked", "no weight"]))


def targeted_classes(fit: FitRecord) -> list[str]:
    return [name for name in fit.columns if f"{name}_target" in fit.diagnostics.schema]


def _of_margin(fit: FitRecord, table: pl.DataFrame, margin: int) -> pl.DataFrame:
    if len(fit.margins) == 1:
        return table
    return table.filter(table["margin"] == margin)


def write_record(fit: FitRecord, path: PathOrFile) -> None:
    shadowing = [name for name, formula in fit.formulas.items() if formula.shadows]
    if shadowing:
        raise InputError(
            f"The fit computed {listing(shadowing)} from an expression, which a file cannot hold, and would later "
            "take the data's own column for it. Fit again with an `alias`, and add that column before `apply`."
        )
    diagnostics = _as_parquet(fit.diagnostics)
    settings = {"format": FORMAT, **_settings(fit), "checksum": _checksum(fit)}
    metadata = {_SETTINGS: json.dumps(settings), _DIAGNOSTICS_BYTES: str(len(diagnostics))}
    table = _as_parquet(fit.table, metadata=metadata)
    footer_start = _footer_start(table)
    # Readers go only where the footer points, so they see the table alone.
    content = b"".join([table[:footer_start], diagnostics, table[footer_start:]])
    if isinstance(path, str | os.PathLike):
        with publishing(path) as draft:
            draft.write_bytes(content)
    else:
        _require_binary(path, "write")
        path.write(content)


def _require_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise InputError(f"A fit needs a path, or a file that is open in binary mode, not {type(file).__name__}.")


def _as_parquet(frame: pl.DataFrame, *, metadata: dict[str, str] | None = None) -> bytes:
    content = io.BytesIO()
    frame.write_parquet(content, metadata=metadata)
    return content.getvalue()


def _footer_start(content: bytes) -> int:
    footer_bytes = int.from_bytes(content[-_TRAILER_BYTES:].removesuffix(b"PAR1"), byteorder="little")
    return len(content) - _TRAILER_BYTES - footer_bytes


def read_record(path: PathOrFile) -> FitRecord:
    if isinstance(path, str | os.PathLike):
        if Path(path).expanduser().is_dir():
            raise InputError(f"{str(path)!r} is a folder, but a fit is one file.")
        content = read_bytes(path)
    else:
        _require_binary(path, "read")
        content = path.read()
        path = str(getattr(path, "name", "The file object"))
    try:
        return _parse(content, path)
    except InputError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:  # damage can surface as any error of any reader
        raise InputError(f"{path} is damaged, or is not a fit file: {error}. Restore it, or fit again.") from error


def _parse(content: bytes, path: str | Path) -> FitRecord:
    metadata = pl.read_parquet_metadata(io.BytesIO(content))
    if _SETTINGS not in metadata:
        raise InputError(f"{path} is not a fit: it has no polars-calib metadata. Write it with `Fit.write_parquet`.")
    settings = json.loads(metadata[_SETTINGS])
    version = settings.pop("format")
    if version > FORMAT:
        raise InputError(
            f"{path} has the newer fit format {version}; this release reads up to {FORMAT}. Upgrade polars-calib."
        )
    checksum = settings.pop("checksum")
    diagnostics = pl.read_parquet(_stored_diagnostics(content, metadata, version))
    fit = FitRecord(**settings, table=pl.read_parquet(content), diagnostics=diagnostics)
    if _checksum(fit) != checksum:
        raise ValueError("its checksum does not match")
    return fit


def _stored_diagnostics(content: bytes, metadata: Mapping[str, str], version: int) -> bytes:
    if version == 1:
        return base64.b64decode(metadata[_DIAGNOSTICS])
    end = _footer_start(content)
    start = end - int(metadata[_DIAGNOSTICS_BYTES])
    return content[start:end]


def _settings(fit: FitRecord) -> dict[str, Any]:
    settings = {"method": fit.method, "columns": fit.columns, "margins": fit.margins, "floor": float(fit.floor)}
    if fit.options:  # the checksums of files without any must stay the same
        settings["options"] = dict(fit.options)
    return settings


def _checksum(fit: FitRecord) -> str:
    """Parquet does not notice a changed number, so the values are hashed, in a form that any release can repeat."""
    digest = hashlib.sha256(json.dumps(_settings(fit)).encode())
    for column in [*fit.table, *fit.diagnostics]:
        digest.update(column.name.encode())
        digest.update(_as_bytes(nameless(column)))
    return digest.hexdigest()


def _as_bytes(column: pl.Series) -> bytes:
    if column.dtype == pl.Float64:
        return column.fill_null(-0.125).to_numpy().astype("<f8").tobytes()
    plain = column.cast(pl.String) if isinstance(column.dtype, TEXT) else column.to_physical()
    return json.dumps(plain.to_list(), default=str).encode()
