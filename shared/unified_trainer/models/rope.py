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
_LLAMA3_KEYS = {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
_LLAMA3_KEYS["original_context"] = ORIGINAL_CONTEXT


class RopeScaling(Section):
    type: Literal["llama3", "linear"] = "llama3"
    """`linear` slows all rotations by `factor`. `llama3` slows only the slow ones."""
    factor: Positive
    """How much longer the context has become."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: a pair that rotates fewer times than this over the original context is slowed fully."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: a pair that rotates more often than this is left alone."""
    original_context: Count = 8192
    """The context before it was made longer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        tuning = ("low_freq_factor", "high_freq_factor", "original_context")
        self._refuse_unused(*tuning, unless=self.type == "llama3", needs="`type: llama3`")
        if self.high_freq_factor <= self.low_freq_factor:
            raise refuse("high_freq_factor", "is not above `low_freq_factor`. Raise it.")
        return self

    def scale(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.type == "linear":
            return frequencies * (1 / self.factor)
        rotations = frequencies * self.original_context / (2 * math.pi)
        kept = np.clip(
            (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1
        )
        return frequencies * (kept + (1 - kept) / self.factor)

    def to_hf(self) -> dict[str, Any]:
        keys = _LLAMA3_KEYS if self.type == "llama3" else {"factor": "factor"}
        return {"rope_type": self.type} | {key: getattr(self, field) for field, key in keys.items()}


@dataclass(frozen=True)
class Rope:
    """Rotates channels i and i + head size / 2 of each head by an angle that grows with the position."""

    head_size: int
    theta: float
    scaling: RopeScaling | None = None

    def frequencies(self) -> NDArray[np.float32]:
        """Return the angle by which each pair of channels rotates from one position to the next."""
        plain = self.theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        return (self.scaling.scale(plain) if self.scaling else plain).astype(np.float32)


def read_hf_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `config.json` with its RoPE section spread over it, and `rope_scaling` in our terms."""
    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(section) or {}
    if not isinstance(rope, Mapping) or any(isinstance(value, Mapping) for value in rope.values()):
        raise UnsupportedSetting(section, rope)
    scaling: dict[str, Any] | None
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            scaling = None
        case "linear":
            scaling = {"type": "linear", "factor": rope.get("factor")}
        case "llama3":
            scaling = {field: rope[key] for field, key in _LLAMA3_KEYS.items() if key in rope}
            original = settings.get(ORIGINAL_CONTEXT) or rope.get(ORIGINAL_CONTEXT)  # As Transformers prefers
            scaling["original_context"] = original or settings["max_position_embeddings"]
        case other:
            raise UnsupportedSetting(f"{section}.rope_type", other)
    return {**settings, **rope, "rope_scaling": scaling}
