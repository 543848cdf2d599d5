"""How a job meets its rows: in one plan, again from a spool, or on an executor."""
