"""The options of weighting."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polars_calib.errors import InputError
from polars_calib.inputs.columns import IntoColumn, IntoColumns
from polars_calib.inputs.options import require_between, require_choice, require_tolerance

type Bounds = tuple[float | None, float | None]


class Limits(NamedTuple):
    low: float = 0.0
    high: float = np.inf

    @classmethod
    def of(cls, given: Bounds | None, option: str) -> Limits:
        if given is None:
            return NO_LIMITS
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise InputError(
                f"`{option}` must be a pair (lowest, highest), of which either may be None, not {given!r}."
            )
        low = 0 if given[0] is None else given[0]
        high = np.inf if given[1] is None else given[1]
        require_between(low, option, 0, 1e300)
        require_between(high, option, max(low, 1e-300), np.inf)
        return cls(float(low), float(high))

    @property
    def given(self) -> bool:
        return self != NO_LIMITS


NO_LIMITS = Limits()


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    """The keyword arguments of `Calib.rake_weights`."""

    by: IntoColumns | None
    weight: IntoColumn | None
    kind: str
    missing: str
    alias: str
    trim: Limits
    bounds: Limits = NO_LIMITS
    tol: float = 1e-9

    def __post_init__(self) -> None:
        require_tolerance(self.tol)
        require_choice(self.missing, "missing", ["raise", "ignore"])
        if not isinstance(self.alias, str):
            raise InputError(f"`alias` must be a column name, not {self.alias!r}.")
        if not self.trim.low <= 1 <= self.trim.high:
            raise InputError(
                f"`trim` limits a weight over the mean weight, so it must include 1, unlike {tuple(self.trim)}. "
                "To limit the weights themselves, or their change, use `bounds`."
            )
