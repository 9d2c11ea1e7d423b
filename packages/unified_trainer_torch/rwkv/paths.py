"""Which implementation of WKV7 runs, and why a faster one does not. A rule decides, never a timing."""

import functools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import torch

from unified_trainer.utils.errors import InputError, suggest
from unified_trainer_torch.kernels.build import Unavailable
from unified_trainer_torch.kernels.native import HEAD_SIZES
from unified_trainer_torch.kernels.wkv7_paths import reference_error

log = logging.getLogger("unified_trainer.torch")

PATH_ENV = "UNIFIED_TRAINER_WKV7"
PATHS = {
    "triton": "the Triton kernel",
    "cuda": "the CUDA kernel",
    "cpu": "the C++ kernel",
    "chunked": "the chunked form in plain torch",
    "reference": "the token-by-token reference",
}
CHUNKED_PATHS = ("triton", "chunked")
"""The paths that hold only for w up to `MAX_W`."""
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 3e-2}
"""The limits for the largest error in a tensor, over its largest value."""
FAILED = "it failed its trial"


class Choice(NamedTuple):
    path: str
    passed_over: dict[str, str]
    """The faster paths, each with the reason."""

    def __str__(self) -> str:
        reasons = "".join(f"; not {PATHS[path]}, since {why}" for path, why in self.passed_over.items())
        return PATHS[self.path] + reasons


def select_path(device: torch.device, dtype: torch.dtype, head_size: int, steep: bool = False) -> Choice:
    """Return the fastest path that works here. `steep` is for a w above `MAX_W`."""
    return _choose(device, dtype, head_size, steep, os.environ.get(PATH_ENV) or None)


@torch.compiler.assume_constant_result
def select_path_name(device: torch.device, dtype: torch.dtype, head_size: int, steep: bool = False) -> str:
    """Return the name of the path that `select_path` gives, and log the choice once."""
    choice = select_path(device, dtype, head_size, steep)
    level = logging.WARNING if choice.passed_over and not os.environ.get(PATH_ENV) else logging.INFO
    _log_once(level, f"WKV7 in {str(dtype).removeprefix('torch.')} on {device} runs {choice}.")
    return choice.path


_log_once = functools.cache(log.log)


def kernel_paths(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return a device's kernels, the fastest first. Triton's is fast only where it can use tensor cores."""
    if device.type == "cuda":
        return ["triton", "cuda"] if dtype == torch.bfloat16 else ["cuda", "triton"]
    return ["cpu"] if device.type == "cpu" else []


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, size: int, steep: bool, only: str | None) -> Choice:
    paths, passed_over = [*kernel_paths(device, dtype), "chunked", "reference"], {}
    if only and only not in paths:
        raise InputError(f"{PATH_ENV} is {only!r}, which is no path on {device}. {suggest(only, paths)}")
    for path in paths:
        if only not in (None, path):
            passed_over[path] = f"{PATH_ENV} is {only}"
        elif reason := why_unavailable(path, device, dtype, size, steep):
            if only:
                raise InputError(f"{PATH_ENV} asks for {PATHS[path]}, but {reason}. Or unset it.")
            passed_over[path] = reason
        else:
            break
    return Choice(path, passed_over)


def why_unavailable(
    path: str, device: torch.device, dtype: torch.dtype, size: int, steep: bool = False
) -> str | None:
    """Return why a path cannot run, or None. A kernel is built and checked against the reference."""
    if steep and path in CHUNKED_PATHS:
        return "w is too large for chunks"
    if path in ("chunked", "reference"):
        return None
    if size not in HEAD_SIZES:
        return f"it takes head sizes of {', '.join(map(str, HEAD_SIZES))}, and not {size}"
    if dtype not in TOLERANCES:
        return f"it does not take {dtype}"
    if path == "triton" and find_spec("triton") is None:
        return "Triton is not installed. Run `pip install triton`"
    if path == "triton" and device.type == "cuda" and size > 64 and dtype != torch.bfloat16:
        return f"at head size {size}, only bf16 fits its shared memory"
    try:
        # A new thread has none of the caller's hooks, modes and transforms.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(reference_error, path, device, dtype, size).result()
    except Unavailable as reason:
        return str(reason)
    except Exception as failure:  # A compiler or a driver can raise anything.
        return f"{FAILED}: {type(failure).__name__}: {str(failure).strip()[:300]}"
    return None if error <= TOLERANCES[dtype] else f"{FAILED}: it is off the reference by {error:.1e}"
