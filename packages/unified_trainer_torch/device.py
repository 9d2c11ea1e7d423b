"""The device, and how it computes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any, Literal

import torch

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.errors import InputError
from unified_trainer.machine import GET_A_COMPILER, cxx_compiler

log = logging.getLogger("unified_trainer.torch")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NATIVE_ON_CPU = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


_only_cpu = ContextVar("only_cpu", default=False)


@contextmanager
def only_cpu() -> Iterator[None]:
    """Engines that are built within this stay on the CPU."""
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


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.mps._get_default_mps_generator() if device.type == "mps" else torch.default_generator


def check_precision(precision: Precision, device: torch.device) -> None:
    if device.type == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported():
        raise InputError("`training.precision` is bf16, which this GPU lacks. Set it to fp16 or fp32.")
    if device.type == "cpu" and precision != "fp32":
        capabilities = torch.cpu.get_capabilities()
        if not any(capabilities.get(name) for name in _NATIVE_ON_CPU[precision]):
            log.warning(
                "This CPU has no %s arithmetic, so `training.precision: fp32` is far faster.", precision
            )


def should_compile(jit_compile: bool | Literal["auto"], device: torch.device) -> bool:
    """On a CPU, compiling costs more than a short run gains, so `auto` leaves it out."""
    missing = None
    if device.type == "cuda" and find_spec("triton") is None:
        missing = "Triton. Run `pip install triton`"
    if device.type == "cpu" and cxx_compiler() is None:
        missing = f"a C++ compiler. {GET_A_COMPILER}"
    if jit_compile == "auto":
        return device.type == "cuda" and not missing
    if jit_compile and missing:
        raise InputError(
            f"`training.jit_compile` is true, but `torch.compile` needs {missing}, or set the field to auto."
        )
    return jit_compile


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # A copy from pageable memory would wait for the device.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(tensor: torch.Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


@contextmanager
def true_fp32() -> Iterator[None]:
    """Turn TF32 and its like off for matrix products, and then give the process its setting back."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv)
    reduced = [
        (setting, setting.fp32_precision)
        for setting in settings
        if setting.fp32_precision in ("tf32", "bf16")
    ]
    for setting, _ in reduced:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, value in reduced:
            setting.fp32_precision = value
