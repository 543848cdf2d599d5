"""How a job meets its rows: in one plan, again from memory or a temporary file, or on an executor."""
