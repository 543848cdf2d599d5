import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib
from polars_calib.raking import wide

CLASSES = ["white", "black", "other"]
SHARES = {"white": 0.5, "black": 0.3, "other": 0.2}
KEEP = {"unmatched": "keep", "missing": "keep", "unreachable": "keep"}


@pytest.fixture(params=["plain", "wide", "one order", "all orders"])
def form(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(wide, "MOST_PLANNED_CLASSES", 1)
    return {"keep_order": {"one order": "black", "all orders": True}.get(request.param, False)}


def statuses(fit):
    return fit.diagnostics["status"].to_list()


@pytest.mark.parametrize("by", [None, "county"])
def test_rows_without_a_prediction_count_for_nothing(call, voters, form, by, tiny_memory, caplog):
    row = pl.int_range(pl.len())
    rows = voters.with_columns(
        pl.when(row % 7 > 0).then(pl.col("white", "black")), w=pl.when(row % 7 > 0).then(row % 3)
    ).with_columns(pl.when(row % 14 > 0).then("other"))
    options = {"by": by, "weight": "w", **form}
    with pytest.raises(calib.InputError, match='missing="keep"'):
        call(rows, "rake", SHARES, **options)

    found = call(rows, "rake", SHARES, missing="keep", **options)
    gap = pl.col("white").is_null()
    assert_frame_equal(found.filter(~gap), rows.filter(~gap).calib.rake(SHARES, **options))
    assert_frame_equal(found.filter(gap), rows.filter(gap))
    assert caplog.messages == [f"Left unchanged: {rows['white'].null_count():,} rows without a prediction."]

    fit = rows.calib.fit_rake(SHARES, missing="keep", **options)
    assert fit.diagnostics["n_missing"].sum() == rows["white"].null_count()
    assert_frame_equal(call(rows, "apply", fit, missing="keep"), found)
    with pytest.raises(calib.InputError, match='missing="keep"'):
        call(rows, "apply", fit)


@pytest.mark.parametrize("bad", [float("nan"), 1.5])
def test_a_bad_value_is_no_gap(call, bad):
    with pytest.raises(calib.InputError, match="'b' must hold probabilities"):
        call({"a": [0.5, None], "b": [0.5, bad]}, "rake", {"a": 0.4, "b": 0.6}, **KEEP)


def test_a_group_without_any_prediction_needs_no_target(call):
    rows, targets = pl.DataFrame({"g": [1, 2, 3], "p": [0.5, None, None]}), pl.DataFrame({"g": [1, 2], "p": 0.3})
    fit = rows.calib.fit_rake(targets, by="g", missing="keep")
    assert statuses(fit) == ["raked", "no weight", "no target"]
    assert call(rows, "apply", fit, missing="keep")["p"].to_list() == [approx(0.3), None, None]
    assert call(rows[1:], "rake", targets, by="g", missing="keep").equals(rows[1:])


def test_a_null_target_is_no_target(call, form, caplog):
    rows = pl.DataFrame({"g": [1, 2, 3], "white": 0.2, "black": 0.2, "other": 0.6})
    targets = pl.DataFrame({"g": [1, 2, 3], "white": [0.5, 0.6, None], "black": [0.3, None, None]})
    targets = targets.with_columns(other=pl.Series([0.2, None, None]))
    with pytest.raises(calib.InputError, match=r'g=3.*missing="keep"'):
        call(rows, "rake", targets, by="g", **form)
    found = call(rows, "rake", targets, by="g", missing="keep", **form)
    assert caplog.messages[0].endswith("for want of a target. Raked without their null targets: 1 group.")
    assert found[CLASSES].to_numpy() == approx(np.array([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3], [0.2, 0.2, 0.6]]))
    assert statuses(rows.calib.fit_rake(targets, by="g", missing="keep", **form)) == ["raked", "raked", "no target"]


def test_ratios_say_nothing_if_one_is_unknown(call):
    rows = pl.DataFrame({"a": [0.2], "b": 0.3, "c": 0.5})
    assert call(rows, "rake", {"a": 5, "b": None, "c": 1}, kind="ratios", missing="keep").equals(rows)


