import logging

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import polars_calib as calib
from polars_calib.solver import balancing, newton
from tests.raking.problems import random_problem, softmax


def shifted(areas, rows, classes, mixing):
    """Rows, and the truth: the rows shifted by area and by ethnicity, which follows area but for `mixing`."""
    rng, names = np.random.default_rng(3), [f"c{j}" for j in range(classes)]
    area = rng.integers(0, areas, rows)
    keys = {"area": area, "ethnicity": np.where(rng.random(rows) < mixing, rng.integers(0, 4, rows), area % 4)}
    logs = rng.normal(size=(rows, classes))
    truth = logs + sum(rng.normal(size=(areas, classes))[key] for key in keys.values())
    frames = (pl.DataFrame(softmax(x), schema=names, orient="row").with_columns(**keys) for x in (logs, truth))
    return [frame.drop("c1") if classes == 2 else frame for frame in frames]


def margins_of(truth, *keys):
    return [calib.Margin(truth.group_by(key).agg(pl.col("^c\\d+$").mean()), by=key) for key in keys]


@pytest.mark.parametrize(
    "areas, rows, classes, mixing",
    [(30, 3000, 2, 0.002), (30, 3000, 3, 0.002), (8, 900, 30, 0.5), (100_000, 300_000, 2, 0.01)],
)
def test_the_shifts_are_recovered_in_few_passes(call, caplog, areas, rows, classes, mixing):
    frame, truth = shifted(areas, rows, classes, mixing)
    with caplog.at_level(logging.INFO, "polars_calib"):
        assert_frame_equal(call(frame, "rake", margins_of(truth, "area", "ethnicity")), truth, abs_tol=1e-6)
    assert 0 < caplog.text.count("fitting: pass") < 20


def test_margins_may_target_different_classes_and_share_draws(call):
    frame, truth = shifted(5, 600, 3, 0.5)
    frame = frame.with_columns(draw=np.arange(600) % 2)
    first, second = (
        truth.group_by(key).agg(pl.col(name).mean()).sort(key) for key, name in [("area", "c0"), ("ethnicity", "c1")]
    )
    found = call(
        frame,
        "rake",
        [calib.Margin(first, "area"), calib.Margin(second, "ethnicity")],
        by="draw",
        classes=["c0", "c1", "c2"],
    )
    for table in (first, second):
        key, name = table.columns
        assert_frame_equal(found.filter(draw=1).group_by(key).agg(pl.col(name).mean()).sort(key), table, rel_tol=1e-9)


@pytest.mark.parametrize("error", [0.0004, 0.1])
def test_margins_that_disagree_are_refused_or_reconciled(call, error):
    frame, truth = shifted(10, 1000, 2, 0.5)
    area, ethnicity = margins_of(truth, "area", "ethnicity")
    off = ethnicity.targets.with_columns(pl.col("c0") * (1 - error)).sort("ethnicity")
    margins = [area, calib.Margin(off, "ethnicity")]
    with pytest.raises(calib.InputError, match=f"{truth['c0'].sum():.3f}"[:-1] + ".*'area'.*'ethnicity'.*reconcile"):
        call(frame, "rake", margins)
    found = call(frame, "rake", margins, reconcile=True)
    assert_frame_equal(
        found.group_by("area").agg(pl.col("c0").mean()), area.targets, check_row_order=False, rel_tol=1e-9
    )
    reached = found.group_by("ethnicity").agg(pl.col("c0").mean()).sort("ethnicity")["c0"]
    assert np.ptp(np.log(reached / (1 - reached) * (1 - off["c0"]) / off["c0"]).to_numpy()) < 1e-7


def test_nested_margins_must_agree_in_each_part(call):
    frame = {"state": ["x", "x", "y", "y"], "county": [1, 2, 3, 4], "p": [0.5] * 4}
    counties, states = (
        pl.DataFrame({"county": [1, 2, 3, 4], "p": [0.2, 0.4, 0.6, 0.8]}),
        pl.DataFrame({"state": ["x", "y"], "p": [0.4, 0.6]}),
    )
    with pytest.raises(calib.InputError, match=r"state='x', 'p' totals 0.6 .* and 0.8"):
        call(frame, "rake", [calib.Margin(counties, "county"), calib.Margin(states, "state")])


def test_margins_that_cannot_hold_together(call):
    frame = {"a": [0, 0, 1], "b": [0, 1, 1], "p": [0.5] * 3}
    margins = [
        calib.Margin(pl.DataFrame({"a": [0, 1], "p": [0.2, 0.9]}), "a"),
        calib.Margin(pl.DataFrame({"b": [0, 1], "p": [0.9, 0.2]}), "b"),
    ]
    with pytest.raises(calib.InfeasibleError, match="cannot all be met"):
        call(frame, "rake", margins)


def test_a_stalled_solver_says_so(call, dirichlet, monkeypatch):
    monkeypatch.setattr(newton, "_newton_step", lambda problem, quadratic, *_: 0 * quadratic.residual)
    monkeypatch.setattr(balancing, "QUICK_PASSES", 2)
    with pytest.raises(calib.ConvergenceError, match="from its targets"):
        call(dirichlet.head(20), "rake", {"white": 0.3})


