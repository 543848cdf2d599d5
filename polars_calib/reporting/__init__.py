"""Charts and the HTML report. They need the `plot` extra."""