@pytest.mark.parametrize("kind", ["shares", "totals", "ratios"])
@pytest.mark.parametrize("option, status", [("missing", "no target"), ("unreachable", "unreachable")])
def test_counts_that_are_all_zero(call, kind, option, status):
    rows = pl.DataFrame({"g": [1, 2], "a": 0.5, "b": 0.5})
    targets = pl.DataFrame({"g": [1, 2], "a": [0.2, 0], "b": [0.8, 0]})
    with pytest.raises(calib.InputError, match=f'g=2.*{option}="keep"'):
        call(rows, "rake", targets, by="g", kind=kind)
    options = {"by": "g", "kind": kind, option: "keep"}
    assert call(rows, "rake", targets, **options)["a"].to_list() == approx([0.2, 0.5])
    assert statuses(rows.calib.fit_rake(targets, **options)) == ["raked", status]


def test_more_votes_than_voters(call, caplog):
    rows, votes = pl.DataFrame({"g": [1, 1, 2, 2], "p": [0.2, 0.5] * 2}), pl.DataFrame({"g": [1, 2], "p": [1.3, 3]})
    with pytest.raises(calib.InputError, match=r'g=2.*unreachable="keep"') as refusal:
        call(rows, "rake", votes, by="g", kind="totals")
    assert "floor" not in str(refusal.value)
    found = call(rows, "rake", votes, by="g", kind="totals", unreachable="keep")
    assert found["p"].to_list() == approx([0.5, 0.8, 0.2, 0.5])
    assert caplog.messages == ["Left unchanged: 1 group with 2 rows as out of reach."]


@pytest.mark.parametrize(
    "targets, kind",
    [
        ({"a": [40, 0.5, 60]}, "shares"),
        ({"a": [40, 1, 0.2], "b": [60, 0, 0.8]}, "shares"),
        ({"a": 9, "b": 9}, "totals"),
    ],
)
def test_targets_in_the_wrong_unit_never_pass_for_gaps(call, targets, kind):
    rows = pl.DataFrame({"g": [1, 2, 3], "a": 0.5, "b": 0.5})
    with pytest.raises(calib.InputError, match="kind="):
        call(rows, "rake", pl.DataFrame({"g": [1, 2, 3], **targets}, strict=False), by="g", kind=kind, **KEEP)


def test_exactly_the_groups_that_raise_alone_are_unreachable(call, form):
    rng = np.random.default_rng(1)
    m = rng.dirichlet([1, 1, 1], 240) * (rng.random((240, 3)) < 0.6) + [0, 0, 1e-3]
    rows = pl.DataFrame(m / m.sum(axis=1, keepdims=True), schema=CLASSES, orient="row").with_columns(
        g=np.arange(240) // 6
    )
    shares = rng.dirichlet([2, 2, 2], 40) * (rng.random((40, 3)) < 0.9) + [1e-3, 0, 0]
    targets = pl.DataFrame(shares, schema=CLASSES, orient="row").with_row_index("g")
    options = {"by": "g", "kind": "ratios", **form}

    expected, parts = [], []
    for group in rows.partition_by("g"):
        try:
            parts.append(group.calib.rake(targets, **options))
            expected.append("raked")
        except calib.InfeasibleError as error:
            assert 'unreachable="keep"' in str(error)
            parts.append(group)
            expected.append("unreachable")
    assert ("unreachable" in expected) == (form["keep_order"] is not True)
    assert_frame_equal(call(rows, "rake", targets, unreachable="keep", **options), pl.concat(parts))
    fit = rows.calib.fit_rake(targets, unreachable="keep", **options)
    assert statuses(fit) == expected
    assert_frame_equal(call(rows, "apply", fit), pl.concat(parts))
    pooled = fit.shares(pooled=True)
    assert pooled["after"].to_list() == approx(pooled["target"].to_list())


