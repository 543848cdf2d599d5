"""How a pass over the rows runs: in memory, streamed, spooled or on an executor."""
