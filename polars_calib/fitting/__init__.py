"""The Newton solver, recalibration, and the `Fit` that stores what either has learnt."""
