"""Checks of arguments that are not columns."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

from polars_calib.errors import InputError
from polars_calib.text import listing


def require_choice(value: Any, option: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{option}` must be one of {listing(choices, 10)}, not {value!r}.")


def require_between(value: Any, option: str, low: float, high: float, *, whole: bool = False) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= float(value) <= high or (whole and value % 1):
        kind = "whole number" if whole else "number"
        raise InputError(f"`{option}` must be a {kind} from {low:.12g} to {high:.12g}, not {value!r}.")


def require_confidence(confidence: Any) -> None:
    require_between(confidence, "confidence", 0.01, 1 - 1e-12)


def require_tolerance(tol: Any) -> None:
    require_between(tol, "tol", 1e-13, 0.5)


@dataclass(frozen=True, kw_only=True)
class SkipOptions:
    """Whether to "raise" at each kind of row that cannot be transformed, or to "keep" it as it is."""

    unmatched: str  # a group without a target
    missing: str  # a null probability or target
    unreachable: str  # targets that cannot be met

    def __post_init__(self) -> None:
        for option in ("unmatched", "missing", "unreachable"):
            require_choice(getattr(self, option), option, ["raise", "keep"])
