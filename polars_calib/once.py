"""Work that several threads may ask for, and that only the first of them does."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


def run_once[Result](outcomes: dict[Any, Future[Result]], key: Hashable, work: Callable[[], Result]) -> Future[Result]:
    """The outcome under this key. It is not done yet only if another thread is at work on it."""
    mine: Future[Result] = Future()
    outcome = outcomes.setdefault(key, mine)
    if outcome is mine:
        try:
            outcome.set_result(work())
        except BaseException as error:  # those who wait must hear of anything that ends the work
            outcome.set_exception(error)
    return outcome
