"""The `polars-calib` command."""
