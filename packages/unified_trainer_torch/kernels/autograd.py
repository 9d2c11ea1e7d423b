"""Runs the core's `Operator`s on a CPU, under autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unified_trainer.kernels.operators import Arrays, Kernels, Operator, Result
from unified_trainer.kernels.wkv7 import PATH_ENV
from unified_trainer_torch.buffers import empty_on_cpu
from unified_trainer_torch.kernels.native import Library


class TorchKernels(Kernels):
    xp = torch

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.call, self.dtype = library, dtype

    def launch(
        self, name: str, constants: Sequence[float], inputs: Arrays, results: Sequence[Result | None]
    ) -> Arrays:
        outputs = [result and empty_on_cpu(*result) for result in results]
        self.call(name, *constants, *_contiguous(inputs), *outputs)
        return outputs

    def apply(self, operator: Operator, *inputs: Tensor | None) -> Arrays:
        with torch._C.DisableTorchFunction():  # `fast_cpu_matmul` would see each look at a tensor, in Python.
            if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
                return _Function.apply(self, operator, *inputs)
            return operator.forward(self, inputs, False)[0]

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if x.dtype == dtype else x.to(dtype)


def _contiguous(tensors: Arrays) -> Arrays:
    return [None if x is None else x.contiguous() for x in tensors]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, operator: Operator, *inputs: Tensor | None) -> tuple[Any, ...]:
        outputs, saved = operator.forward(kernels, inputs, True)
        ctx.kernels, ctx.operator = kernels, operator
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # A graph of the gradients would silently lack the kernel's terms.
            raise RuntimeError(
                f"The C++ kernels have no second derivative. For RWKV-7, set {PATH_ENV}=chunked."
            )
        gradients = ctx.operator.backward(ctx.kernels, ctx.saved_tensors, upstream, ctx.needs_input_grad[2:])
        return None, None, *gradients
