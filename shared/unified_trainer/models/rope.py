"""Rotary position embeddings, and how Transformers' `config.json` spells their scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.schema.section import Section, refuse
from unified_trainer.schema.types import Count, Positive

ORIGINAL_CONTEXT = "original_max_position_embeddings"
_TUNING = {
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor", "original_context"),
    "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor", "original_context"),
}
"""The fields of each type besides `factor`. Transformers has the same names, but for `ORIGINAL_CONTEXT`."""


class RopeScaling(Section):
    type: Literal["llama3", "linear", "yarn"] = "llama3"
    """`linear` slows all rotations by `factor`. `llama3` and [`yarn`](models.md#a-longer-context) slow only
    the slow ones."""
    factor: Positive
    """How much longer the context has become."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: a pair that rotates fewer times than this over the original context is slowed fully."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: a pair that rotates more often than this is left alone."""
    original_context: Count = 8192
    """The context before it was made longer. For `yarn` on a pretrained model, by default that model's."""
    beta_slow: Positive = 1.0
    """For `yarn`, as `low_freq_factor` is for `llama3`."""
    beta_fast: Positive = 32.0
    """For `yarn`, as `high_freq_factor` is for `llama3`."""
    truncate: bool = True
    """For `yarn`: the range between those two is widened to whole pairs."""
    attention_factor: Positive | None = None
    """For `yarn`, the factor on rotated queries and keys. Null is 1 + ln(`factor`) / 10."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, names in _TUNING.items():
            unused = (name for name in names if name not in _TUNING[self.type])
            self._refuse_unused(*unused, unless=False, needs=f"`type: {kind}`")
        for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
            if getattr(self, high) <= getattr(self, low):
                raise refuse(high, f"is not above `{low}`. Raise it.")
        return self

    @property
    def amplitude(self) -> float:
        return self.attention_factor or (_yarn_amplitude(self.factor) if self.type == "yarn" else 1.0)

    def scale(self, frequencies: NDArray[np.float64], theta: float) -> NDArray[np.float64]:
        if self.type == "linear":
            return frequencies * (1 / self.factor)
        if self.type == "yarn":
            kept = self._kept_by_yarn(len(frequencies), theta)
        else:
            rotations = frequencies * self.original_context / (2 * math.pi)
            kept = (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = np.clip(kept, 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)

    def _kept_by_yarn(self, pairs: int, theta: float) -> NDArray[np.float64]:
        """Return a ramp over the pairs, from 1 where they rotate `beta_fast` times to 0 at `beta_slow`."""
        first, last = (
            pairs * math.log(self.original_context / (2 * math.pi * rotations), theta)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - (np.arange(pairs) - first) / (last - first or 0.001)

    def to_hf(self) -> dict[str, Any]:
        values = {_hf_key(name): getattr(self, name) for name in ("factor", *_TUNING[self.type])}
        return {"rope_type": self.type} | {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class Rope:
    """Rotates channels i and i + size / 2 of each head by an angle that grows with the position."""

    size: int
    """The channels that take part. They are the first of a head, and any others pass unchanged."""
    theta: float
    scaling: RopeScaling | None = None
    rotating: float = 1.0
    """The fraction of the pairs that rotate at all, which are the fastest."""

    @property
    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        return self.scaling.amplitude if self.scaling else 1.0

    def frequencies(self) -> NDArray[np.float32]:
        """Return the angle by which each pair of channels rotates from one position to the next."""
        plain = self.theta ** -(np.arange(0, self.size, 2) / self.size)
        plain[int(self.rotating * self.size // 2) :] = 0
        return (self.scaling.scale(plain, self.theta) if self.scaling else plain).astype(np.float32)


def read_hf_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `config.json` with its RoPE section spread over it, and `rope_scaling` in our terms."""
    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(section) or {}
    if not isinstance(rope, Mapping) or any(isinstance(value, Mapping) for value in rope.values()):
        raise UnsupportedSetting(section, rope)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {**settings, **rope, "rope_scaling": None}
    if not isinstance(kind, str) or kind not in _TUNING:
        raise UnsupportedSetting(f"{section}.rope_type", kind)
    scaling = {"type": kind, "factor": rope.get("factor")}
    scaling |= {name: rope[name] for name in _TUNING[kind] if rope.get(name) is not None}
    if kind != "linear":
        original = settings.get(ORIGINAL_CONTEXT) or rope.get(ORIGINAL_CONTEXT)  # As Transformers prefers
        scaling["original_context"] = original or settings["max_position_embeddings"]
    if (
        kind == "yarn"
        and "attention_factor" not in scaling
        and rope.get("mscale")
        and rope.get("mscale_all_dim")
    ):
        try:
            amplitudes = [_yarn_amplitude(rope["factor"], rope[key]) for key in ("mscale", "mscale_all_dim")]
        except (KeyError, TypeError):
            raise UnsupportedSetting(section, rope) from None
        scaling["attention_factor"] = amplitudes[0] / amplitudes[1]
    return {**settings, **rope, "rope_scaling": scaling}


def _hf_key(field: str) -> str:
    return ORIGINAL_CONTEXT if field == "original_context" else field


def _yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
