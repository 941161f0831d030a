"""A pytest plugin: with `--time-limit SECONDS`, a test that hangs fails and shows where it was."""

import faulthandler
import os
import signal

import pytest

_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--time-limit", type=float, help="seconds for each test, with its fixtures")


def pytest_configure(config):
    config.stash[_STDERR] = stderr = os.dup(2)  # During a test, pytest captures the real one.
    config.add_cleanup(lambda: os.close(stderr))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if (limit := item.config.getoption("--time-limit")) is None:
        return (yield)
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"still ran after {limit:g} s"))
    signal.setitimer(signal.ITIMER_REAL, limit)
    # A signal cannot end a wait inside the driver, so then the process ends. With xdist, that
    # fails this test, and another worker runs the rest.
    faulthandler.dump_traceback_later(1.25 * limit, exit=True, file=item.config.stash[_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
