"""Scores from stored bucket tables."""

import json
from dataclasses import replace
from typing import Any

import polars as pl

from polars_calib.arrays import every_pair
from polars_calib.errors import InputError
from polars_calib.frames import Schema, collect
from polars_calib.inputs.columns import Column, find_column, find_numbers
from polars_calib.inputs.options import require_confidence
from polars_calib.key_text import describe
from polars_calib.scoring.bucket_table import FORMAT, LOSS_SUMS, MOMENT, STORED_SUMS, Layout
from polars_calib.scoring.decomposition import Decomposition, score_columns
from polars_calib.scoring.losses import Brier, loss_named
from polars_calib.scoring.schemes import Scheme, scheme_written_as
from polars_calib.scoring.schemes.fixed import FixedScheme, Graded
from polars_calib.scoring.schemes.ordered import Exact
from polars_calib.scoring.scores import named_scores, result_schema, scores_with_intervals
from polars_calib.scoring.terms import Terms
from polars_calib.scoring.uncertainty import uncertainty_columns
from polars_calib.streaming.passes import GROUP, Grouped, Selection, with_keys
from polars_calib.streaming.sources import Source
from polars_calib.text import listing

_SUMS = ["n", "events", *STORED_SUMS, "loss_sum", "n_missing"]
_STORE_AGAIN = "Make them again with `confidence` (0.1.0 did not store these sums), or roll them up without it."


def rollup(source: Source, by: list[Column], confidence: float | None) -> Any:
    rule = _rule_of(source.schema)
    stored_names = {name: name for name in ["lower", "upper", "group_n", *_SUMS]} | {"loss_sum": LOSS_SUMS[rule]}
    results = ["forecast", *score_columns(loss_named(rule))]
    if confidence is not None:
        require_confidence(confidence)
        stored_names |= _stored_moments(source.schema)
        results += uncertainty_columns(loss_named(rule))
    numbers = find_numbers(source.schema, stored_names.values(), "bucket table")
    columns = {name: column.floats for name, column in zip(stored_names, numbers, strict=True)}
    for name in ("forecast", "layout"):
        columns[name] = find_column(source.schema, name, "bucket table").values.cast(pl.String)
    schema = result_schema(by, results)

    def finish(stored: Grouped[pl.DataFrame]) -> pl.DataFrame:
        if stored.result.is_empty():
            return pl.DataFrame(schema=dict(schema))
        return with_keys(stored.keys, pl.concat(_scores(part, rule, confidence) for part in _by_model(stored)))

    selection = Selection(by=by, inputs=[], rules=[], columns=columns, needs_all_groups=confidence is not None)
    return source.summary_of_rows(selection, finish, schema)


def _rule_of(schema: Schema) -> str:
    rules = [rule for rule, name in LOSS_SUMS.items() if name in schema]
    if len(rules) > 1:
        raise InputError("These bucket tables do not line up: some use the Brier score and some the log loss.")
    if not rules or not {"layout", "forecast"} <= set(schema):
        raise InputError("`rollup` takes tables made by `buckets`, with all their columns.")
    return rules[0]


def _stored_moments(schema: Schema) -> dict[str, str]:
    """From the name of each further sum that the tables have to its column."""
    fullest = Terms(loss=Brier(), weighted=True, confidence=True, weighted_trials=True)
    found = {name: MOMENT + name for name in fullest.moments if MOMENT + name in schema}
    if not found:
        raise InputError(f"These bucket tables lack the sums for intervals. {_STORE_AGAIN}")
    return found


def _needed_moments(layout: Layout, table: pl.DataFrame) -> list[str]:
    """The further sums that every row must have. Weighted tables of `trials` have more than others."""
    weighted_trials = "same_row_products" in table.schema and table["same_row_products"].is_not_null().any()
    needed = Terms(loss=Brier(), weighted=layout.weighted, confidence=True, weighted_trials=weighted_trials).moments
    if not set(needed) <= set(table.columns) or table["level_variance"].has_nulls():
        raise InputError(f"Some of these bucket tables lack the sums for intervals. {_STORE_AGAIN}")
    if weighted_trials and table["same_row_products"].has_nulls():
        raise InputError(
            "These weighted bucket tables do not line up for intervals: only some were made with `trials`."
        )
    if any(table[name].has_nulls() for name in needed):
        raise InputError(f"A bucket table is damaged: some of its `{MOMENT}` columns have gaps.")
    return needed


def _by_model(stored: Grouped[pl.DataFrame]) -> list[Grouped[pl.DataFrame]]:
    """Multiclass forecasts that share no column are scored apart. Any other mix of layouts must line up."""
    layouts = _read_layouts(stored.result["layout"].unique(maintain_order=True).to_list())
    models: dict[tuple[str, ...], list[str]] = {}
    for text, layout in layouts.items():
        models.setdefault(tuple(layout.classes or []), []).append(text)
    names = [name for model in models for name in model]
    if len(models) == 1 or () in models or len(set(names)) < len(names):
        return [stored]
    return [stored._replace(result=stored.result.filter(pl.col("layout").is_in(texts))) for texts in models.values()]


