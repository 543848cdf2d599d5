"""Learns curves from outcomes that correct forecasts, and applies them."""
