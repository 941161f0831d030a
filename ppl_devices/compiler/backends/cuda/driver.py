"""NVRTC and the CUDA driver: all that needs NVIDIA's libraries."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ppl_devices.compiler.errors import CompileError, NoCompilerError

# Not --use_fast_math: NaN, infinity and rounding must mean what they do in torch.
OPTIONS = ("-std=c++17", "-default-device", "-w")
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
)


class Card(NamedTuple):
    """What a GPU offers. Shared memory is in bytes."""

    architecture: int  # as in sm_90
    processors: int
    shared_per_block: int
    shared_per_processor: int


class Driver:
    """Works in the context that torch uses, and launches on torch's current stream."""

    def __init__(self) -> None:
        self._contexts: dict[int, Any] = {}

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.version.hip is None

    def card(self, device: torch.device) -> Card:
        _call("driver", "cuInit", 0)
        (handle,), names = _call("driver", "cuDeviceGet", device.index), _bindings("driver")
        asked = (getattr(names.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{x}") for x in _ATTRIBUTES)
        major, minor, *rest = (_call("driver", "cuDeviceGetAttribute", x, handle)[0] for x in asked)
        return Card(10 * major + minor, *rest)

    def version(self) -> str:
        return "NVRTC {}.{}".format(*_call("nvrtc", "nvrtcVersion"))

    def compile(self, source: str, card: Card) -> bytes:
        return self.run_nvrtc(source, card)[0]

    def run_nvrtc(self, source: str, card: Card, *extra: str) -> tuple[bytes, str]:
        """Machine code for the card, and the compiler's log. This needs no GPU."""
        (program,) = _call("nvrtc", "nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
        options = [text.encode() for text in (*OPTIONS, *extra, f"-arch=sm_{card.architecture}")]
        try:
            _call("nvrtc", "nvrtcCompileProgram", program, len(options), options)
            return _fetch(program, "CUBIN"), _log(program)
        except CompileError as error:
            raise CompileError(f"{error}: {_log(program)}") from None
        finally:
            _call("nvrtc", "nvrtcDestroyProgram", program)

    def load(self, binary: bytes, shared: dict[str, int], device: torch.device) -> list[Any]:
        """The functions that `shared` names, each allowed that much shared memory."""
        attributes, functions = _bindings("driver").CUfunction_attribute, []
        most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current(device):
            (module,) = _call("driver", "cuModuleLoadData", binary)
            for name, size in shared.items():
                functions += _call("driver", "cuModuleGetFunction", module, name.encode())
                _call("driver", "cuFuncSetAttribute", functions[-1], most, size)
        return functions

    def launch(
        self,
        function: Any,
        grid: tuple[int, int],
        lanes: int,
        shared: int,
        argument: ctypes.Structure,
        device: torch.device,
    ) -> None:
        """`argument` is the kernel's one parameter, which the driver copies before it returns."""
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        sizes, parameters = (*grid, 1, lanes, 1, 1, shared), ctypes.addressof(pointers)
        stream = torch.cuda.current_stream(device).cuda_stream
        with self._current(device):
            _call("driver", "cuLaunchKernel", function, *sizes, stream, parameters, 0)

    @contextlib.contextmanager
    def _current(self, device: torch.device) -> Iterator[None]:
        """A thread may have another card's context, or none yet."""
        if device.index not in self._contexts:
            (handle,) = _call("driver", "cuDeviceGet", device.index)
            (self._contexts[device.index],) = _call("driver", "cuDevicePrimaryCtxRetain", handle)
        _call("driver", "cuCtxPushCurrent", self._contexts[device.index])
        try:
            yield
        finally:
            _call("driver", "cuCtxPopCurrent")


def _bindings(library: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{library}")
    except ImportError:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise NoCompilerError(
            f"NVRTC is out of reach: pip install 'cuda-bindings=={major}.*'"
        ) from None


def _call(library: str, name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_bindings(library), name)(*arguments)
    if status != 0:
        raise CompileError(f"{name} gave {status.name}")
    return results


def _log(program: Any) -> str:
    return _fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")


def _fetch(program: Any, what: str) -> bytes:
    content = bytearray(*_call("nvrtc", f"nvrtcGet{what}Size", program))
    _call("nvrtc", f"nvrtcGet{what}", program, content)
    return bytes(content)
