"""Which method of raking serves a request or a stored fit."""

from polars_calib.errors import InputError
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import names_of
from polars_calib.raking import wide
from polars_calib.raking.all_orders import AllOrders
from polars_calib.raking.methods import RakeMethod
from polars_calib.raking.one_order import OneOrder
from polars_calib.raking.shifting import LogitShift
from polars_calib.text import listing


def method_for(classes: Classes, keep_order: bool | str, *, untargeted: int = 0) -> RakeMethod:
    names = names_of(classes.columns)
    if keep_order is True:
        return AllOrders(classes)
    if isinstance(keep_order, str):
        if keep_order not in names:
            raise InputError(f"`keep_order` must be one of the classes {listing(names, 12)}, not {keep_order!r}.")
        if not classes.binary:  # whose plain shift keeps the order already
            return OneOrder(classes, kept=names.index(keep_order))
    if len(names) > wide.MOST_PLANNED_CLASSES:
        return wide.WideShift(classes, untargeted)
    return LogitShift(classes, untargeted)
