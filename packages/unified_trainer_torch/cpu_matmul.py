"""Faster fp32 products on AMD CPUs with AVX-512, where torch's default, MKL, does not use that unit.

Within `fast_cpu_matmul()`, `F.linear` goes through oneDNN. Modules stay as they are. The choice follows a
rule, never a timing, so that a resumed run rounds as an unbroken one does.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.machine import FAST_MATMUL_SWITCH, fast_matmul_allowed


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            _product(grad, weight.t()) if needs_x else None,
            rows.t() @ x.reshape(-1, x.shape[-1]) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(input, weight, bias)


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **(kwargs or {}))


@functools.cache
def _obstacle() -> str | None:
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("avx512_f") and "AMD" in capabilities.get("cpu_name", "")):
        return "oneDNN helps only on AMD with AVX-512"
    x, weight = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(4, 5).t()
    try:  # The operator is private, so a release of torch may drop or change it.
        agrees = torch.equal(_product(x, weight), F.linear(x, weight))
    except (AttributeError, RuntimeError):
        agrees = False
    return None if agrees else "this torch lacks the oneDNN operator"


def _why_not() -> str | None:
    return _obstacle() if fast_matmul_allowed() else f"{FAST_MATMUL_SWITCH} is off"


def describe_cpu_matmul() -> str:
    return f"torch's default, since {reason}" if (reason := _why_not()) else "oneDNN"


def fast_cpu_matmul() -> AbstractContextManager[object]:
    """For a forward pass whose linear layers are all fp32 on the CPU."""
    return nullcontext() if _why_not() else _OneDnnLinear()
