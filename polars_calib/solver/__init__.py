"""Newton's method, and the NumPy arithmetic on rows that it repeats."""
