import numpy as np
import polars as pl
import pytest
from pandera.errors import SchemaError
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import special, stats

import polars_calib as calib

CLASSES = ["white", "black", "other"]
MAPPING = {name: name for name in CLASSES}
SHARES = {"other": 0.2, "white": 0.5, "black": 0.3}
SHAPES = {
    "array": pl.concat_arr(CLASSES),
    "list": pl.concat_list(CLASSES),
    "struct": pl.struct("other", "white", "black"),
    "logits": pl.concat_arr(pl.col(CLASSES).log() + pl.col("voter")),
}


@pytest.fixture(params=SHAPES)
def packed(request, voters):
    """Rows with their classes as columns and in `v`, of which some have no prediction, and how to describe `v`."""
    known = pl.col("voter") % 50 > 0
    rows = voters.head(1500).with_columns(
        pl.when(known).then(pl.col(CLASSES)), v=pl.when(known).then(SHAPES[request.param])
    )
    return rows, calib.Vector("v", np.array(CLASSES), logits=request.param == "logits")


def unpacked(column):
    if column.dtype == pl.Struct:
        return column.struct.unnest()[CLASSES]
    return column.cast(pl.Array(pl.Float64, 3)).arr.to_struct(CLASSES).struct.unnest()


@pytest.mark.parametrize("method", ["score", "buckets"])
@pytest.mark.parametrize("options", [{}, {"rule": "log", "confidence": 0.9}, {"per_class": True}, {"top_label": True}])
def test_scores_are_those_of_the_columns(call, packed, method, options):
    rows, vector = packed
    found, expected = (call(rows, method, forecast, "race", by="age", **options) for forecast in (vector, MAPPING))
    assert_frame_equal(
        found.select(pl.exclude("forecast", "layout")), expected.select(pl.exclude("forecast", "layout"))
    )
    assert found["forecast"][0] == (
        "v[white]" if "per_class" in options or (method, options.get("top_label")) == ("buckets", None) else "v"
    )


@pytest.mark.parametrize("options", [{}, {"keep_order": "black"}])
def test_a_rake_writes_the_shape_that_it_read(call, packed, options, tmp_path, tiny_memory):
    rows, vector = packed
    options = {"by": "age", "missing": "keep", **options}
    found = call(rows, "rake", SHARES, classes=vector, **options)
    assert found.schema == rows.schema
    assert found["v"].is_null().equals(rows["v"].is_null())
    assert_frame_equal(unpacked(found["v"]), rows.calib.rake(SHARES, **options)[CLASSES])
    rows.calib.fit_rake(SHARES, classes=vector, **options).write_parquet(tmp_path / "fit.parquet")
    applied = call(rows, "apply", calib.read_fit(tmp_path / "fit.parquet"), missing="keep", suffix="_new")
    assert_frame_equal(unpacked(applied["v_new"]), unpacked(found["v"]))


@pytest.mark.parametrize("method", ["temperature", "vector"])
def test_recalibration_is_that_of_the_columns(call, packed, method):
    rows, vector = packed
    found, expected = (
        rows.calib.fit_recalibration(each, "race", method=method, by="age") for each in (vector, MAPPING)
    )
    assert_frame_equal(unpacked(call(rows, "apply", found)["v"]), rows.calib.apply(expected)[CLASSES])
    assert found.plot().to_dict()


@pytest.mark.parametrize("height", [0, 1, 3])
@pytest.mark.parametrize("dtype", [pl.Array(pl.Float64, 2), pl.List(pl.Float64)])
def test_a_few_rows_are_packed_in_their_shape(call, dtype, height):
    fitted = pl.DataFrame({"v": [[0.5, 0.5]]}, {"v": dtype})
    fit = fitted.calib.fit_rake({0: 0.75, 1: 0.25}, classes=calib.Vector("v", [0, 1]))
    rows = pl.DataFrame({"v": [None, [0.25, 0.75], [1.0, 0.0]]}, {"v": dtype})
    expected = pl.DataFrame({"v": [None, [0.5, 0.5], [1.0, 0.0]]}, {"v": dtype})
    assert_frame_equal(call(rows.head(height), "apply", fit, missing="keep"), expected.head(height))


