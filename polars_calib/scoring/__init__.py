"""Scores forecasts: bucket schemes, sums, their decomposition and its uncertainty."""
