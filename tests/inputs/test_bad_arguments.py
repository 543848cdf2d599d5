"""A wrong argument is refused with a message that says what is wrong."""

import polars as pl
import pytest

import polars_calib as calib

FRAME = pl.DataFrame(
    {
        "a": [0.2, 0.6, 0.5, 0.1],
        "b": [0.8, 0.4, 0.5, 0.9],
        "c": [0.0] * 4,
        "y": [0, 1, 1, 0],
        "g": ["x", "x", "z", "z"],
        "w": [1, 1, 0, 0],
        "huge": [1e308] * 4,
    }
).with_columns(pair=pl.concat_arr("a", "b"), total="g")
LEVELS = {"x": 1, "z": 1}
SHARES = pl.DataFrame({"g": ["x", "z"], "a": [0.4, 0.5]})

PAIR, CLASSES = calib.Vector("pair"), {0: "a", 1: "b"}
LONG = pl.DataFrame({"label": ["a", None], "value": [0.5, 0.5], "nested": [[1], [2]]})
TOTALS = pl.DataFrame({"g": ["x", "z"], "n": [1, 1], "m": [2, 2]})

REFUSALS = {
    "Two different keys are both called": lambda c: c.rake(calib.Margin(SHARES, by=pl.col("total").alias("g")), by="g"),
    "or a Polars frame, not float": lambda c: c.rake(0.5),
    "but the labels of 'pair'": lambda c: c.rake({"cat": 0.5}, classes=PAIR),
    "takes column names or a Vector's labels": lambda c: c.rake({("a", "b"): 0.5}),
    "exactly one column for each outcome label": lambda c: c.score({0: pl.col("a", "b"), 1: "c"}, "y"),
    "`columns` takes column names": lambda c: c.rake(calib.Margin(SHARES, by="g", columns=[])),
    "a class and also a key": lambda c: c.rake(calib.Margin(SHARES, by="g", columns={"g": "a"})),
    "must hold texts or codes": lambda c: c.rake(calib.Margin(LONG, long=("nested", "value"))),
    "must hold a label in each row": lambda c: c.rake(calib.Margin(LONG, long=("label", "value"))),
    "must have 2 to": lambda c: c.score(pl.concat_arr("a"), "y"),
    "has no levels for": lambda c: c.rake_weights(calib.Margin({"g": LEVELS}, by="y")),
    "no key column 'y' in the margin": lambda c: c.rake_weights(calib.Margin(TOTALS, by="y", columns="n")),
    "names the column of totals": lambda c: c.rake_weights(calib.Margin(TOTALS, by="g", columns={"size": "n"})),
    "has one column of totals": lambda c: c.rake_weights(calib.Margin(TOTALS, by="g", columns=["n", "m"])),
    "`poststratify` takes one margin": lambda c: c.poststratify({"g": LEVELS, "y": {0: 1, 1: 1}}),
    "A fit takes one forecast": lambda c: c.fit_recalibration(["a", "b"], "y", method="logistic"),
    "takes one column of probabilities": lambda c: c.fit_recalibration(CLASSES, "y", method="beta"),
    "multiclass forecasts with the baseline's labels": lambda c: c.compare("a", "y", baseline=CLASSES),
    "must share no column": lambda c: c.compare({0: "a", 1: "c"}, "y", baseline=CLASSES),
    "`suffix` must be text, not 1": lambda c: c.fit_rake({"a": 0.5}).to_sql("rows", suffix=1),
    "would hide the column 'g'": lambda c: c.sink_parquet("never", partition_by=pl.col("g").str.head(1)),
    "too large to be cubed": lambda c: c.segments("a", "y", "g", weight=pl.lit(1e120)),
    "which cannot be a key": lambda c: c.score("a", "y", by="pair"),
    "two or more outcome labels": lambda c: c.score({0: "a"}, "y"),
    "each say what the outcome is": lambda c: c.score("a", "y", trials="w", positive=1),
    "besides the baseline": lambda c: c.compare([], "y", baseline="a"),
    "tables made by `buckets`": lambda c: c.rollup(),
    "a list of `calib.Margin`": lambda c: c.rake([SHARES]),
    "name no class column": lambda c: c.rake(SHARES.select("g"), by="g"),
    "takes one Vector": lambda c: c.rake({"a": 0.5}, classes=[calib.Vector("pair"), "a"]),
    "there is None for 'a'": lambda c: c.rake({"a": None}),
    "`suffix` must be text": lambda c: c.rake({"a": 0.5}, suffix=2),
    "also a key or the weight": lambda c: c.rake({"a": 0.5}, weight="a"),
    "equally long lists": lambda c: c.rank_flips(["a", "b"], ["a"]),
    "`apply` takes a Fit, not str": lambda c: c.apply("fit.parquet"),
    "`prior` must map each class": lambda c: c.fit_shares(["a", "b"], prior="even"),
    "`prior` must be one table.*lacks 'b'": lambda c: c.fit_shares(["a", "b", "c"], prior=FRAME[0]["a", "c"]),
    "no margins to calibrate to": lambda c: c.rake_weights([]),
    "levels of 'g' must be of one type": lambda c: c.rake_weights({"g": {"x": 1, 2: 1}}),
    "'total' is named like the column of totals": lambda c: c.rake_weights({"total": LEVELS}),
    "`alias` must be a column name": lambda c: c.rake_weights({"g": LEVELS}, alias=3),
    "`bounds`": lambda c: c.rake_weights({"g": LEVELS}, bounds=3),
    "`estimate` needs a column": lambda c: c.estimate([]),
    "so it needs `margins`": lambda c: c.estimate("a", rake_by="g"),
    "needs a `confidence` level": lambda c: c.report("a", "y", confidence=None),
    "Only rakes and weights have shares": lambda c: c.fit_recalibration("a", "y", method="isotonic").shares(),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize("frame", [FRAME, FRAME.lazy()], ids=["DataFrame", "LazyFrame"])
def test_methods(frame, message):
    with pytest.raises(calib.InputError, match=message):
        REFUSALS[message](frame.calib).lazy().collect()


@pytest.mark.parametrize(
    "margin",
    [
        "g",
        calib.Margin({"g": LEVELS}, columns="n"),
        calib.Margin({"g": LEVELS}, long=("g", "n")),
        LEVELS,
        calib.Margin(LEVELS, by=["g", "y"]),
    ],
    ids=["a name alone", "levels with columns", "levels with long", "levels of no key", "levels of two keys"],
)
def test_a_margin_for_weights_in_another_form_is_told_the_forms(call, margin):
    with pytest.raises(calib.InputError, match="A margin is a frame of keys and a `total` column"):
        call(FRAME, "rake_weights", margin)


@pytest.mark.parametrize(
    ("method", "arguments", "options"),
    [
        ("rake", [{"a": 0.5}], {}),
        ("score", ["a", "y"], {}),
        ("buckets", ["a", "y"], {}),
        ("compare", ["a", "y"], {"baseline": "b"}),
    ],
)
def test_weights_whose_sum_overflows(call, method, arguments, options):
    with pytest.raises(calib.InputError, match=r"'huge' must hold finite weights of 0 or more, up to 1e\+270"):
        call(FRAME, method, *arguments, weight="huge", **options)


def test_the_largest_weights_give_the_same_score_as_no_weights(call):
    heavy = call(FRAME, "score", "a", "y", weight=pl.lit(1e270))
    assert heavy["brier"].item() == pytest.approx(((FRAME["a"] - FRAME["y"]) ** 2).mean())


def test_a_level_with_a_total_but_no_weight(call):
    with pytest.raises(calib.InfeasibleError, match="g='z'"):
        call(FRAME, "rake_weights", {"g": LEVELS, "y": {0: 1, 1: 1}}, weight="w")


@pytest.mark.parametrize(
    "labels, message",
    [
        ("ab", "must be a list"),
        ({"a", "b"}, "must be a list"),
        ([None, "b"], "texts or numbers"),
        ([1, "1"], "must all differ"),
        ([1, 1.0], "must all differ"),
    ],
)
def test_labels_of_a_vector(labels, message):
    with pytest.raises(calib.InputError, match=message):
        calib.Vector("pair", labels)


@pytest.mark.parametrize("edges", [3, ["low", "high"]])
def test_edges_that_are_no_numbers(edges):
    with pytest.raises(calib.InputError, match="edges"):
        calib.Edges(edges)


@pytest.mark.parametrize(
    "message, expression",
    [
        ("An expression takes Graded", lambda p: p.calibration_index("y", buckets=calib.Quantile())),
        ("column names or expressions, not int", lambda p: p.brier(1)),
        ("must be numbers, not String", lambda p: p.brier("g")),
    ],
)
def test_arguments_of_expressions(message, expression):
    with pytest.raises(calib.InputError, match=message):
        FRAME.select(expression(pl.col("a").calib))


@pytest.mark.parametrize(
    "name, targets, options",
    [
        ("slope", {"slope": 0.5, "b": 0.5}, {"keep_order": True}),
        ("margin", [calib.Margin({"margin": 0.4}, by="g"), calib.Margin({"margin": 0.4}, by="y")], {}),
    ],
)
def test_a_class_that_is_named_like_a_column_of_the_fit(name, targets, options):
    with pytest.raises(calib.InputError, match=f"{name}' is named like"):
        FRAME.rename({"a": name}).calib.fit_rake(targets, **options)


@pytest.mark.parametrize(
    "limit, job",
    [
        ("inputs.class_margins.MOST_CLASSES", lambda c: c.rake({"a": 0.5, "b": 0.5})),
        ("inputs.published.MOST_LABELS", lambda c: c.rake(calib.Margin(LONG.fill_null("b"), long=("label", "value")))),
        ("raking.flips.MOST_ROWS", lambda c: c.rank_flips("a", "b")),
        ("scoring.segments.search.MOST_SEGMENTS", lambda c: c.segments("a", "y", "g")),
        ("weights.estimate.MOST_ANSWERS", lambda c: c.estimate("g")),
    ],
)
def test_input_past_a_limit(monkeypatch, limit, job):
    monkeypatch.setattr(f"polars_calib.{limit}", 1)
    with pytest.raises(calib.InputError, match=r"the limit is 1\b|up to 1 rows"):
        job(FRAME.calib)


def test_a_schema_takes_no_expression():
    with pytest.raises(calib.InputError, match="A schema takes column names"):
        calib.schemas.forecasts(pl.col("a"), "y")


def test_the_namespace_takes_only_frames():
    with pytest.raises(calib.InputError, match="not dict"):
        calib.Calib({"a": [0.5]})
