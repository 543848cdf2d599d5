"""Calibrates row weights to known totals."""
