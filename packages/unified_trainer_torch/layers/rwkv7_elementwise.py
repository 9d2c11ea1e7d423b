"""RWKV-7's element-wise steps, as plain formulas. Sequences are [rows, tokens, width].

On a CPU, `rwkv7_fused.py` replaces each with one kernel. On a GPU, `torch.compile` fuses them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.models.wkv7 import token_shift


class Elementwise:
    def __init__(self, head_size: int) -> None:
        self.head_size = head_size

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))

    def mix(
        self, x: Tensor, before: Tensor | None, reset: Tensor | None, *ratios: Tensor
    ) -> Sequence[Tensor]:
        """Blend each token with the one before it, once for each ratio. `before` precedes the first."""
        change = token_shift(torch, x, before, reset)
        return [torch.addcmul(x, ratio, change) for ratio in ratios]

    def keys(
        self, key: Tensor, decay: Tensor, rate: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor
    ) -> Sequence[Tensor]:
        """Return the operator's w, k, a and b."""
        w = F.logsigmoid(decay.float() + w0) - 0.5
        rate = torch.sigmoid(rate + a0)
        unit = F.normalize(self.by_head(key * k_k), dim=-1, eps=1e-12).flatten(-2)
        return w, key * (1 + (rate - 1) * k_a), -unit, unit * rate

    def values(self, value: Tensor, first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
        """Return a layer's values, blended with those of the first layer."""
        return value + (first - value) * torch.sigmoid(gate + v0)

    def readout(
        self, eps: float, y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor,
        weight: Tensor, bias: Tensor, r_k: Tensor,
    ) -> Tensor:  # fmt: skip
        """Return the group norm of y plus the current token's bonus, gated."""
        normal = F.layer_norm(self.by_head(y).to(weight.dtype), [self.head_size], eps=eps).flatten(-2)
        bonus = (self.by_head(r) * r_k * self.by_head(k)).sum(-1, keepdim=True) * self.by_head(v)
        return (normal * weight + bias + bonus.flatten(-2)) * g

    def squared_relu(self, x: Tensor) -> Tensor:
        return torch.relu(x).square()
