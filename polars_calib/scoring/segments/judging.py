"""How surprising each segment's events are, given the background. docs/monitoring.md gives the method."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import log_ndtr, stdtr

from polars_calib.arrays import Array, Sums, divide
from polars_calib.scoring.calibration_test import tempered
from polars_calib.scoring.outcome_weights import ROUNDING, TypicalWeights
from polars_calib.scoring.segments.background import Background
from polars_calib.scoring.segments.tables import Table


class Verdicts(NamedTuple):
    """By segment."""

    log_p: Array  # adjusted for the search, and so perhaps above 0
    size: Array  # how many independent rows of equal weight would measure its rate as well
    freedom: Array | float


class _Noise(NamedTuple):
    """Of each segment's events, if its rows are independent and the background is true."""

    expected: Array
    variance: Array
    step_up: Array  # what one row more or less can change, which is what makes the tails heavy
    step_down: Array


class Judge:
    def __init__(self, background: Background, everything: Table) -> None:
        self._background = background
        self._everything = everything
        self._records = everything.records

    @np.errstate(all="ignore")
    def __call__(self, table: Table) -> Verdicts:
        sums, noise = table.sums, self._independent(table)
        surplus = sums["observed"] - noise.expected
        surplus = np.where(np.abs(surplus) > ROUNDING * sums["weight"], surplus, 0)
        inflation = self._design_effect(table, noise.variance)
        deviation = np.sqrt(noise.variance * inflation)
        step = np.where(surplus > 0, noise.step_up, noise.step_down) * inflation
        squared = np.where(deviation > 0, tempered(np.abs(surplus) / deviation, step / deviation), np.inf)
        log_p = np.log(2) + log_ndtr(-np.sqrt(np.where(surplus == 0, 0, squared)))
        rate = (noise.expected / sums["weight"]).clip(0, 1)
        size = np.nan_to_num(sums["weight"] ** 2 * rate * (1 - rate) / deviation**2, nan=1, posinf=1)
        verdicts = Verdicts(log_p, np.where(size > 0, size, sums["n"]), np.inf)
        if self._records.clusters is not None:
            verdicts = self._between_clusters(table, surplus, verdicts)
        return verdicts._replace(log_p=np.where(sums["weight"] > 0, verdicts.log_p - table.log_shares, np.inf))

    def _independent(self, table: Table) -> _Noise:
        sums = table.sums
        ratio, ratio_variance = self._background.ratio(table)
        expected = np.minimum(ratio * sums["expected"], sums["weight"])
        rate = divide(expected, sums["weight"], 0)
        # The forecast of a typical expected event. Scaling could take it past 1, though not all rows are certain.
        plain = divide(sums["expected_squared"], sums["expected"], 0)
        typical = np.minimum(ratio * plain, np.maximum(plain, rate))
        of_event, of_other = self._row_weights(sums)
        variance = expected * (1 - typical) * ((1 - typical) * of_event + typical * of_other)
        # A segment that lost its sampled rows by chance has lost their variance too, but not the rows that it kept.
        of_kept = rate * (1 - typical) * (sums["observed"] * of_other + (sums["weight"] - sums["observed"]) * of_event)
        step_up, step_down = of_event * (1 - rate), of_other * typical
        variance = np.maximum(variance, of_kept).clip(0) + ratio_variance * sums["expected"] ** 2
        return _Noise(expected, variance, step_up * self._heaviness[0], step_down * self._heaviness[1])

    def _row_weights(self, sums: Sums) -> tuple[Array | float, Array | float]:
        """Of a typical event and non-event, which differ in a log that was sampled by outcome.

        A segment may have missed its heavy rows by chance, so the weights of all rows set a floor.
        """
        if "w2" not in sums:
            return 1, 1
        own, overall = _typical_weights(sums), _typical_weights(self._everything.sums)
        by_outcome = np.fmax(own.of_event / overall.of_event, own.of_other / overall.of_other)
        scale = np.minimum(own.of_any / overall.of_any, by_outcome)

        def floor(weight: Array) -> Array:
            return np.where(np.isnan(weight * scale), own.of_any, weight * scale)

        return np.fmax(own.of_event, floor(overall.of_event)), np.fmax(own.of_other, floor(overall.of_other))

    @cached_property
    def _heaviness(self) -> tuple[float, float]:
        """For events and for others, by how much the rows that make the variance outweigh a typical one."""
        sums = self._everything.sums
        if "w2" not in sums:
            return 1, 1
        of_event, of_other, _ = _typical_weights(sums)
        events = sums["event_w3"] / sums["event_w2"] / of_event
        others = (sums["w3"] - sums["event_w3"]) / (sums["w2"] - sums["event_w2"]) / of_other
        return float(np.fmax(events[0], 1)), float(np.fmax(others[0], 1))

    def _design_effect(self, table: Table, independent: Array) -> Array | float:
        """What the correlation within all clusters does to each segment, even one whose own clusters do not show it."""
        if self._records.clusters is None:
            return 1
        as_one = table.cluster_products(self._deviations, self._deviations)
        return 1 + self._correlation * np.maximum(divide(as_one, independent, 1) - 1, 0)

    @cached_property
    def _deviations(self) -> Array:
        """The standard deviation of each record's events, if all its rows had the same outcome."""
        expected = self._background.expected
        return np.sqrt(expected * np.maximum(self._records.sums["weight"] - expected, 0))

    @cached_property
    def _correlation(self) -> float:
        everything = self._everything
        independent = self._independent(everything).variance[0]
        as_one = everything.cluster_products(self._deviations, self._deviations)[0]
        seen = self._sandwich(everything)[0][0]
        return float(np.clip(np.nan_to_num((seen - independent) / (as_one - independent)), 0, 1))

    def _sandwich(self, table: Table) -> tuple[Array, Array]:
        """The variance that each segment's clusters show around its own ratio, and how many of them count."""
        expected = self._background.expected
        residual = self._records.sums["observed"] - expected
        total = table.record_sums(expected)
        excess = table.record_sums(residual) / total
        squares = table.cluster_products(expected, expected)
        spread = table.cluster_products(residual, residual) - 2 * excess * table.cluster_products(residual, expected)
        clusters = total**2 / squares
        return np.maximum(spread + excess**2 * squares, 0) * clusters / (clusters - 1), clusters

    def _between_clusters(self, table: Table, surplus: Array, verdicts: Verdicts) -> Verdicts:
        """A finding must also stand out against the differences between its own clusters."""
        variance, clusters = self._sandwich(table)
        freedom = np.where(clusters > 1.5, clusters - 1, np.nan)
        t = np.where(surplus == 0, 0, np.abs(surplus) / np.sqrt(variance))
        log_p = np.nan_to_num(np.log(2 * stdtr(freedom, -t)), nan=0, neginf=-np.inf)
        weight, observed = table.sums["weight"], table.sums["observed"]
        size = np.where(variance > 0, observed * (weight - observed) / variance, np.inf)
        return Verdicts(
            np.maximum(log_p, verdicts.log_p),
            np.where(size > 0, np.minimum(size, verdicts.size), verdicts.size),
            freedom,
        )


def _typical_weights(sums: Sums) -> TypicalWeights:
    return TypicalWeights.from_sums(
        weight=sums["weight"], event_weight=sums["observed"], w2=sums["w2"], event_w2=sums["event_w2"]
    )
