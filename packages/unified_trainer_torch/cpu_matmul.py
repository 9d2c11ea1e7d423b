"""Faster fp32 products on AMD CPUs with AVX-512, where torch's default, MKL, does not use that unit.

Within `fast_cpu_matmul()`, a large `F.linear` runs as a 1 x 1 convolution, which torch hands to oneDNN,
forward and backward. No data is copied, and modules stay as they are. The choice follows a rule, never
a timing, so that a resumed run rounds as an unbroken one does.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.machine import FAST_MATMUL_SWITCH, fast_matmul_allowed

_MIN_MULTIPLICATIONS = 1 << 24
"""Below this, setting up a convolution costs more than it gains."""


def linear_as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim < 2 or input.numel() * len(weight) < _MIN_MULTIPLICATIONS or input.shape[-2] < 16:
        return F.linear(input, weight, bias)
    images = input.reshape(-1, 1, *input.shape[-2:]).permute(0, 3, 1, 2)  # Channels last, as it already lies
    kernel = weight[:, None, None].permute(0, 3, 1, 2)
    return F.conv2d(images, kernel, bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class _LinearAsConvolution(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (linear_as_convolution if func is F.linear else func)(*args, **(kwargs or {}))


def _why_not() -> str | None:
    if not fast_matmul_allowed():
        return f"{FAST_MATMUL_SWITCH} is off"
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("avx512_f") and "AMD" in capabilities.get("cpu_name", "")):
        return "oneDNN helps only on AMD with AVX-512"
    return None if torch.backends.mkldnn.is_available() else "this torch has no oneDNN"


def describe_cpu_matmul() -> str:
    return f"torch's default, since {reason}" if (reason := _why_not()) else "oneDNN"


def fast_cpu_matmul() -> AbstractContextManager[object]:
    """For a forward pass whose linear layers are all fp32 on the CPU."""
    return nullcontext() if _why_not() else _LinearAsConvolution()
