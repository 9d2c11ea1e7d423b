"""A decoder's norm, gate, convolution and attention through the kernels for a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from unified_trainer.kernels import decoder
from unified_trainer.kernels.operators import Kernels
from unified_trainer.models.specs import Activation
from unified_trainer_torch.kernels.autograd import TorchKernels
from unified_trainer_torch.kernels.native import decoder_kernels


def kernels_for(x: Tensor) -> Kernels | None:
    if torch.compiler.is_compiling() or not (x.is_cpu and decoder.is_worth_a_call(x.shape)):
        return None
    library = decoder_kernels(x.dtype)
    return TorchKernels(library, x.dtype) if library else None


def attention_kernels_for(queries: Tensor) -> Kernels | None:
    kernels = kernels_for(
        queries
    )  # `torch.compile` must not get to the number of threads, which it cannot trace.
    return kernels if kernels and decoder.can_attend(queries.shape, torch.get_num_threads()) else None


def reach_of(rows: int, tokens: int, window: int, starts: Tensor | None) -> Tensor:
    """Return how many tokens each one sees, itself included. `starts` is true at a document's first."""
    index = torch.arange(tokens, dtype=torch.int32).expand(rows, tokens)
    first = 0 if starts is None else (index * starts).cummax(1).values
    return (index + 1 - first).clamp(max=window).contiguous()


class Prefixes(NamedTuple):
    """The tokens at the start of each row to which all its documents attend."""

    lengths: Tensor
    """int32 [rows]"""
    window: int
    """The most tokens that a query sees, of its document and the prefix together."""


def norm(kernels: Kernels, eps: float, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return an RMS norm, or with a bias a layer norm."""
    return kernels.apply(decoder.Norm(eps), *kernels.as_type(torch.float32, x, weight, bias))[0]


def gate(kernels: Kernels, activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Return `activation(gate) * up`. Without `up`, the halves of `gate` are the two."""
    return kernels.apply(decoder.Gate(activation), *kernels.as_type(kernels.dtype, gate, up))[0]


def convolution(kernels: Kernels, x: Tensor, weight: Tensor, reset: Tensor | None) -> Tensor:
    """Return SiLU after `models.delta_net.causal_conv` from an empty state, in fp32."""
    taps = weight[:, 0].flip(1).T.float()
    return kernels.apply(decoder.Convolution(), x, taps, reach_of(len(x), x.shape[1], len(taps), reset))[0]


def attention(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: Tensor,
    rotation: tuple[Tensor, Tensor] | None = None,
    sinks: Tensor | None = None,
    prefixes: Prefixes | None = None,
) -> Tensor:
    """Attend over [rows, tokens, heads, head size], as far back as `reach_of` says, and to the prefixes."""
    (cos, sin), (lengths, window) = rotation or (None, None), prefixes or (None, 0)
    cos, sin, sinks = kernels.as_type(torch.float32, cos, sin, sinks)
    operator = decoder.Attention(torch.get_num_threads(), window)
    return kernels.apply(operator, *kernels.as_type(kernels.dtype, q, k, v), cos, sin, reach, lengths, sinks)[
        0
    ]
