"""Runs the same plans on several machines, through any `concurrent.futures.Executor`."""
