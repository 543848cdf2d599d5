"""The sums that scoring needs from each bucket. Everything else is arithmetic on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from polars_calib.arrays import Array, Sums, run_starts, times
from polars_calib.inputs.forecasts import Observations
from polars_calib.scoring.losses import Loss

# Terms whose sum over the events alone is needed too, and that sum's name.
EVENT_PARTS = {"n": "events", "w": "wy", "ww": "wwy", "wwp": "wwpy", "wwl": "wwly"}
# A term that is left out equals another.
_SAME_AS = {"w": "n", "wy": "events", "ww": "w", "wwy": "wy", "wwp": "wp", "wwpy": "wpy", "wwl": "wl", "wwly": "wly"}


@dataclass(frozen=True)
class Terms:
    """Names spell products of the weight w, forecast p, outcome y, loss l, log odds x and variance v = p (1 - p)."""

    loss: Loss
    confidence: bool = False

    def of(self, rows: Observations) -> Iterator[tuple[str, Array | None]]:
        """Each term's value in each row, or None for a plain count."""
        mass, loss = rows.mass, self.loss.of(rows.p, rows.y)
        if rows.weight is not None and self.loss.most == np.inf:
            loss[rows.weight == 0] = 0  # not 0 times infinity
        yield "n", rows.copies
        if rows.weight is not None:
            yield "w", mass
        yield "wp", times(rows.p, mass)
        yield "wl", times(loss, mass)
        if self.confidence:
            with np.errstate(invalid="ignore", over="ignore"):
                terms = list(_second_order(rows, loss))
            yield from terms

    def complete(self, by_outcome: Sums) -> Sums:
        """From sums for non-events and events, in the last axis, to the named sums of each bucket."""
        sums = {name: pair[:, 0] + pair[:, 1] for name, pair in by_outcome.items()}
        parts = {**EVENT_PARTS, "wp": "wpy", "wl": "wly"} if self.confidence else EVENT_PARTS
        sums |= {part: by_outcome[name][:, 1] for name, part in parts.items() if name in by_outcome}
        for name, same in _SAME_AS.items():
            if self.confidence or name in ("w", "wy"):
                sums.setdefault(name, sums[same])
        return sums


def _second_order(rows: Observations, loss: Array) -> Iterator[tuple[str, Array | None]]:
    p, weight, mass = rows.p, rows.weight, rows.mass
    ww = mass if weight is None else times(weight, mass)
    wwp, wwl = times(p, ww), times(loss, ww)
    if weight is not None:
        yield from {"ww": ww, "wwp": wwp, "wwl": wwl}.items()
    yield "wwpp", wwp * p
    yield "wwpl", wwp * loss
    yield "wwll", wwl * (loss if rows.joint_loss is None else rows.joint_loss)
    inner = np.clip(p, 1e-12, 1 - 1e-12)
    x, v = np.log(inner / (1 - inner)), p * (1 - p)
    wwv = times(v, ww)
    yield "wx_error", times((rows.y - p) * x, mass)
    yield "wwv", wwv
    yield "wwvx", (wwvx := wwv * x)
    yield "wwvxx", wwvx * x
    yield "cumulant4", times(wwv * (1 - 6 * v), None if weight is None else weight * weight)


@dataclass(frozen=True)
class Cells:
    """One forecaster's non-empty buckets, in order within each group."""

    group: Array
    lower: Array
    upper: Array
    sums: Sums

    def take(self, rows: Array) -> "Cells":
        return Cells(self.group[rows], self.lower[rows], self.upper[rows], {k: v[rows] for k, v in self.sums.items()})

    def pool(self, starts: Array) -> "Cells":
        """Merge each run of cells that begins at one of `starts`."""
        if len(starts) == len(self.group):
            return self
        sums = {name: np.add.reduceat(values, starts) for name, values in self.sums.items()}
        return Cells(self.group[starts], self.lower[starts], np.maximum.reduceat(self.upper, starts), sums)

    def pool_equal(self) -> "Cells":
        """Merge the cells of the same group and bucket, wherever they stand."""
        cells = self.take(np.lexsort((self.upper, self.lower, self.group)))
        return cells.pool(run_starts(cells.group, cells.lower, cells.upper))

    @staticmethod
    def join(parts: "list[Cells]") -> "Cells":
        sums = {name: np.concatenate([part.sums[name] for part in parts]) for name in parts[0].sums}
        group, lower, upper = (
            np.concatenate(arrays) for arrays in zip(*((p.group, p.lower, p.upper) for p in parts), strict=True)
        )
        return Cells(group, lower, upper, sums)