def test_default_labels(call):
    rows = pl.DataFrame({"y": [0, 1], "p": [[0.5, 0.5], [0.2, 0.8]]}).with_columns(
        array=pl.col("p").cast(pl.Array(pl.Float32, 2)),
        struct=pl.struct(pl.col("p").list.get(place).alias(str(place)) for place in (1, 0)),
    )
    found = call(rows, "score", ["p", "array", "struct"], "y")
    assert found["forecast", "brier"].rows() == [(name, approx(0.29)) for name in ["p", "array", "struct"]]
    assert call(rows, "rake", {0: 0.65}, classes="p", keep_order=0)["p"].list.get(0).to_list() == approx([0.8, 0.5])


@pytest.fixture
def models(voters):
    flat = [pl.col(name) / 2 + 1 / 6 for name in reversed(CLASSES)]
    rows = voters.with_columns(old=pl.when(pl.col("voter") > 99).then(pl.struct(flat)), new=pl.struct(CLASSES))
    return rows.with_columns(w=pl.col("voter") % 3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "age", "weight": "w", "confidence": 0.9},
        {"top_label": True},
        {"buckets": calib.Quantile(5), "confidence": 0.9},
    ],
)
def test_several_models_score_as_each_alone(call, models, options):
    alone = pl.concat(models.calib.score(name, "race", **options) for name in ("new", "old"))
    found = call(models, "score", ["new", "old"], "race", **options)
    assert_frame_equal(found, alone, check_row_order="by" not in options)


def test_several_models_roll_up_and_are_drawn(call, models, tmp_path):
    stored = call(models, "buckets", ["new", "old"], "race", by="county")
    assert_frame_equal(call(stored, "rollup").drop("ece"), models.calib.score(["new", "old"], "race").drop("ece"))
    chart = models.calib.plot(["new", "old"], "race").to_json()
    assert all(f'"{name}"' in chart for name in ["new", "old", "Class black"])
    models.calib.report(["new", "old"], "race", by="age", path=tmp_path / "report.html")
    assert "old" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("rule", ["brier", "log"])
