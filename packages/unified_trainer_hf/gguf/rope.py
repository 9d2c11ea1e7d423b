"""Rotary positions as llama.cpp has them: linear scaling, one form of YaRN, or a divisor for each pair."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from unified_trainer.models.packed import dense
from unified_trainer.models.rope import Rope, RopeScaling
from unified_trainer_hf.gguf.settings import Settings, Unwritable, not_computed

DIVISORS = "rope_freqs.weight"
SOURCE_OF_DIVISORS = "unified_trainer.rope_scaling"
"""A key of our own with the scaling that gave the divisors, since it cannot be recovered from them."""
_NO_ROTATION = 1e30
"""The divisor of a pair that does not rotate."""
_TYPE, _FACTOR, _AMPLITUDE = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL = "rope.scaling.original_context_length"


class StoredRope(NamedTuple):
    settings: dict[str, Any]
    divisors: NDArray[np.float32] | None
    source: RopeScaling | None
    """The scaling that went into the divisors."""


def stored_rope(rope: Rope, *, takes_divisors: bool, has_local: bool) -> StoredRope:
    """Return `rope` in llama.cpp's terms. With `has_local`, other blocks must stay unscaled."""
    scaling, native = rope.scaling, _native(rope)
    if scaling and not native and not takes_divisors:
        raise _refusal(scaling)
    settings: dict[str, Any] = {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.size}
    if native:
        settings |= {_TYPE: native.type, _FACTOR: float(native.factor)}
        if native.type == "yarn":
            settings[_ORIGINAL] = native.original_context
    by_settings = Rope(rope.size, rope.theta, native)
    if rope.amplitude != by_settings.amplitude:
        if has_local:
            raise Unwritable("rope_scaling", "would apply its `attention_factor` in every block")
        settings[_AMPLITUDE] = rope.amplitude / by_settings.amplitude
    divisors = _divisors(by_settings, rope) if takes_divisors else None
    return StoredRope(settings, divisors, None if native else scaling)


def _native(rope: Rope) -> RopeScaling | None:
    """Return the scaling that llama.cpp computes by itself, if that has the frequencies of `rope`."""
    if (scaling := rope.scaling) is None or scaling.type == "llama3":
        return None
    if scaling.type == "linear":
        return scaling
    usual = RopeScaling(type="yarn", factor=scaling.factor, original_context=scaling.original_context)
    return usual if np.array_equal(replace(rope, scaling=usual).frequencies(), rope.frequencies()) else None


def _refusal(scaling: RopeScaling) -> Unwritable:
    if scaling.type == "llama3":
        return Unwritable("rope_scaling.type", "has only `linear` and `yarn` for this family")
    if not scaling.truncate:
        return Unwritable("rope_scaling.truncate", "always has true")
    field = "beta_slow" if scaling.beta_fast == 32 else "beta_fast"
    return Unwritable(f"rope_scaling.{field}", "always has `beta_fast` 32 and `beta_slow` 1")


def _divisors(before: Rope, after: Rope) -> NDArray[np.float32]:
    wanted = after.frequencies()
    return np.divide(before.frequencies(), wanted, out=np.full_like(wanted, _NO_ROTATION), where=wanted > 0)


def read_rope(settings: Settings, size: int, *, takes_divisors: bool, has_local: bool) -> Rope:
    """Return what llama.cpp computes in heads that rotate `size` channels."""
    settings.expect("rope.dimension_count", size)
    if not (theta := settings.number("rope.freq_base", 10000.0)) > 1:
        raise settings.damaged("rope.freq_base")
    rope = Rope(size, theta, _read_scaling(settings))
    amplitude = rope.amplitude * settings.number(_AMPLITUDE, 1.0)
    if amplitude != rope.amplitude and (has_local or not amplitude):
        raise settings.not_computed(_AMPLITUDE)
    if takes_divisors and DIVISORS in settings.file.tensors:
        rope = _with_divisors(rope, settings)
    if np.isclose(amplitude, rope.amplitude, rtol=1e-6, atol=0):
        return rope
    if not rope.scaling or rope.scaling.type != "yarn":
        raise settings.not_computed(_AMPLITUDE)
    shortest = float(f"{amplitude:.7g}")
    return replace(rope, scaling=rope.scaling.model_copy(update={"attention_factor": shortest}))


def _read_scaling(settings: Settings) -> RopeScaling | None:
    settings.expect(_TYPE, "linear", "yarn", "none")
    kind = settings.raw(_TYPE, "linear")
    factor = settings.number(_FACTOR, settings.number("rope.scale_linear", 0.0))
    original = settings.size(_ORIGINAL, 0) or settings.size("context_length")
    if kind == "none" or factor in (0, 1):
        return None
    if kind == "linear":
        return RopeScaling(type="linear", factor=factor)
    return RopeScaling(type="yarn", factor=factor, original_context=original)


def _with_divisors(rope: Rope, settings: Settings) -> Rope:
    """Return the rotary positions whose frequencies are those of `rope` over the file's divisors."""
    file = settings.file
    if file.tensors[DIVISORS].shape == (rope.size // 2,):
        divisors = dense(file.tensors[DIVISORS].read()).astype(np.float32)
        rotating = divisors[divisors < _NO_ROTATION / 2]
        scalings = [rope.scaling]
        with suppress(ValidationError):
            scalings.append(RopeScaling.model_validate_json(str(file.metadata.get(SOURCE_OF_DIVISORS))))
        with suppress(ValueError):  # Every published Llama 3 has the defaults, but for the factor.
            scalings.append(RopeScaling(type="llama3", factor=round(float(rotating.max()), 4)))
        for scaling in scalings:
            found = replace(rope, scaling=scaling, rotating=len(rotating) / len(divisors))
            if np.allclose(_divisors(rope, found), divisors, rtol=1e-4, atol=0):  # Others work in fp32.
                return found
    raise not_computed(file, f"a scaling of the rotary positions, in `{DIVISORS}`")
