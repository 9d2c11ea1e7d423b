"""Granite: Llama with four multipliers. Granite 4 is read too, where it has no Mamba and no experts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.families.llama import LlamaLikeConfig, llama_format
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.models.specs import MLP, Architecture, Attention, Block
from unified_trainer.schema.types import Positive

_HYBRID = "granitemoehybrid"
_OPTIONS = (
    "attention_bias",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


class _Variants(DecoderConfig):
    hf_formats: ClassVar = {
        "granite": llama_format(
            "GraniteForCausalLM", *_OPTIONS, "mlp_bias", context=2048, attention_multiplier=1
        ),
        _HYBRID: llama_format(
            "GraniteMoeHybridForCausalLM",
            *_OPTIONS,
            context=2048,
            keys={"ffn_width": "shared_intermediate_size"},
            implemented={"num_local_experts": (0,)},
            attention_multiplier=1,
            num_local_experts=8,
            shared_intermediate_size=1024,
        ),
    }

    variant: Literal["granite", "granitemoehybrid"] = "granite"
    """Its type in Transformers. The second is Granite 4's, whose MLP has one matrix for both its inputs."""

    @property
    def hf_type(self) -> str:
        return self.variant


class GraniteConfig(LlamaLikeConfig, _Variants):
    type: Literal["granite"] = "granite"
    """The model family."""
    embedding_multiplier: Positive = 1.0
    """Multiplies the embeddings."""
    attention_multiplier: Positive = Field(default_factory=lambda known: known.get("head_size", 1) ** -0.5)
    """Multiplies attention's scores. By default, one over the root of `head_size`."""
    residual_multiplier: Positive = 1.0
    """Multiplies each output that a block adds to the residual stream."""
    logits_scaling: Positive = 1.0
    """Divides the logits."""
    rotary: bool = True
    """False leaves out the rotary positions, in `variant: granitemoehybrid`."""

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        self._refuse_unused("rotary", unless=self.variant == _HYBRID, needs=f"`model.variant: {_HYBRID}`")
        self._refuse_unused("rope_theta", "rope_scaling", unless=self.rotary, needs="`model.rotary: true`")
        return self

    def attention(self, index: int) -> Attention:
        attention = replace(super().attention(index), scale=self.attention_multiplier)
        return attention if self.rotary else replace(attention, rope=None)

    def block(self, index: int) -> Block:
        block = replace(super().block(index), residual_scale=self.residual_multiplier)
        if self.variant != _HYBRID:
            return block
        names: dict[str, Any] = {"up_name": "input_linear", "down_name": "output_linear"}
        return replace(
            block, ffn=MLP("shared_mlp", self.width, self.ffn_width, gated=True, fused=True, **names)
        )

    def architecture(self) -> Architecture:
        plain = super().architecture()
        embedding = replace(plain.embedding, scale=self.embedding_multiplier)
        return replace(plain, embedding=embedding, logit_scale=1 / self.logits_scaling)

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Leave out `attention_dropout`, which some are published with. Dropout is the run's choice."""
        fields = super().fields_from_hf({**settings, "attention_dropout": 0}) | {
            "variant": settings["model_type"]
        }
        if settings["model_type"] != _HYBRID:
            return fields
        types = settings.get("layer_types")  # Without it, all are Mamba's.
        if not types or any(kind not in ("attention", "full_attention") for kind in types):
            raise UnsupportedSetting("layer_types", types)
        if settings.get("position_embedding_type") == "rope":
            return fields
        return {name: value for name, value in fields.items() if "rope" not in name} | {"rotary": False}

    def to_hf(self) -> dict[str, Any]:
        if self.variant != _HYBRID:
            return super().to_hf()
        return super().to_hf() | {
            "layer_types": ["attention"] * self.layers,
            "position_embedding_type": "rope" if self.rotary else "nope",
            "intermediate_size": self.ffn_width,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,  # Transformers checks that it divides the width, used or not.
        }

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        """Spell the layers' type and the MLP's size as mlx-lm reads them, and as IBM publishes them."""
        keys = ("layer_types", "intermediate_size") if self.variant == _HYBRID else ()
        return super().complete_hf(settings, changed) | {key: self.to_hf()[key] for key in keys}