def test_models_are_compared_by_a_paired_test(call, models, rule):
    shared = models.drop_nulls("old")
    happened = shared["race"].to_numpy()[:, None] == CLASSES

    def losses(name):
        p = unpacked(shared[name]).to_numpy()
        return ((p - happened) ** 2).sum(axis=1) if rule == "brier" else -np.log(p[happened])

    test = stats.ttest_rel(losses("new"), losses("old"))
    for challenger in (["old", "new"], MAPPING):
        found = call(models, "compare", challenger, "race", baseline="old", rule=rule)
        assert found["n", "n_missing", "lower", "upper"].row(0) == approx(
            (shared.height, 100, *test.confidence_interval())
        )


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_top_label_of_many_classes(call, logits, dtype):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 4, (400, 1000)).astype(dtype)
    p, y = special.softmax(z, axis=1), (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    rows, vector = pl.DataFrame({"v": z if logits else p, "y": y}), calib.Vector("v", logits=logits)
    top, right = p.max(axis=1), p.argmax(axis=1) == y
    ece = np.abs(np.bincount(np.minimum(top * 10, 9).astype(int), top - right)).sum() / 400
    for options in ({"top_label": True}, {}):
        found = call(rows, "score", vector, "y", buckets=calib.Uniform(10), **options)
        assert found["forecast", "ece"].row(0) == ("v", approx(ece, rel=1e-5))
    for bad in [np.nan] if logits else [np.nan, -0.001, 0.5]:
        broken = rows["v"].to_numpy().copy()
        broken[7, 9] = bad
        with pytest.raises(calib.InputError, match="1 row"):
            call(rows.with_columns(v=broken), "score", vector, "y", top_label=True)


def test_a_mapping_of_many_classes_has_a_short_name():
    rows = pl.DataFrame({f"c{place}": [0.02] for place in range(50)}).with_columns(y=3)
    assert rows.calib.score(dict(enumerate(rows.columns[:50])), "y")["forecast"].item() == "c0+...+c49 (50 classes)"


def test_logits_of_any_size(call):
    rows = {"z": [[1e308, -1e308], [np.inf, 0.0], [-np.inf, -5000.0], [0.0, 2000.0]], "y": [0, 0, 1, 0]}
    vector = calib.Vector("z", logits=True)
    assert call(rows, "score", vector, "y")["brier"].item() == 0.5
    assert call(rows, "score", vector, "y", rule="log")["log_loss"].item() == 500


def test_probabilities_are_not_taken_for_logits(call):
    rng = np.random.default_rng(1)
    rows = pl.DataFrame({"z": rng.normal(size=(200, 3)), "y": rng.integers(0, 3, 200)})
    vector = calib.Vector("z", logits=True)
    fit = rows.calib.fit_rake({0: 0.3}, classes=vector)
    output = pl.concat([rows.clear(1), rows]).calib.apply(fit, missing="keep")
    for arguments, options in [(["apply", fit], {"missing": "keep"}), (["score", vector, "y"], {"top_label": True})]:
        with pytest.raises(calib.InputError, match="'z' is read as logits, but its rows are probabilities"):
            call(output, *arguments, **options)
    some_look_like_them = pl.concat([output[1:100], rows])
    assert call(some_look_like_them.rechunk(), "score", vector, "y")["n"].item() == 299


def test_a_temperature_sees_logits_whose_probabilities_are_zero(call):
    rng = np.random.default_rng(1)
    z = rng.normal(size=(3000, 3))
    rows = pl.DataFrame({"z": z, "huge": z * 5000, "y": (z + rng.gumbel(size=z.shape)).argmax(axis=1)})
    small, huge = (
        rows.calib.fit_recalibration(calib.Vector(name, logits=True), "y", method="temperature")
        for name in ("z", "huge")
    )
    assert call(rows, "apply", huge)["huge"].to_numpy() == approx(rows.calib.apply(small)["z"].to_numpy(), abs=1e-6)


@pytest.mark.parametrize(
    "bad, logits, cause",
    [
        ([0.5, 0.25, 0.25], False, "2 numbers in each row"),
        ([], False, "2 numbers in each row"),
        ([1.0, None], False, "none of them null"),
        ([1.0, np.nan], True, "null or NaN"),
        ([-np.inf, -np.inf], True, "2 numbers in each row"),
        ([2.0, -1.0], False, "logits=True"),
        ([0.5, 0.2], False, "sum to 1"),
    ],
)
def test_bad_rows(call, bad, logits, cause):
    rows, vector = pl.DataFrame({"v": [[0.5, 0.5], None, bad], "y": 0}), calib.Vector("v", logits=logits)
    fit = rows[:1].calib.fit_rake({0: 0.3}, classes=vector)
    with pytest.raises(calib.InputError, match=cause):
        call(rows, "score", vector, "y")
    with pytest.raises(calib.InputError, match=cause):
        rows.lazy().calib.apply(fit, suffix="_new", missing="keep").filter(pl.col("v").list.len() == 2).collect()


@pytest.mark.parametrize(
    "forecast, cause",
    [
        (calib.Vector("v", [0, 1, 2]), "2 classes, but 3 labels"),
        (calib.Vector(pl.struct(a=0.5, b=0.5), ["b", "c"]), "partly the fields"),
        (calib.Vector("y"), "Array, List or Struct"),
        (["v", "y"], "beside single columns"),
        (["v", "v"], "more than once"),
        (["v", calib.Vector(pl.col("v").alias("u"), [1, 2])], "same labels"),
        (pl.col("v").cast(pl.List(pl.String)), "must hold numbers"),
    ],
)
def test_bad_arguments(call, forecast, cause):
    with pytest.raises(calib.InputError, match=cause):
        call({"v": np.array([[0.5, 0.5]]), "y": [0]}, "score", forecast, "y")


@pytest.mark.parametrize("several", [list, set, iter, pl.Series])
def test_list_columns_may_be_named_in_any_collection(call, several):
    rows = pl.DataFrame({"v": [[0.5, 0.5], [0.2, 0.8]], "y": [0, 1]})
    assert call(rows, "score", several(["v"]), "y")["brier"].item() == pytest.approx((0.5 + 0.08) / 2)


@pytest.mark.parametrize("dtype", [pl.List(pl.Float64), pl.Array(pl.Float64, 2)])
@pytest.mark.parametrize("schema", [calib.schemas.forecasts("v", "y"), calib.schemas.class_probabilities("v")])
def test_a_schema_says_that_it_cannot_check_a_vector(schema, dtype):
    rows = pl.DataFrame({"v": pl.Series([[0.5, 0.5]], dtype=dtype), "y": [0]})
    with pytest.raises(SchemaError, match="checks columns of single values, but 'v' is"):
        schema.validate(rows)


def test_a_fit_refuses_a_struct_with_other_fields(call):
    rows = pl.DataFrame({"v": [{"cat": 0.2, "dog": 0.8}]})
    fit = rows.calib.fit_rake({"cat": 0.5, "dog": 0.5}, classes="v")
    others = {"v": [{"hen": 0.2, "fox": 0.8}]}
    with pytest.raises(calib.InputError, match="The fit needs the fields 'cat', 'dog' in 'v'"):
        call(others, "apply", fit)
