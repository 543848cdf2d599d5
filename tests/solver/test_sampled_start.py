"""A sample only tells a solver where to start. However it misleads, the answer is that of all the rows."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy.optimize import brentq
from scipy.special import expit, logit, softmax

import polars_calib as calib
from polars_calib.raking import class_shifts
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.solver import rows
from polars_calib.solver.blocks import Block
from polars_calib.solver.local_blocks import LocalBlocks

ROWS = 6400


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(rows, "LEAST_ROWS_TO_SAMPLE", 1000)
    monkeypatch.setattr(rows, "LEAST_ROWS_PER_VARIABLE", 100)
    monkeypatch.setattr(rows, "LEAST_SAMPLED", 20)
    monkeypatch.setattr(rows, "SAMPLED_SHARE", 1 / 4)


@pytest.fixture
def starts(monkeypatch):
    """For each rake, the shifts that a sample gave it, or None."""
    found = []
    sampled_start = ClassShifts._sampled_start

    def note(problem):
        found.append(sampled_start(problem))
        return found[-1]

    monkeypatch.setattr(ClassShifts, "_sampled_start", note)
    return found


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pl.DataFrame({"g": rng.integers(0, 3, ROWS), "p": rng.beta(1, 5, ROWS), "w": rng.uniform(0.5, 2, ROWS)})


def fix_sample(monkeypatch, p):
    """Which rows a real sample takes depends on where Polars cuts its batches."""
    block = Block(np.stack([p, 1 - np.array(p)]), None, None)
    monkeypatch.setattr(
        rows.Rows, "sample", lambda whole, add_first_sums: rows.Rows.of(block, whole.keys, add_first_sums)
    )


def best_shift(frame, target, weight=None):
    log_odds = logit(frame["p"].to_numpy())
    weights = weight and frame[weight].to_numpy()
    return brentq(lambda shift: np.average(expit(log_odds + shift), weights=weights) - target, -50, 50, xtol=1e-13)


def check_rake(call, frame, target, by=None, weight=None):
    raked = call(frame, "rake", {"p": target}, by=by, weight=weight, suffix="_new")
    for group in raked.partition_by(by) if by else [raked]:
        expected = expit(logit(group["p"].to_numpy()) + best_shift(group, target, weight))
        np.testing.assert_allclose(group["p_new"], expected, atol=1e-8)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("by", [None, "g"])
def test_a_rake_from_a_sample_finds_scipys_shifts(call, frame, starts, by, weight):
    check_rake(call, frame, 0.6, by, weight)
    (start,) = starts
    assert np.ptp(start, axis=0) == approx(best_shift(frame, 0.6, weight), abs=0.5)


def test_a_sample_from_some_of_many_spooled_blocks(call, frame, starts, tiny_memory, monkeypatch):
    monkeypatch.setattr(rows, "SAMPLED_BLOCKS", 8)
    check_rake(call, frame, 0.6, "g", "w")
    assert starts[0] is not None


def test_blocks_are_sampled_in_one_order_whichever_thread_was_faster():
    matrices = np.random.default_rng(0).random((5, 2, 10))

    def as_sampled(arrivals):
        kept = LocalBlocks(np.inf)
        for values in arrivals:
            kept.append(Block(values, None, None))
        return [kept[place].values for place in kept.places]

    assert np.array_equal(as_sampled(matrices), as_sampled(matrices[::-1]))


def test_a_sample_with_too_much_of_a_class_still_gives_a_close_start(call, frame, starts, monkeypatch):
    too_high = frame.select(1 / (1 + (1 / pl.col("p") - 1) / np.e)).to_series()  # each row's log odds, plus 1
    fix_sample(monkeypatch, too_high.to_numpy())
    check_rake(call, frame, 0.6)
    assert np.ptp(starts[0]) == approx(best_shift(frame, 0.6), abs=0.2)  # its own answer is off by 1


def test_a_group_without_a_target_does_not_spoil_the_others_start(call, frame, starts):
    targets = pl.DataFrame({"g": [0, 1], "p": 0.6})
    raked = call(frame, "rake", targets, by="g", unmatched="keep")
    assert starts[0] is not None
    assert raked.filter(g=2).equals(frame.filter(g=2))
    assert raked.filter(g=1)["p"].mean() == approx(0.6)


def test_a_sample_that_is_unlike_the_other_rows(call, frame, starts, monkeypatch):
    fix_sample(monkeypatch, [1e-12] * 9 + [1 - 1e-12])
    check_rake(call, frame, 0.6)
    assert np.ptp(starts[0]) > 20


@pytest.mark.parametrize("sample", [[0, 0, 0], [0, 0, 0.5]], ids=["a class is absent", "the target is out of reach"])
def test_a_sample_that_cannot_meet_the_target_is_dropped(call, frame, starts, monkeypatch, sample):
    fix_sample(monkeypatch, sample)
    check_rake(call, frame, 0.6)
    assert starts == [None]


def test_a_sample_that_is_slow_to_converge_is_dropped(call, frame, starts, monkeypatch):
    monkeypatch.setattr(class_shifts, "SAMPLE_PASSES", 0)
    check_rake(call, frame, 0.6)
    assert starts == [None]


def test_no_sample_is_taken_if_one_group_is_small(call, frame, starts):
    check_rake(call, pl.concat([frame, frame.head(5).with_columns(pl.col("g") + 3)]), 0.6, "g")
    assert starts == [None]


def test_no_sample_is_taken_if_memory_allows_too_few_rows(call, frame, starts, monkeypatch):
    monkeypatch.setattr(rows, "MOST_SAMPLED_VALUES", 30)
    check_rake(call, frame, 0.6)
    assert starts == [None]


def test_a_sample_does_not_hide_a_target_that_is_out_of_reach(call, monkeypatch):
    fix_sample(monkeypatch, [0.5] * 10)
    p = np.zeros(ROWS)
    p[::32] = 0.5
    with pytest.raises(calib.InfeasibleError, match=r"hold only 0\.03125"):
        call({"p": p}, "rake", {"p": 0.6})


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("sampled_power", [0.5, 30, -2], ids=["like the rest", "far too sharp", "reversed"])
def test_a_temperature_is_that_of_all_the_rows(monkeypatch, by, sampled_power):
    rng = np.random.default_rng(0)
    p = rng.dirichlet([1, 1, 1], ROWS)
    power = np.where(np.arange(ROWS) % 4 == 0, sampled_power, 0.5)[:, None]  # a sample takes every fourth row
    y = (power * np.log(p) + rng.gumbel(size=p.shape)).argmax(axis=1)
    frame = pl.DataFrame({"p": p, "y": y, "g": np.arange(ROWS) * 2 // ROWS})
    if sampled_power < 0:
        frame = pl.concat([frame, frame.with_columns(y=p.argmax(axis=1))])
    samples = []
    sample = rows.Rows.sample
    monkeypatch.setattr(rows.Rows, "sample", lambda *given: samples.append(sample(*given)) or samples[-1])
    fit = frame.calib.fit_recalibration("p", "y", method="temperature", by=by)
    assert samples[0] is not None

    def slope(power, logs, outcome):
        return (logs[np.arange(len(logs)), outcome] - (softmax(power * logs, axis=1) * logs).sum(axis=1)).sum()

    groups = frame.partition_by(by) if by else [frame]
    powers = [brentq(slope, 0, 50, (np.log(each["p"].to_numpy()), each["y"].to_numpy())) for each in groups]
    assert fit.table["temperature"].to_numpy() == approx(1 / np.array(powers), rel=1e-7)
