"""Why a function runs in a slower way than it might. Callers catch these and fall back."""

from ppl_devices.core.errors import PplDevicesError


class UntraceableError(PplDevicesError, RuntimeError):
    """A graph would not do what the function does. The message says what, and on which line."""

    def __init__(self, what: str, line: str | None = None) -> None:
        super().__init__(what if line is None else f"{what}, at {line}")
        self.line = line


class CompileError(PplDevicesError, RuntimeError):
    """A graph could not be compiled."""


class NoCompilerError(CompileError):
    """There is nothing to compile with. That is no fault, and needs no warning."""
