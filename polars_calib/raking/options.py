"""The options of a rake, and which of them go together."""

from dataclasses import dataclass

from polars_calib.errors import InputError
from polars_calib.inputs.columns import IntoColumn, IntoColumns
from polars_calib.inputs.options import SkipOptions, require_between, require_tolerance
from polars_calib.inputs.vectors import Vector

MOST_STEPS = 100_000
KEEP_UNREACHABLE = 'Or pass `unreachable="keep"` to leave such groups unchanged.'


@dataclass(frozen=True, kw_only=True)
class RakeOptions(SkipOptions):
    """The keyword arguments of `Calib.rake`."""

    by: IntoColumns | None
    kind: str
    suffix: str
    weight: IntoColumn | None = None
    classes: IntoColumns | Vector | None = None
    keep_order: bool | str = False
    floor: float = 0.0
    steps: int | None = None
    tol: float = 1e-9
    reconcile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self.floor, "floor", 0, 0.5)
        require_tolerance(self.tol)
        if self.steps is not None:
            require_between(self.steps, "steps", 1, MOST_STEPS, whole=True)
        if not isinstance(self.keep_order, bool | str | int | None):
            raise InputError(f"`keep_order` must be True or the name of one class column, not {self.keep_order!r}.")
        if type(self.keep_order) is int:  # the label of a Vector's class
            object.__setattr__(self, "keep_order", str(self.keep_order))
        if self.keeps_order and self.steps is not None:
            raise InputError("`keep_order` cannot be combined with `steps`, which counts steps of the plain rake.")
        if self.keep_order is True and self.floor:
            raise InputError("`keep_order=True` cannot be combined with `floor`. It moves zeros anyway.")

    @property
    def keeps_order(self) -> bool:
        return self.keep_order is True or isinstance(self.keep_order, str)
