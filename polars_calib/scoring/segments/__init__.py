"""Searches the values of features, and of their pairs, for forecasts that are too high or too low."""

from polars_calib.scoring.segments.search import Search

__all__ = ["Search"]
