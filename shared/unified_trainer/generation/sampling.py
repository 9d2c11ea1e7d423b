"""The rule that picks each next token, on the arrays of any framework.

A draw is a race: the largest of weight x noise wins, where each noise is 1 over an exponential variable.
Unlike a point on the cumulative distribution, the winner changes with rounding only in a near tie. Groups of
ids race first, and then the ids of the winning group. So a draw from 50,000 ids takes some 450 numbers, which
the host makes in the same way for every backend.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.decoder import ArrayOps
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed

NOT_FINITE = -1
"""The token of a row whose logits are no numbers."""
_LOWEST_TEMPERATURE = 1e-30
"""The floor of the temperature. One far below it would be zero in fp32."""
_LOWEST_LOGIT = -80.0
"""The floor of a shifted logit in the entropy. Its weight is negligible, but no slow subnormal."""


def sample_seed(seed: int, place: int) -> int:
    """Return the seed for the record at a place, counted from 0. Partial outputs depend on it."""
    return derive_seed(seed, "sample", place)


@dataclass(frozen=True)
class Sampler:
    """A sampling rule. The temperature applies first, then `top_k`, then `top_p`, as in Transformers."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise InputError(
                f"`--temperature` is {self.temperature}. Give 0 for the likeliest text, or more."
            )
        if (self.top_k or 0) < 0:
            raise InputError(f"`--top-k` is {self.top_k}. Give a number of tokens, or 0 for all.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"`--top-p` is {self.top_p}. Give a fraction above 0, and up to 1.")


@dataclass(frozen=True)
class Draw:
    """The `Readout` that gives each row's next token, among the first `vocab_size` ids."""

    sampler: Sampler
    vocab_size: int
    with_entropy: bool = False
    """If true, a call returns fp32 [rows, 2]: the token, and the entropy at the sampler's temperature."""

    @property
    def _group_size(self) -> int:
        return math.isqrt(self.vocab_size - 1) + 1

    @property
    def _groups(self) -> int:
        return -(-self.vocab_size // self._group_size)

    def noise(self, bits: np.random.Philox) -> NDArray[np.float32]:
        """Return the numbers for one draw. NumPy keeps a generator's raw bits the same in all releases."""
        count = self._groups + self._group_size if self.sampler.temperature else 1
        uniform = ((bits.random_raw(count) >> 12) + 0.5) * 2.0**-52
        return (-1 / np.log(uniform)).astype(np.float32)

    def __call__(self, ops: ArrayOps, logits: Any, noise: Any) -> Any:
        xp, logits = ops.xp, logits[:, -1, : self.vocab_size]
        best = ops.largest(logits, 1)
        tokens = self._race(ops, logits - best, noise) if self.sampler.temperature else logits.argmax(-1)
        is_sound = xp.isfinite(best[:, 0]) & ~xp.isnan(logits).any(-1)
        tokens = tokens * is_sound + NOT_FINITE * ~is_sound  # MLX's indices have no sign.
        return (
            xp.stack([tokens * 1.0, self._entropy(ops, logits - best)], -1) if self.with_entropy else tokens
        )

    def _entropy(self, ops: ArrayOps, logits: Any) -> Any:
        scaled = ops.xp.clip(self._scaled(logits), _LOWEST_LOGIT, 0)
        weights = ops.xp.exp(scaled)
        total = ops.total(weights)
        return ops.xp.log(total) - ops.total(weights * scaled) / total

    def _scaled(self, logits: Any) -> Any:
        return logits / max(self.sampler.temperature, _LOWEST_TEMPERATURE)

    def _race(self, ops: ArrayOps, logits: Any, noise: Any) -> Any:
        """Sample from logits whose largest is zero."""
        xp, groups, size = ops.xp, self._groups, self._group_size
        weights = self._filtered(ops, xp.exp(self._scaled(logits)))
        padding = xp.zeros_like(weights[:, : groups * size - self.vocab_size])
        grouped = xp.concatenate([weights, padding], -1).reshape(-1, groups, size)
        group = (grouped.sum(-1) * noise[:, :groups]).argmax(-1)
        members = ops.take(grouped.swapaxes(1, 2), group[:, None, None])[..., 0]
        return group * size + (members * noise[:, groups:]).argmax(-1)

    def _filtered(self, ops: ArrayOps, weights: Any) -> Any:
        """Return the weights, with zeros for those that `top_k` and `top_p` leave out."""
        top_k, top_p = self.sampler.top_k, self.sampler.top_p
        if not top_k and top_p == 1:
            return weights
        kept = ops.largest(weights, min(top_k or self.vocab_size, self.vocab_size))
        lowest = kept[:, -1:]
        if top_p < 1:
            total = kept.cumsum(-1)
            lowest = ops.take(kept, (total < top_p * total[:, -1:]).sum(-1)[:, None])
        return weights * (weights >= lowest)
