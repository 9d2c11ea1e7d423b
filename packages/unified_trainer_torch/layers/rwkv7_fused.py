"""The steps of `Elementwise` through `kernels/rwkv7_cpu.cpp`, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer_torch.kernels.native import CPU_TYPES, Library, cpu_kernels
from unified_trainer_torch.kernels.wkv7_operator import select_path_name
from unified_trainer_torch.layers.rwkv7_elementwise import Elementwise

_BLOCK, _MAX_MIXES = 32, 6
"""The same constants as in the kernels."""


def elementwise_for(x: Tensor, head_size: int) -> Elementwise:
    """Return the fused steps where the C++ kernel runs on fp32 weights, and else the plain formulas."""
    if x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if dtype in CPU_TYPES and select_path_name(x.device, dtype, head_size) == "cpu":
            return Fused(head_size, dtype)
    return Elementwise(head_size)


class Fused(Elementwise):
    def __init__(self, head_size: int, dtype: torch.dtype) -> None:
        super().__init__(head_size)
        self._dtype = dtype
        self._call = cpu_kernels(head_size, dtype)

    def mix(
        self, x: Tensor, before: Tensor | None, reset: Tensor | None, *ratios: Tensor
    ) -> Sequence[Tensor]:
        if before is not None:
            return super().mix(x, before, reset, *ratios)
        return _Mix.apply(self._call, self._dtype, x.contiguous(), reset, *_contiguous(torch.float32, ratios))

    def keys(self, key: Tensor, decay: Tensor, rate: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        return self._run_kernel(
            "keys", [], [key, decay, rate], parameters, [torch.float32] + [self._dtype] * 3
        )

    def values(self, value: Tensor, first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
        return self._run_kernel("values", [], [value, first, gate], [v0], [self._dtype])[0]

    def readout(self, eps: float, *tensors: Tensor) -> Tensor:
        return self._run_kernel("readout", [float(eps)], tensors[:5], tensors[5:], [self._dtype])[0]

    def squared_relu(self, x: Tensor) -> Tensor:
        if x.shape[-1] % self.head_size:
            return super().squared_relu(x)
        return _SquaredRelu.apply(self._call, *_contiguous(self._dtype, [x]))

    def _run_kernel(
        self,
        name: str,
        constants: list[float],
        sequences: Sequence[Tensor],
        parameters: Sequence[Tensor],
        output_types: list[torch.dtype],
    ) -> Sequence[Tensor]:
        tensors = _contiguous(self._dtype, sequences) + _contiguous(torch.float32, parameters)
        return _Kernel.apply(self._call, name, constants, len(sequences), output_types, *tensors)


def _contiguous(dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.to(dtype).contiguous() for x in tensors]


def _sums(x: Tensor, parameters: int) -> Tensor:
    rows, tokens, width = x.shape
    return x.new_zeros((rows * tokens + _BLOCK - 1) // _BLOCK, parameters, width, dtype=torch.float32)


def _totals(sums: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    return [total.view_as(parameter) for total, parameter in zip(sums.sum(0), parameters, strict=False)]


def _padded(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [*tensors, *[None] * (_MAX_MIXES - len(tensors))]


class _Kernel(torch.autograd.Function):
    """A kernel whose fields are the shape, constants, sequences, parameters, outputs, gradients and sums."""

    @staticmethod
    def forward(
        ctx: Any, call: Library, name: str, constants: list[float], count: int, types: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = tuple(torch.empty_like(tensors[0], dtype=dtype) for dtype in types)
        call(f"{name}_forward", *tensors[0].shape, *constants, *tensors, *outputs)
        ctx.save_for_backward(*tensors)
        ctx.kernel = call, name, constants, count
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (call, name, constants, count), tensors = ctx.kernel, ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in tensors[:count]]
        sums = _sums(tensors[0], len(tensors) - count)
        given = [x.contiguous() for x in upstream]
        call(f"{name}_backward", *tensors[0].shape, *constants, *tensors, *given, *gradients, sums)
        return *[None] * 5, *gradients, *_totals(sums, tensors[count:])


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Library, dtype: torch.dtype, x: Tensor, reset: Tensor | None, *ratios: Tensor
    ) -> tuple[Tensor, ...]:
        mixes = tuple(torch.empty_like(x, dtype=dtype) for _ in ratios)
        call("mix_forward", *x.shape, x, reset, *_padded(ratios), *_padded(mixes))
        ctx.save_for_backward(x, reset, *ratios)
        ctx.call = call
        return mixes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, reset, *ratios = ctx.saved_tensors
        given, dx, sums = [x.contiguous() for x in upstream], torch.empty_like(x), _sums(x, _MAX_MIXES)
        ctx.call("mix_backward", *x.shape, x, reset, *_padded(ratios), *_padded(given), dx, sums)
        return None, None, dx, None, *_totals(sums, ratios)


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        call("squared_relu_forward", *x.shape, x, out)
        ctx.save_for_backward(out)
        ctx.call = call
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        [out] = ctx.saved_tensors
        dx = torch.empty_like(out)
        ctx.call("squared_relu_backward", *out.shape, upstream.contiguous(), out, dx)
        return None, dx
