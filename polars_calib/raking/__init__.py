"""Calibrates class probabilities and row weights to known totals."""
