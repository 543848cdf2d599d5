"""Times polars-calib beside its peers, on synthetic data. Run `python -m benchmarks --help`."""
