"""Observed over expected and the score by period, and the test for a change in that ratio."""

from typing import NamedTuple

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array
lazy from scipy.special import chdtrc, ndtr, ndtri, stdtr

from polars_calib.arrays import Array
from polars_calib.frames import floats
from polars_calib.intervals import t_quantile

DRAWS = 4000  # of the largest statistic, if nothing changed
PLAUSIBLE = 7.35  # the 95% point of the likelihood ratio between the best place for a change and the true one
FEWEST_EXPECTED = 10  # of each outcome on each side of a change, for the normal approximation
FEWEST_PERIODS = 10  # from which their own errors can be told from a change
SCATTER_LEVEL = 0.25  # the p-value below which the periods count as having errors of their own
UNUSUAL = 5  # standard deviations, beyond which a step between two periods is an event and no part of their scatter


class Scatter(NamedTuple):
    """How much a period's true ratio varies by chance, as each day's does in a real log."""

    variance: float = 0.0
    freedom: float = np.inf  # of that estimate

    @classmethod
    def of(cls, ratio: Array, noise: Array, *, last_before: int) -> Scatter:
        """From the steps between neighbours, so that a trend, a change or an outage does not count as scatter."""
        known = np.isfinite(ratio + noise) & (noise > 0)
        if np.count_nonzero(known) < FEWEST_PERIODS:
            return cls()
        steps, step_noise = np.diff(ratio[known]), noise[known][1:] + noise[known][:-1]
        is_tested = np.arange(len(steps)) == np.count_nonzero(known[: last_before + 1]) - 1
        steps, step_noise = steps[~is_tested], step_noise[~is_tested]
        squares = (steps - np.median(steps)) ** 2
        rough = step_noise + max(np.median(squares) / 0.455 - np.median(step_noise), 0)  # 0.455 is chi-square's median
        usual = squares < UNUSUAL**2 * rough
        count = np.count_nonzero(usual)
        squares, step_noise, weights = squares[usual] * count / (count - 1), step_noise[usual], rough[usual] ** -2
        freedom = (count - 1) * 2 / 3  # neighbouring steps share a period
        if chdtrc(freedom, freedom * np.mean(squares / step_noise)) > SCATTER_LEVEL:
            return cls()
        return cls(max(float(np.average(squares - step_noise, weights=weights)) / 2, 0), freedom)


class Change(NamedTuple):
    """The likeliest one. The ratios are observed over expected."""

    period: int  # the first after the change
    earliest: int  # the periods in which it may as well have begun
    latest: int
    before: float
    after: float
    p_value: float  # allows for the choice of the period


