"""The device, and how it computes."""

import functools
import logging
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from unified_trainer.config.schema import Precision
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.installation import pip_command
from unified_trainer.utils.platform import GET_A_COMPILER, compile_cache_dir, cxx_compiler
from unified_trainer.utils.signals import signals_blocked

log = logging.getLogger("unified_trainer.torch")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NATIVE_ON_CPU = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


_only_cpu = ContextVar("only_cpu", default=False)


@contextmanager
def only_cpu() -> Iterator[None]:
    """Keep the engines that are built within this block on the CPU."""
    token = _only_cpu.set(True)
    try:
        yield
    finally:
        _only_cpu.reset(token)


def best_device() -> torch.device:
    if _only_cpu.get():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def device_info() -> DeviceInfo:
    device = best_device()
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return DeviceInfo("cuda", torch.cuda.get_device_properties(device).total_memory, has_bf16)
    if device.type == "mps":
        return DeviceInfo("mps", torch.mps.recommended_max_memory(), has_bf16=True)
    return DeviceInfo()


def peak_memory() -> int | None:
    """Return the peak of CUDA's allocator. MPS keeps no peak, but holds on to what it has needed."""
    device = best_device()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else None


def check_precision(precision: Precision, device: torch.device, field: str = "training.precision") -> None:
    if device.type == "cuda" and precision == "bf16":
        if not torch.cuda.is_bf16_supported():
            raise InputError(f"`{field}` is bf16, which this GPU lacks. Set it to fp16 or fp32.")
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            log.warning("This GPU only emulates bf16, so `%s: fp16` is far faster.", field)
    if device.type == "cpu" and precision != "fp32":
        capabilities = torch.cpu.get_capabilities()
        if not any(capabilities.get(name) for name in _NATIVE_ON_CPU[precision]):
            log.warning("This CPU has no %s arithmetic, so `%s: fp32` is far faster.", precision, field)


def should_compile(jit_compile: bool | Literal["auto"], device: torch.device) -> bool:
    """Decide on `torch.compile`.

    `auto` leaves a CPU out, where compiling costs more than a short run gains.
    """
    if not jit_compile or (jit_compile == "auto" and device.type != "cuda"):
        return False
    missing = _missing_for_triton(device) if device.type == "cuda" else None
    if device.type == "cpu" and cxx_compiler() is None:
        missing = f"a C++ compiler. {GET_A_COMPILER}"
    problem = f"needs {missing}" if missing else _trial_failure(device)
    if problem and jit_compile != "auto":
        raise InputError(
            f"`training.jit_compile` is true, but `torch.compile` {problem}, or set the field to auto."
        )
    if problem:
        log.warning("Going on uncompiled, which is slower, since `torch.compile` %s.", problem)
    return not problem


@functools.cache
def _trial_failure(device: torch.device) -> str | None:
    """Compile and run a tiny function. Return what went wrong, with the fix, or None."""
    keep_compiled_programs()
    try:
        with signals_blocked():  # Inductor starts its workers here, and each later compiler has their mask.
            trial = torch.compile(lambda x: (x + 1).sin(), fullgraph=True)
            trial(torch.zeros(8, device=device)).tolist()
    except Exception as error:  # A compiler or a driver can raise anything.
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "needs Python.h. Install it, as with `apt install python3-dev`"
        reason = " ".join(str(error).split())[:300].rstrip(".")
        return f"fails on a tiny function ({reason}). Mend that"
    return None


def _missing_for_triton(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device)[0] < 7:
        return "a GPU of compute capability 7 or more. Use one"
    if find_spec("triton") is None:
        return f"Triton. Run `{pip_command('install', 'triton')}`"
    # Triton builds its launcher on first use. Its Windows port brings a compiler along.
    if os.name != "nt" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler for Triton. Install one, as with `apt install gcc`, or name it in `CC`"
    return None


def keep_compiled_programs() -> None:
    """Point Inductor's cache, which is temporary by default, at ours, unless the user has chosen one."""
    name = "TORCHINDUCTOR_CACHE_DIR"
    chosen = os.environ.get(name)  # torch writes its default there too.
    is_torchs = not chosen or (
        Path(chosen).parent == Path(tempfile.gettempdir()) and Path(chosen).name.startswith("torchinductor_")
    )
    if is_torchs and (folder := compile_cache_dir("torch")):
        os.environ[name] = str(folder)


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # A copy from pageable memory would wait for the device.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(tensor: torch.Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _fp32_settings() -> list[Any]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


@contextmanager
def restoring_fp32_settings() -> Iterator[None]:
    """Restore torch's older and newer switches for TF32 afterwards.

    Reading one raises while they disagree.
    """
    with ExitStack() as stack:
        for setting in _fp32_settings():
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        yield


@contextmanager
def true_fp32() -> Iterator[None]:
    """Turn TF32 and its like off, in both sets of switches. cuDNN has it on by default."""
    with restoring_fp32_settings():
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        for setting in _fp32_settings():
            setting.fp32_precision = "ieee"
        yield


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """Return the type in which products on this tensor's device are computed now."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
