"""Compiles a kernel's loop for the tensors that it is given, and spreads it over torch's own threads.

Numba's thread pool would compete with torch's for the cores, and aborts after a fork or when two Python threads use it.
So a loop is serial, and `torch_parallel_for`, from torch's stable C interface, calls it with a range for each thread.
"""

import ctypes
import hashlib
import logging
import struct
import sys
import uuid
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba import types
from numba.core import event
from torch import Tensor

from modeling_tattention.kernels.choice import Unavailable
from tattention_runtime.errors import one_line

logger = logging.getLogger(__name__)

if numba.config.DISABLE_JIT:
    raise Unavailable("NUMBA_DISABLE_JIT is set")

_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]

FLOATS = (torch.float32, torch.bfloat16)  # what `lanes.load` reads
ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,  # Numba has no such type, so it gets the bits
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.bool: types.boolean,
}
SCALARS = {int: types.int64, bool: types.int64, float: types.float64, type(None): types.none}
LEAST_SHARED_WORK = 32_768  # numbers; for fewer, waking a thread costs more than it saves
# Without Numba's runtime a loop cannot allocate, and is spared counting references, which costs more than its work.
OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_whole, _real = struct.Struct("q").pack, struct.Struct("d").pack


def repays_a_launch(x: Tensor) -> bool:
    """For an operation of only a few plain steps, which in a decoding step are quicker than setting a loop up."""
    return x.numel() >= (1 if x.requires_grad else LEAST_SHARED_WORK // 4)


def part(function: Callable[..., Any]) -> Any:
    """A function that loops call. It is inlined."""
    return numba.njit(forceinline=True, **OPTIONS)(_named_apart(function))


def _named_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of two functions with one name that different processes have cached, the linker would run the first for both."""
    function.__qualname__ += f".{uuid.uuid4().hex}"
    return function


class Loop:
    """A function `(start, stop, *arguments)` that does the work items from `start` to `stop`, and returns nothing.

    Arguments are tensors, ints, floats or None. A tensor arrives as a C-contiguous array: a copy if it is not laid out
    so, which means that outputs must be. Items must not write to the same memory, so that threads change no result.

    `variant` tells apart the functions that one factory makes. `options` are `numba.njit`'s.
    """

    def __init__(self, body: Callable[..., None], variant: str = "", **options: Any) -> None:
        self.name = f"{body.__module__.rpartition('.')[2]}.{body.__name__}{variant}"
        self.body = numba.njit(**OPTIONS | options)(_named_apart(body))
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, items: int, item_size: int, *arguments: Any) -> None:
        """`item_size` is about how many numbers an item touches."""
        kinds: list[Any] = []
        packed: list[bytes] = []
        alive = []
        for argument in arguments:  # as Numba lays out a tuple of them
            if isinstance(argument, Tensor):
                alive.append(x := argument.contiguous())
                kind, before, after = _array_record(x.dtype, x.shape)
                packed += before, _whole(x.data_ptr()), after
            else:
                kind = type(argument)
                packed.append(_real(argument) if kind is float else _whole(argument or 0))
            kinds.append(kind)
        callback = self.compiled.get(key := tuple(kinds)) or self.compiled.setdefault(key, self._compile(key))
        grain = max(1, LEAST_SHARED_WORK // max(1, item_size))
        if _parallel_for(0, items, grain, callback.address, b"".join(packed)):
            raise RuntimeError(f"torch could not run the kernel {self.name}")

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        members = [SCALARS.get(kind) or types.Array(ELEMENTS[kind[0]], kind[1], "C") for kind in kinds]
        signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(members)))
        # Numba's cache goes by a function's name and file. With a name for each specialisation of this source, it
        # is never stale, and processes that compile at the same time cannot take each other's files.
        callback = FunctionType(_callback.__code__, {"__name__": __name__, "body": self.body})
        callback.__qualname__ = f"{self.name}.{hashlib.sha256(_source() + str(members).encode()).hexdigest()[:16]}"
        try:
            with event.install_listener("numba:compile", _Announcer()):
                return numba.cfunc(signature, cache=_can_cache())(callback)
        except Exception as error:  # from LLVM, or from a damaged cache
            raise Unavailable(f"{self.name}: {one_line(error)}") from error


@lru_cache(maxsize=1024)
def _array_record(dtype: torch.dtype, shape: torch.Size) -> tuple[Any, bytes, bytes]:
    """An array's kind, and Numba's record of it before and after the address. It has no owner to count references."""
    strides = [dtype.itemsize * shape[axis + 1 :].numel() for axis in range(len(shape))]
    before, after = (0, 0, shape.numel(), dtype.itemsize), (*shape, *strides)
    return (dtype, len(shape)), b"".join(map(_whole, before)), b"".join(map(_whole, after))


def _callback(start: int, stop: int, arguments: Any) -> None:
    body(start, stop, *arguments[0])  # type: ignore[name-defined]  # noqa: F821  (each copy has its own globals)


@cache
def _source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


@cache
def _can_cache() -> bool:
    """Numba tries NUMBA_CACHE_DIR, this folder, and then the user's cache folder."""
    try:
        numba.njit(cache=True)(_callback)
    except RuntimeError:
        logger.warning("no folder can be written to keep tattention's compiled kernels: set NUMBA_CACHE_DIR to one")
        return False
    return True


class _Announcer(event.Listener):
    def on_start(self, event: Any) -> None:
        announce_compiling()

    def on_end(self, event: Any) -> None:
        pass


@cache
def announce_compiling() -> None:
    logger.warning("compiling tattention's CPU kernels: this takes a few seconds, and later runs reuse them")
