"""A pytest plugin: a test that imports a package which is not installed is skipped, and says so.

Pyro's tests then run on a machine without PyMC. `--require-all` refuses to start there instead.
"""

import importlib.util

import pytest

PACKAGES = (
    "gpytorch",
    "pymc",
    "pytensor",
    "arviz",
    "xarray",
    "pandas",
    "jax",
    "nutpie",
    "matplotlib",
)
MISSING = [name for name in PACKAGES if importlib.util.find_spec(name) is None]


def pytest_addoption(parser):
    parser.addoption(
        "--require-all", action="store_true", help="skip no test for want of a package"
    )


def pytest_configure(config):
    if MISSING and config.getoption("--require-all"):
        raise pytest.UsageError(f"--require-all, and not installed: {', '.join(MISSING)}")


def pytest_terminal_summary(terminalreporter):
    if MISSING:
        text = f"Not installed, so the tests that need them were skipped: {', '.join(MISSING)}"
        terminalreporter.write_line(text, yellow=True)


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_missing(error)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        _skip_if_missing(error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from pytest_runtest_call())


def _skip_if_missing(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            package = str(error.name).partition(".")[0]
            if package in MISSING:
                pytest.skip(f"needs {package}", allow_module_level=True)
        error = error.__cause__
