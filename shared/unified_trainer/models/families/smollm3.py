"""SmolLM3: Llama, with no rotary positions (NoPE) in some of its layers."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from unified_trainer.models.families.llama import LlamaLikeConfig, check_block_numbers, llama_format
from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.models.specs import Attention
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import NonNegativeInt, Positive

_NOPE_INTERVAL = 4
_FORMAT = llama_format(
    "SmolLM3ForCausalLM", "sliding_window", "attention_bias", "mlp_bias", context=32768, num_key_value_heads=4
)


class SmolLM3Config(LlamaLikeConfig):
    hf_formats: ClassVar = {"smollm3": _FORMAT}

    type: Literal["smollm3"] = "smollm3"
    """The model family."""
    rope_theta: Positive = 2e6
    """The base of the rotary position embedding."""
    tie_embeddings: bool = True
    """The output head uses the embedding's matrix."""
    nope_layers: tuple[NonNegativeInt, ...] | None = None
    """The blocks without rotary positions, from 0. By default, every fourth: 3, 7 and so on."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_block_numbers("nope_layers", self.nope_layers, self.layers)
        if self.sliding_window and all(map(self._has_rope, range(self.layers))):
            raise refuse(
                "sliding_window", "has no effect without `model.nope_layers`. Name some, or remove it."
            )
        return self

    def _has_rope(self, index: int) -> bool:
        if self.nope_layers is None:
            return (index + 1) % _NOPE_INTERVAL != 0
        return index not in self.nope_layers

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        if self._has_rope(index):
            return attention
        return replace(attention, rope=None, window=self.sliding_window)

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Read `no_rope_layers`, in which 1 means that a layer does have rotary positions."""
        fields = super().fields_from_hf(settings)
        has_rope = settings.get("no_rope_layers")
        interval = settings.get("no_rope_layer_interval", _NOPE_INTERVAL)
        if not isinstance(layers := fields.get("layers"), int):
            return fields  # The schema refuses it.
        if has_rope is None:
            if not (isinstance(interval, int) and interval > 0):
                raise UnsupportedSetting("no_rope_layer_interval", interval)
            nope_layers = list(range(interval - 1, layers, interval))
        elif isinstance(has_rope, list) and len(has_rope) >= layers:
            nope_layers = [index for index in range(layers) if not has_rope[index]]
        else:
            raise UnsupportedSetting("no_rope_layers", has_rope)

        sliding = nope_layers if settings.get("use_sliding_window") and "sliding_window" in fields else []
        if layer_types := settings.get("layer_types"):
            named = [index for index, kind in enumerate(layer_types) if kind != "full_attention"]
            if named and named != sliding:
                raise UnsupportedSetting("layer_types", layer_types)
            sliding = named
        if not sliding:
            fields.pop("sliding_window", None)
        return fields | {"nope_layers": nope_layers}

    def to_hf(self) -> dict[str, Any]:
        layers = [self.attention(index) for index in range(self.layers)]
        return super().to_hf() | {
            "no_rope_layers": [int(layer.rope is not None) for layer in layers],
            "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in layers],
            "use_sliding_window": self.sliding_window is not None,
        }

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        """Spell out what a base may leave to defaults, since those of mlx-lm differ from Transformers'."""
        keys = ("no_rope_layers", "layer_types", "use_sliding_window", "rope_theta")
        return super().complete_hf(settings, changed) | {key: self.to_hf()[key] for key in keys}
