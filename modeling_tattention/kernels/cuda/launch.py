"""Launches a Triton kernel, and sizes its tiles."""

import os
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.choice import Unavailable
from tattention_runtime.errors import one_line

if os.environ.get("TATTENTION_DISABLE_TRITON", "") not in ("", "0"):
    raise Unavailable("TATTENTION_DISABLE_TRITON is set")

import triton  # noqa: F401  (without it, all kernels give way at once)

Maybe = Tensor | None
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Runs `programs` copies of the kernel, on the device of its first argument and that device's current stream.

    The grid has one axis, since the others end at 65,535. A tensor arrives as a pointer, so it must be laid out as the
    kernel expects: `dense` sees to that.
    """
    device = arguments[0].device
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*arguments, **constants, **OPTIONS)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from Triton's compiler, ptxas, the C compiler that builds its launcher, or the driver
        cause = error
        while isinstance(cause.__cause__, Exception):  # the outer ones only quote the source
            cause = cause.__cause__
        raise Unavailable(one_line(getattr(cause, "error_message", None) or cause)) from error


def dense(*tensors: Maybe) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """Returns the least one that holds `size`, as each axis of a tile must be."""
    return 1 << max(0, size - 1).bit_length()