def test_with_several_margins_only_the_level_out_of_reach_is_dropped(call):
    rows = pl.DataFrame({"g": [1, 1, 2, 2], "h": [1, 2, 1, 2], "p": [0.5, 0.5, 0.0, 0.5]})
    by_g, by_h = pl.DataFrame({"g": [1, 2], "p": [0.2, 0.9]}), pl.DataFrame({"h": [1, 2], "p": [0.15, 0.4]})
    margins = [calib.Margin(by_g, by="g"), calib.Margin(by_h.with_columns(p=pl.Series([0.15, 0.95])), by="h")]
    with pytest.raises(calib.InfeasibleError):
        call(rows, "rake", margins)
    margins = [calib.Margin(by_g.with_columns(p=pl.Series([0.2, 1.5])), by="g"), calib.Margin(by_h, by="h")]
    assert call(rows, "rake", margins, unreachable="keep")["p"].to_list() == approx([0.3, 0.1, 0, 0.7])


def test_floor_is_advised_only_if_a_zero_is_the_cause(call):
    def complaint(rows, of_a, of_b):
        margins = [calib.Margin(pl.DataFrame({key: [0, 1], "p": p}), key) for key, p in [("a", of_a), ("b", of_b)]]
        with pytest.raises(calib.InfeasibleError, match="cannot all be met") as refusal:
            call(rows, "rake", margins)
        return str(refusal.value)

    assert "floor" not in complaint({"a": [0, 0, 1], "b": [0, 1, 1], "p": [0.5] * 3}, [0.2, 0.9], [0.9, 0.2])
    assert "floor" in complaint(
        {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "p": [0.0, 0.5, 0.5, 0.5]}, [0.4, 0.3], [0.4, 0.3]
    )


def test_apply_counts_and_logs_what_it_leaves(call, form, caplog):
    seen = pl.DataFrame({"g": [1], "white": 0.2, "black": 0.2, "other": 0.6})
    fit = seen.calib.fit_rake({"white": 0.0, "black": 0.5, "other": 0.5}, by="g", **form)
    rows = pl.DataFrame(
        [(1, 0.2, 0.2, 0.6), (2, 0.2, 0.2, 0.6), (1, None, None, None), (1, 1.0, 0.0, 0.0)], seen.schema, orient="row"
    )
    call(rows[:1], "apply", fit, **KEEP)
    assert not caplog.messages
    found = call(rows, "apply", fit, **KEEP)
    assert len(caplog.messages) == 1

    is_ruled_out = form["keep_order"] is not True
    assert found[1:3].equals(rows[1:3])
    assert found[3].equals(rows[3]) == is_ruled_out
    assert list(rows.calib.count_skipped(fit, **KEEP).values()) == [1, 1, is_ruled_out]
    if is_ruled_out:
        with pytest.raises(calib.InfeasibleError, match='unreachable="keep"'):
            call(rows[3], "apply", fit)


def test_a_key_may_be_called_status():
    fit = pl.DataFrame({"status": ["active"], "p": [0.5]}).calib.fit_rake({"p": 0.2}, by="status")
    assert fit.diagnostics["status", "status_"].row(0) == ("active", "raked")
    assert fit.shares()["after"].item() == approx(0.2)


def test_messages_about_gaps_give_the_numbers_that_matter(call):
    rows = {"a": [0.0, 0.5], "b": [1.0, 0.25], "c": [0.0, 0.25]}
    with pytest.raises(calib.InfeasibleError, match=r"ask for 0\.95 of the weight in 'a', 'c'"):
        call(rows, "rake", {"b": 0.05, "a": None, "c": None}, missing="keep")
    with pytest.raises(calib.InputError, match="leaves out 1 row without a prediction"):
        call({"p": [0.5, None]}, "rake", {"p": 2}, kind="totals", missing="keep")
    with pytest.raises(calib.InfeasibleError, match="what 'a' leaves"):
        call({"a": 0.5, "b": [0.5, 0.0], "c": [0.0, 0.5]}, "rake", {"a": 0.4, "b": 0.4, "c": 0.2}, keep_order="a")