class Drift:
    """One model's sums from `PeriodPass.by_period`."""

    def __init__(self, sums: pl.DataFrame, *, clustered: bool) -> None:
        self._units = sums.filter(pl.col("period") >= 0)
        self._periods = self._units.group_by("period").sum().sort("period")
        self._place = np.searchsorted(self._periods["period"].to_numpy(), self._units["period"].to_numpy())
        self._clustered = clustered

    def __getitem__(self, name: str) -> Array:
        return floats(self._periods[name])

    @property
    def _ratio(self) -> float:
        return self["observed"].sum() / self["expected"].sum()

    def _row_squares(self, ratio: Array | float) -> Array:
        """Each period's sum of (w (y - ratio p))^2, which is the variance of independent rows under any weights."""
        squares = self["event_w2"] - 2 * ratio * self["event_w2_forecast"] + ratio**2 * self["w2_forecast_squared"]
        return np.maximum(squares, 0)

    def _pooled_squares(self) -> Array:
        """The same total, shared out as the forecasts would have it. A period without events still gets its share."""
        claimed = np.maximum(self["w2_forecast"] - self["w2_forecast_squared"], 0)
        return np.nan_to_num(claimed * self._row_squares(self._ratio).sum() / claimed.sum())

    def _residuals(self, top: str, bottom: str, ratio: Array | float) -> Array:
        return floats(self._units[top]) - ratio * floats(self._units[bottom])

    def _cluster_squares(self, top: str, bottom: str) -> Array:
        residuals = self._residuals(top, bottom, (self[top] / self[bottom])[self._place])
        clusters = np.bincount(self._place)
        return np.bincount(self._place, residuals**2) * clusters / (clusters - 1)

    @np.errstate(all="ignore")
    def table(self, confidence: float) -> pl.DataFrame:
        """`period`, `n`, and `ratio` and `score` with their intervals, which a period of one cluster lacks."""
        weight, observed, expected = self["weight"], self["observed"], self["expected"]
        ratio, score = observed / expected, self["loss"] / weight
        units = self["n"]
        squares = self._row_squares(ratio)
        score_squares = self["w2_loss_squared"] - 2 * score * self["w2_loss"] + score**2 * self["w2"]
        if self._clustered:
            units = np.bincount(self._place)
            squares = self._cluster_squares("observed", "expected")
            score_squares = self._cluster_squares("loss", "weight")
        quantile = t_quantile(confidence, units - 1.0)

        # Wilson's interval for a count, in events of the size that this variance implies.
        pooled_event = self._pooled_squares() / (self._ratio * expected)
        event = np.fmax(squares / observed, pooled_event)
        event = np.where(event > 0, event, self["w2"] / weight)
        centre = observed + quantile**2 * event / 2
        half = quantile * np.sqrt(event * observed + (quantile * event) ** 2 / 4)
        score_half = quantile * np.sqrt(np.maximum(score_squares, 0)) / weight
        columns = {
            "ratio": ratio,
            "ratio_lower": np.maximum(centre - half, 0) / expected,
            "ratio_upper": np.minimum(centre + half, weight) / expected,
            "score": score,
            "score_lower": np.maximum(score - score_half, 0),
            "score_upper": score + score_half,
        }
        finite = [pl.Series(name, np.where(np.isfinite(v), v, np.nan), nan_to_null=True) for name, v in columns.items()]
        return self._periods.select("period", "n").hstack(finite)

    @np.errstate(all="ignore")
    def change(self) -> Change | None:
        """The largest standardised gap between the ratios before and after a period. None if there are too few rows."""
        observed, expected = self["observed"], self["expected"]
        if len(expected) < 2:
            return None
        is_before = np.tri(len(expected) - 1, len(expected))
        share = is_before @ expected / expected.sum()
        contrasts = is_before - share[:, None]
        gaps = contrasts @ observed

        # A side with few events understates its own variance, so it gets at least the pooled one.
        own, pooled = self._row_squares(self._ratio), self._pooled_squares()
        sides = [is_before, 1 - is_before]
        before, after = (np.maximum(side @ own, side @ pooled) for side in sides)
        testable = self._has_enough(sides[0], before) & self._has_enough(sides[1], after)
        if not testable.any():
            return None
        variances = (1 - share) ** 2 * before + share**2 * after
        by_period = np.maximum(own, pooled)
        scatter = Scatter()
        if not self._clustered:
            last_before = int(np.argmax(np.where(testable, gaps**2 / variances, -np.inf)))
            scatter = Scatter.of(observed / expected, by_period / expected**2, last_before=last_before)
        scattered = scatter.variance * expected**2
        variances += contrasts**2 @ scattered
        fits = np.where(testable, gaps**2 / variances, -np.inf)
        likeliest = int(np.argmax(fits))

        covariance = self._cluster_covariance() if self._clustered else np.diag(by_period + scattered)
        if not np.isfinite(covariance).all():
            return None
        covariance = contrasts @ covariance @ contrasts.T
        if self._clustered:
            variances = np.maximum(variances, covariance.diagonal())
            covariance = covariance + np.diag(variances - covariance.diagonal())
        largest = np.abs(gaps / np.sqrt(variances))[testable].max()
        if scatter.variance:  # it is estimated, so the statistic has the tails of Student's t
            largest = -ndtri(stdtr(scatter.freedom, -largest))
        ratios = [float(side[likeliest] @ observed / (side[likeliest] @ expected)) for side in sides]
        p_value = _chance_of_a_larger(largest, covariance[np.ix_(testable, testable)])
        plausible = np.flatnonzero(fits >= fits[likeliest] - PLAUSIBLE * self._design_effect(likeliest, ratios))
        period, earliest, latest = self._periods["period"].gather(np.array([likeliest, *plausible[[0, -1]]]) + 1)
        return Change(period, earliest, latest, ratios[0], ratios[1], p_value)

    def _design_effect(self, last_before: int, ratios: list[float]) -> float:
        """How much more the clusters vary than independent rows would, once the change is taken out."""
        if not self._clustered:
            return 1.0
        ratio = np.where(np.arange(self._periods.height) <= last_before, *ratios)
        residuals = self._residuals("observed", "expected", ratio[self._place])
        return float(np.fmax((residuals**2).sum() / self._row_squares(ratio).sum(), 1))

    def _has_enough(self, side: Array, variance: Array) -> Array:
        events = self._ratio * (side @ self["expected"])
        rarer = np.minimum(events, side @ self["weight"] - events)
        return (rarer > 0) & (variance > 0) & (rarer**2 >= FEWEST_EXPECTED * variance)

    def _cluster_covariance(self) -> Array:
        """Of the periods' residuals. A cluster may span any periods."""
        clusters, cluster = np.unique(self._units["cluster"].to_numpy(), return_inverse=True)
        residuals = csr_array((self._residuals("observed", "expected", self._ratio), (cluster, self._place)))
        return (residuals.T @ residuals).toarray() * len(clusters) / np.float64(len(clusters) - 1)


def _chance_of_a_larger(largest: float, covariance: Array) -> float:
    """That the largest of these correlated normal statistics exceeds the one seen. The draws are always the same."""
    deviations = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    draws = np.random.default_rng(0).standard_normal((DRAWS, len(values))) @ (vectors * np.sqrt(values.clip(0))).T
    simulated = (1 + (np.abs(draws).max(axis=1) >= largest).sum()) / (1 + DRAWS)
    bonferroni = 2 * len(values) * ndtr(-largest)  # the sharper bound, far out in the tail
    return float(min(simulated, bonferroni))