def test_random_problems_converge_or_raise(request):
    verdicts = set()
    for seed in range(request.config.getoption("--problems")):
        problem = random_problem(seed)
        problem.check()
        verdicts.add(problem.reachable)
    assert verdicts == {True, False, None}


def test_the_fit_shows_its_work(voters, county_totals):
    fit = voters.lazy().calib.fit_rake(county_totals, by="county", kind="ratios")
    own, row = voters.filter(county="01003"), fit.diagnostics.row(1, named=True)
    assert (row["rows"], row["weight"], row["white_before"]) == (own.height, own.height, approx(own["white"].mean()))
    assert row["white_after"] == approx(county_totals["white"][1] / own.height) and row["gap"] < 1e-9
    by_hand = softmax(np.log(own[fit.columns].to_numpy()) + fit.table[1, fit.columns].to_numpy())
    assert own.calib.apply(fit)[fit.columns].to_numpy() == approx(by_hand)


def test_three_overlapping_margins_that_differ_by_rounding(call, voters):
    pairs = [["age", "race"], ["age", "county"], ["race", "county"]]
    shares = [voters.group_by(pair).agg(turnout=pl.col("voted").mean().round(3)).sort(pair) for pair in pairs]
    raked = call(voters, "rake", list(map(calib.Margin, shares, pairs, strict=True)), reconcile=True)
    totals = [voters.group_by(pair).agg(total=(pl.col("turnout") * 50).sum().round()).sort(pair) for pair in pairs]
    weighted = call(voters, "rake_weights", totals)
    for pair, share, total, tolerance in zip(pairs, shares, totals, [1e-9, 5e-3, 5e-3], strict=True):
        assert_frame_equal(raked.group_by(pair).agg(pl.mean("turnout")).sort(pair), share, rel_tol=tolerance)
        assert_frame_equal(
            weighted.group_by(pair).agg(total=pl.sum("calibrated_weight")).sort(pair), total, rel_tol=tolerance
        )


@pytest.mark.parametrize("given", ["no", "yes"])
def test_shares_of_any_one_class_are_not_taken_for_totals(call, given):
    frame = pl.DataFrame({"county": [0, 1] * 1500, "age": [0, 1, 2] * 1000, "no": 0.5, "yes": 0.5})
    ballots = calib.Margin(pl.DataFrame({"county": [0, 1], "no": [750, 540], "yes": [750, 960]}), "county")
    shares = calib.Margin(pl.DataFrame({"age": [0, 1, 2], given: [0.4, 0.57, 0.74]}), "age")
    with pytest.raises(calib.InputError, match="too far apart to reconcile"):
        call(frame, "rake", [ballots, shares], kind="totals", reconcile=True)


def test_totals_of_all_classes_are_reconciled_however_far_apart(call):
    frame = pl.DataFrame({"county": [0, 1] * 1500, "age": [0, 1, 2] * 1000, "rare": 0.001, "rest": 0.999})
    counties = calib.Margin(pl.DataFrame({"county": [0, 1], "rare": [1, 0], "rest": [1499, 1500]}), "county")
    ages = calib.Margin(pl.DataFrame({"age": [0, 1, 2], "rare": [3, 4, 5], "rest": [997, 996, 995]}), "age")
    raked = call(frame, "rake", [counties, ages], kind="totals", reconcile=True)
    assert raked["rare"].sum() == pytest.approx(1)


@pytest.mark.parametrize("reconcile", [False, True])
@pytest.mark.parametrize("unit", [1, 100], ids=["shares", "percentages"])
@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
def test_shares_that_are_read_as_totals_are_not_reconciled(call, reconcile, unit, order):
    frame = pl.DataFrame({"county": [0, 1] * 3000, "age": [0, 1, 2] * 2000, "p": 0.5})
    ballots = calib.Margin(pl.DataFrame({"county": [0, 1], "p": [1500, 1900]}), "county")
    turnout = calib.Margin(pl.DataFrame({"age": [0, 1, 2], "p": np.array([0.5, 0.57, 0.63]) * unit}), "age")
    with pytest.raises(calib.InputError, match=r"too far apart to reconcile\. If .*'age'.* holds shares"):
        call(frame, "rake", [ballots, turnout][::order], kind="totals", reconcile=reconcile)


def test_zeros_that_keep_margins_from_being_reconciled(call):
    frame = {"g": [0, 0, 1, 1], "h": [0, 1, 0, 1], "p": [0.5] * 4}
    first = calib.Margin(pl.DataFrame({"g": [0, 1], "p": [0.7, 0.7]}), "g")
    second = calib.Margin(pl.DataFrame({"h": [0, 1], "p": [0.0, 0.9]}), "h")
    with pytest.raises(calib.InfeasibleError, match=r"share of 0\.7.*share of 0\.45.*Zeros in the targets"):
        call(frame, "rake", [first, second], reconcile=True)
