import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from polars_calib.partitions.allocator import SharedSetting

PATIENCE = 60  # seconds; it only turns a deadlock into a failure


@pytest.fixture
def changes():
    return []


@pytest.fixture
def setting(changes):
    @contextmanager
    def recorded():
        changes.append("set")
        yield
        changes.append("undone")

    return SharedSetting(recorded)


def test_a_setting_holds_until_the_last_thread_is_done(setting, changes):
    entered = threading.Event()
    may_leave = threading.Event()

    def stay():
        with setting.held():
            entered.set()
            assert may_leave.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        with setting.held():
            second = pool.submit(stay)
            assert entered.wait(PATIENCE)
        after_the_first = changes.copy()
        may_leave.set()
        second.result()
    assert after_the_first == ["set"]
    assert changes == ["set", "undone"]


def test_a_setting_is_undone_after_an_error_and_can_be_held_again(setting, changes):
    with pytest.raises(KeyboardInterrupt), setting.held():
        raise KeyboardInterrupt
    assert changes == ["set", "undone"]
    with setting.held():
        assert changes == ["set", "undone", "set"]


def test_a_setting_that_fails_is_tried_again(changes):
    @contextmanager
    def failing_once():
        changes.append("tried")
        if len(changes) == 1:
            raise OSError
        yield
        changes.append("undone")

    setting = SharedSetting(failing_once)
    with pytest.raises(OSError), setting.held():
        pass
    with setting.held():
        pass
    assert changes == ["tried", "tried", "undone"]
