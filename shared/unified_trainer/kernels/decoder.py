"""A decoder's work between its matrix products, as operators for a CPU.

They are those of `norm_cpu.cpp` and `decoder_cpu.cpp`. Each backend's layers have the plain formulas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from unified_trainer.kernels.operators import Array, Arrays, Kernels, Result, like

MULTIPLE = 32
"""The last axis of each input is a multiple of this."""
_MIN_ELEMENTS = 1 << 15
"""Below this, a call costs more than it gains."""
_MAX_TOKENS = 2048
"""Attention's kernel keeps a whole head in the cache."""
_TASKS_PER_THREAD = 2


def is_worth_a_call(shape: Sequence[int]) -> bool:
    return math.prod(shape) >= _MIN_ELEMENTS and shape[-1] % MULTIPLE == 0


def can_attend(queries: Sequence[int], threads: int) -> bool:
    """Return whether the kernel suits queries of this shape. A task is at least one head of one row."""
    rows, tokens, heads, _ = queries
    return is_worth_a_call(queries) and tokens <= _MAX_TOKENS and rows * heads >= _TASKS_PER_THREAD * threads


@dataclass(frozen=True)
class Norm:
    """Takes x, the weight and the bias, in fp32. With a bias it is a layer norm, and else an RMS norm."""

    eps: float

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        return kernels.launch("norm_forward", self._constants(inputs[0]), inputs, [like(inputs[0])]), inputs

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        return kernels.launch(
            "norm_backward", self._constants(saved[0]), [*saved, *upstream], [*map(like, saved)]
        )

    def _constants(self, x: Array) -> tuple[int, int, float]:
        return math.prod(x.shape[:-1]), x.shape[-1], float(self.eps)


@dataclass(frozen=True)
class Gate:
    """Gives `activation(gate) * up`, from those two, or from None after one array whose halves they are."""

    activation: str

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        constants, gate = self._constants(*inputs), inputs[0]
        y = Result((*gate.shape[:-1], constants[1]), gate.dtype)
        return kernels.launch("gate_forward", constants, inputs, [y]), inputs

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        return kernels.launch(
            "gate_backward", self._constants(*saved), [*saved, *upstream], [*map(like, saved)]
        )

    def _constants(self, gate: Array, up: Array | None) -> tuple[int, int, int]:
        width = gate.shape[-1] // 2 if up is None else gate.shape[-1]
        return math.prod(gate.shape[:-1]), width, self.activation == "gelu"


class Convolution:
    """Takes x, the taps and each token's reach, and gives SiLU after a causal convolution, in fp32."""

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        x, taps, _ = inputs
        return kernels.launch(
            "convolution_forward", self._constants(x, taps), inputs, [Result(x.shape, taps.dtype)]
        ), inputs

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        x, taps, _ = saved
        results = like(x), like(taps), Result(x.shape, taps.dtype)
        dx, d_taps, _ = kernels.launch(
            "convolution_backward", self._constants(x, taps), [*saved, *upstream], results
        )
        return dx, d_taps, None

    @staticmethod
    def _constants(x: Array, taps: Array) -> tuple[int, int, int]:
        return math.prod(x.shape[:-1]), x.shape[-1], len(taps)


@dataclass(frozen=True)
class Attention:
    """Takes q, k and v as [rows, tokens, heads, head size], and the other arrays of the kernel's struct."""

    threads: int
    window: int = 0
    """With a shared prefix, the most tokens that a query sees, of its document and the prefix together."""

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        constants, arrays = self._fields(kernels, *inputs)
        return kernels.launch("attention_forward", constants, [*arrays, None], [like(inputs[0])]), inputs

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        (constants, arrays), (q, k, *_, sinks) = self._fields(kernels, *saved), saved
        results = [
            None,
            *map(like, arrays[:3]),
            None if sinks is None else Result((len(q), len(sinks)), sinks.dtype),
        ]
        _, dq, dk, dv, d_sinks = kernels.launch(
            "attention_backward", constants, [*arrays, *upstream], results
        )
        if dk.shape != k.shape:
            dk, dv = (x.reshape(*k.shape[:3], -1, k.shape[3]).sum(3) for x in (dk, dv))
        return dq, dk, dv, None, None, None, None, None if sinks is None else d_sinks.sum(0)

    def _fields(
        self, kernels: Kernels, q: Array, k: Array, v: Array, cos: Array, *rest: Array
    ) -> tuple[list[int], Arrays]:
        """Return the constants and the arrays. Keys are repeated if the threads would lack tasks."""
        rows, tokens, kv_heads, size = k.shape
        group, least = q.shape[2] // kv_heads, _TASKS_PER_THREAD * self.threads
        copies = next((n for n in range(1, group) if group % n == 0 and n * rows * kv_heads >= least), group)
        if copies > 1:
            shape = rows, tokens, kv_heads, copies, size
            k, v = (
                kernels.xp.broadcast_to(x[:, :, :, None], shape).reshape(rows, tokens, -1, size)
                for x in (k, v)
            )
        return [*q.shape, kv_heads * copies, 0 if cos is None else len(cos), self.window], [
            q,
            k,
            v,
            cos,
            *rest,
        ]
