"""The package's one logger."""

import logging

logger = logging.getLogger("polars_calib")
