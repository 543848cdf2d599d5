"""CSV files as people really save them. Every column is read as text, and only those we compute on are parsed."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from polars_calib import InputError
from polars_calib.cli import csv_cells
from polars_calib.cli.csv_layout import find_layout
from polars_calib.cli.csv_rows import scan_text
from polars_calib.cli.listings import list_files
from polars_calib.cli.total_rows import TotalRow, find_total_rows
from polars_calib.frames import TEXT, frame_of, literal, nameless
from polars_calib.text import listing

type KeyTypes = Mapping[str, pl.DataType | None]  # None leaves the type to the file
_AS_READ = "polars-calib as read::"  # starts the name of a parsed column's copy, which is the one to write


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How to get a column from its text."""

    dtype: pl.DataType
    parse: Callable[[pl.Series], pl.Series]


UNCHANGED = Conversion(dtype=pl.String(), parse=lambda text: text)
STRIPPED = Conversion(dtype=pl.String(), parse=csv_cells.stripped)


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """A CSV file, or several alike."""

    source: str
    text: pl.LazyFrame
    sample: pl.DataFrame
    separator: str
    total_rows: list[TotalRow]  # of all the files, under the files' own column names

    @classmethod
    def open(cls, source: str) -> Sheet:
        layouts = [find_layout(path) for path in list_files(source)]
        first = layouts[0]
        for other in layouts[1:]:
            if set(other.sample.columns) != set(first.sample.columns) or other.separator != first.separator:
                raise InputError(f"{first.path} and {other.path} differ in their columns or separator.")
        texts = {layout.path: scan_text(layout) for layout in layouts}
        total_rows = [row for path, rows in texts.items() for row in find_total_rows(path, rows)]
        text = pl.concat(texts.values(), how="diagonal")
        sample = pl.concat([layout.sample for layout in layouts], how="diagonal")  # each may have its own decimal mark
        return cls(source=source, text=text, sample=sample, separator=first.separator, total_rows=total_rows)

    @property
    def columns(self) -> list[str]:
        return self.sample.columns

    def first_cells(self, name: str) -> pl.Series:
        return nameless(self.sample[name])

    def spelt_as(self, names: Collection[str]) -> Sheet:
        """The sheet with those columns renamed that differ from one of `names` by letter case alone."""
        unclaimed = [column for column in self.columns if column not in names]
        absent = set(names) - set(self.columns)
        renames = {}
        for name in absent:
            candidates = [column for column in unclaimed if column.casefold() == name.casefold()]
            claimants = [other for other in absent if other.casefold() == name.casefold()]
            if len(candidates) == 1 and len(claimants) == 1:
                renames[candidates[0]] = name
        return replace(self, text=self.text.rename(renames), sample=self.sample.rename(renames))

    def conversions(
        self, *, numbers: Collection[str], keys: KeyTypes, features: Collection[str] = ()
    ) -> dict[str, Conversion]:
        """How to parse those of the named columns that the sheet has. `features` are keys whose order matters."""
        numbers = [name for name in self.columns if name in numbers]
        keys = {name: dtype for name, dtype in keys.items() if name in self.columns and name not in numbers}
        lossless = self.lossless([name for name, dtype in keys.items() if dtype is None])
        ordered = [name for name in features if name in keys and name not in lossless]
        keys |= {name: csv_cells.ordered_type(self.first_cells(name)) for name in ordered}
        measured = [name for name in ordered if keys[name] == pl.Float64]
        cells = pl.concat([pl.Series(dtype=pl.String), *map(self.first_cells, [*numbers, *measured])])
        decimal_mark = csv_cells.find_decimal_mark(cells, self.separator)

        def parsed_as(name: str, dtype: pl.DataType) -> Conversion:
            parser = csv_cells.CellParser(source=self.source, column=name, dtype=dtype, decimal_mark=decimal_mark)
            return Conversion(dtype=dtype, parse=parser)

        conversions = {name: parsed_as(name, pl.Float64()) for name in numbers}
        conversions |= dict.fromkeys(keys, STRIPPED)
        conversions |= lossless
        for name, dtype in keys.items():
            if dtype is not None and not isinstance(dtype, TEXT):
                conversions[name] = parsed_as(name, dtype)
        return conversions

    def lossless(self, names: Collection[str]) -> dict[str, Conversion]:
        """Conversions to numbers, for those columns in which that changes no value's text."""
        candidates: list[tuple[str, pl.DataType]] = list(itertools.product(names, [pl.Float64(), pl.Int64()]))
        candidates = _surviving(self.sample.lazy(), candidates)  # spares most text columns the pass below
        candidates = _surviving(self.text, candidates)
        return {name: Conversion(dtype=dtype, parse=partial(_cast, dtype)) for name, dtype in candidates}

    def require_distinct(self, name: str, conversion: Conversion) -> None:
        """Refuse a key in which two texts, such as 1 and 1.0, would become one number."""
        distinct = self.text.select(literal(name).str.strip_chars().alias("text")).unique().sort("text")
        texts = distinct.collect(engine="streaming").to_series()
        values = conversion.parse(texts)
        merged = values.filter(values.is_duplicated()).drop_nulls()
        if not merged.is_empty():
            raise InputError(
                f"The key {name!r} of {self.source} has {listing(texts.filter(values == merged[0]))}, which are one "
                "number, and it is matched as a number. Write each key in one way, or store it as text in the "
                "targets or the fit. A feature stays text in a Parquet file."
            )

    def scan(
        self, conversions: Mapping[str, Conversion], *, copies: Mapping[str, Conversion] | None = None
    ) -> pl.LazyFrame:
        """The parsed rows. `copies` go along with them, until `as_read` puts them in their columns' places."""
        outputs = {name: (name, conversions.get(name, UNCHANGED)) for name in self.columns}
        for name, conversion in (copies or {}).items():
            outputs[_AS_READ + name] = (name, conversion)

        def parse(batch: pl.DataFrame) -> pl.DataFrame:
            columns = []
            for output, (name, conversion) in outputs.items():
                columns.append(conversion.parse(nameless(batch[name])).alias(output))
            return frame_of(columns)

        schema = {output: conversion.dtype for output, (_, conversion) in outputs.items()}
        return self.text.map_batches(parse, schema=schema, streamable=True, predicate_pushdown=False)


def as_read(rows: pl.LazyFrame) -> pl.LazyFrame:
    """The rows of `Sheet.scan`, with each copy in the place of its parsed column."""
    names = rows.collect_schema().names()
    copies = {name: name.removeprefix(_AS_READ) for name in names if name.startswith(_AS_READ)}
    if not copies:
        return rows
    restored = rows.drop(pl.selectors.by_name(list(copies.values()))).rename(copies)
    return restored.select(pl.selectors.by_name([name for name in names if name not in copies]))


def _cast(dtype: pl.DataType, text: pl.Series) -> pl.Series:
    numbers = text.cast(dtype, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    return csv_cells.stripped(text).cast(dtype)


def _surviving(rows: pl.LazyFrame, candidates: list[tuple[str, pl.DataType]]) -> list[tuple[str, pl.DataType]]:
    if not candidates:
        return []
    checks = []
    for place, (name, dtype) in enumerate(candidates):
        text = literal(name).str.strip_chars()
        value = pl.when(text != "").then(text)
        checks.append(csv_cells.survives(value, dtype).alias(str(place)))
    verdicts = rows.select(checks).collect(engine="streaming").row(0)
    return list(itertools.compress(candidates, verdicts))