def _scores(stored: Grouped[pl.DataFrame], rule: str, confidence: float | None) -> pl.DataFrame:
    table = stored.result
    layouts = _read_layouts(table["layout"].unique(maintain_order=True).to_list())
    layout = _common_layout(layouts)
    scheme = scheme_written_as(layout.buckets)
    _require_sound(table)
    names = list(layout.classes or table["forecast"].unique(maintain_order=True))
    forecaster = pl.col("forecast").replace_strict(names, range(len(names)), default=None, return_dtype=pl.Int64)
    table = table.with_columns(forecaster=forecaster).drop_nulls("forecaster")
    if not isinstance(scheme, FixedScheme | Exact):
        _require_whole(layout, stored.keys, table)
    if layout.classes:
        _require_all_classes(names, table)

    sums = _SUMS if confidence is None else [*_SUMS, *_needed_moments(layout, table)]
    bucket_sums = table.lazy().group_by(GROUP, "forecaster", bucket=_bucket(scheme, layouts)).agg(pl.col(sums).sum())
    classes = len(layout.classes or [])
    loss = loss_named(rule, sums_classes=bool(classes))
    decomposition = Decomposition(loss=loss, recalibrates=scheme._recalibrates, classes=classes)
    if confidence is None:
        return collect(named_scores(decomposition, decomposition.with_indices(bucket_sums), names), table.height)

    # Intervals are worked out for each forecaster in each group, though the tables may lack some.
    groups = stored.keys.height
    group, place = every_pair(groups, len(names))
    everyone = pl.LazyFrame({GROUP: group, "forecaster": place})
    bucket_sums = pl.concat([bucket_sums, everyone], how="diagonal").with_columns(pl.col(sums).fill_null(0.0))
    scores = scores_with_intervals(
        decomposition, bucket_sums, names, scheme=scheme, confidence=confidence, groups=groups, height=table.height
    )
    stored_places = table[GROUP] if classes else table[GROUP] * len(names) + table["forecaster"]
    return scores[stored_places.unique().sort()]


def _bucket(scheme: Scheme, layouts: dict[str, Layout]) -> pl.Expr:
    if not isinstance(scheme, FixedScheme):
        return pl.col("lower")
    # By number, since the last digit of an edge may differ between machines.
    middle = (pl.col("lower") + pl.col("upper")) / 2
    coarse = [text for text, layout in layouts.items() if layout.buckets != repr(scheme)]
    if scheme != Graded() or not coarse:
        return scheme._index(middle, nudge=1)
    has_coarse_rows = (pl.col("layout").is_in(coarse) & (pl.col("n") > 0)).any().over(GROUP)
    return (
        pl.when(has_coarse_rows).then(Graded._coarse._index(middle, nudge=1)).otherwise(scheme._index(middle, nudge=1))
    )


def _read_layouts(texts: list[str]) -> dict[str, Layout]:
    try:
        fields = {text: json.loads(text) for text in texts}
        newest = max(each["format"] for each in fields.values())
        if newest > FORMAT:
            raise InputError(
                f"A bucket table has format {newest}, and this release reads up to {FORMAT}. Upgrade polars-calib."
            )
        layouts = {text: Layout(**each) for text, each in fields.items()}
        return {text: replace(each, buckets=repr(scheme_written_as(each.buckets))) for text, each in layouts.items()}
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, SyntaxError, AttributeError) as error:
        raise InputError("A bucket table is damaged: its `layout` column is not what `buckets` wrote.") from error


def _common_layout(layouts: dict[str, Layout]) -> Layout:
    """`Graded` tables may stand beside those of the scheme that they nest in."""
    if any(layout.buckets == repr(Graded()) for layout in layouts.values()):
        layouts = {text: _as_graded(layout) for text, layout in layouts.items()}
    first = next(iter(layouts))
    for text, layout in layouts.items():
        if layout != layouts[first]:
            raise InputError(
                f"These bucket tables do not line up: {first} and {text}. Make them with the same options."
            )
    return layouts[first]


def _as_graded(layout: Layout) -> Layout:
    if layout.buckets == repr(Graded._coarse):
        return replace(layout, buckets=repr(Graded()))
    return layout


def _require_sound(table: pl.DataFrame) -> None:
    sums = pl.col(_SUMS)
    has_bounds = pl.col("lower").is_between(0, pl.col("upper")) & (pl.col("upper") <= 1)
    sound = pl.all_horizontal(
        pl.col("forecast").is_not_null(), (sums >= 0) & sums.is_not_nan(), (pl.col("n") == 0) | has_bounds
    )
    if not table.select(sound.fill_null(False).all()).item():
        raise InputError("A bucket table is damaged: each row needs a forecaster, its bounds, and sums of 0 or more.")


def _require_whole(layout: Layout, keys: pl.DataFrame, table: pl.DataFrame) -> None:
    """Buckets that were cut from the data describe only the rows that they were cut from."""
    rows = pl.col("n").sum().over(GROUP, "forecaster")
    mixed = table.filter(pl.col("group_n") > 0, pl.col("group_n") != rows)[GROUP].unique().sort()
    if len(mixed):
        raise InputError(
            f"{layout.buckets} buckets depend on their own rows, so those in {describe(keys, mixed.to_numpy())} "
            "do not line up. Store tables with fixed buckets, such as Graded or Nearest."
        )


def _require_all_classes(names: list[str], table: pl.DataFrame) -> None:
    rows = table.group_by(GROUP, "forecaster").agg(pl.col("n").sum())
    alike = rows.group_by(GROUP).agg(alike=(pl.col("n").n_unique() == 1) & (pl.len() == len(names)))
    if not alike["alike"].all():
        raise InputError(f"A multiclass bucket table needs all its rows for each of {listing(names)}.")
