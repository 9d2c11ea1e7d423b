"""The device, and how it computes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.errors import InputError

log = logging.getLogger("unified_trainer.torch")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NATIVE_ON_CPU = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def check_precision(precision: Precision, device: torch.device) -> None:
    if device.type == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported():
        raise InputError("`training.precision` is bf16, which this GPU lacks. Set it to fp16 or fp32.")
    if device.type == "cpu" and precision != "fp32":
        capabilities = torch.cpu.get_capabilities()
        if not any(capabilities.get(name) for name in _NATIVE_ON_CPU[precision]):
            log.warning(
                "This CPU has no %s arithmetic, so `training.precision: fp32` is far faster.", precision
            )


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
