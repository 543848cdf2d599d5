"""Ways to group forecasts into buckets."""

import ast
from typing import Any

from polars_calib.errors import InputError
from polars_calib.scoring.schemes.fixed import Edges, FixedScheme, Graded, LogOdds, Nearest, Uniform
from polars_calib.scoring.schemes.ordered import Exact, Isotonic, OrderedScheme, Quantile

Scheme = FixedScheme | OrderedScheme

SCHEMES: dict[str, Any] = {
    scheme.__name__: scheme for scheme in (Graded, Nearest, Uniform, Edges, LogOdds, Quantile, Exact, Isotonic)
}


def scheme_written_as(text: str) -> Scheme:
    """The scheme whose `repr` this is. Nothing in the text is run."""
    name, _, settings = text.removesuffix(")").partition("(")
    if not settings:
        return SCHEMES[name]()
    return SCHEMES[name](ast.literal_eval(settings.partition("=")[2]))


def require_scheme(buckets: object) -> None:
    if not isinstance(buckets, Scheme):
        raise InputError(
            f"`buckets` must be a scheme such as calib.Nearest(0.01) or calib.Uniform(10), not {buckets!r}."
        )
