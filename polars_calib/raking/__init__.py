"""Shifts class probabilities to known totals, and counts the ranks that this flips."""
