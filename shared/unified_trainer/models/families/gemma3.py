"""Gemma 3: norms before and after each layer, a GELU gate, and a window in five blocks of six."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.families.hybrid import FULL, HybridConfig
from unified_trainer.models.families.llama import llama_format
from unified_trainer.models.hf_format import HfFormat, UnsupportedSetting, Wrapper
from unified_trainer.models.rope import Rope, read_hf_rope
from unified_trainer.models.specs import MLP, Architecture, Attention, Block
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive

SLIDING = "sliding_attention"
_GELU = "gelu_pytorch_tanh"
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
"""The published configs of images and text leave out what equals these."""


def gemma_format(
    class_name: str, keys: Mapping[str, str], implemented: Mapping[str, tuple[Any, ...]], **defaults: Any
) -> HfFormat:
    keys = {"local_rope_theta": "rope_local_base_freq", "logit_cap": "final_logit_softcapping", **keys}
    implemented = {"hidden_activation": (_GELU,), "hidden_act": (_GELU, None), **implemented}
    options = "attention_bias", "sliding_window"
    plain = llama_format(class_name, *options, context=131072, keys=keys, implemented=implemented)
    return replace(plain, defaults={**plain.defaults, **_DEFAULTS, **defaults})


class GemmaConfig(HybridConfig):
    """What Gemma 3 and Gemma 4 share."""

    full_interval: ClassVar = 6

    sliding_window: Count = 512
    """How many tokens each one sees, itself included, outside `full_layers`."""
    rope_theta: Positive = 1e6
    """The base of the rotary position embedding in `full_layers`. Only those follow `rope_scaling`."""
    local_rope_theta: Positive = 10000.0
    """Its base in the blocks with a window."""
    tie_embeddings: bool = True
    """The output head uses the embedding's matrix."""
    logit_cap: Positive | None = None
    """Keep the logits within this bound, by a tanh."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_scaling and not self.rope_scaling.truncate:
            raise refuse("rope_scaling.truncate", "is false, which Transformers' Gemma ignores. Remove it.")
        return self

    def attention(self, index: int) -> Attention:
        attention = replace(super().attention(index), qk_norm=self.norm("qk_norm"))
        if self.is_full(index):
            return attention
        return replace(
            attention, window=self.sliding_window, rope=Rope(self.head_size, self.local_rope_theta)
        )

    def block(self, index: int) -> Block:
        return replace(
            super().block(index),
            mixer_output_norm=self.norm("post_attention_layernorm"),
            ffn_norm=self.norm("pre_feedforward_layernorm"),
            ffn=MLP("mlp", self.width, self.mlp_width(index), gated=True, activation="gelu"),
            ffn_output_norm=self.norm("post_feedforward_layernorm"),
        )

    def mlp_width(self, index: int) -> int:
        return self.ffn_width

    def architecture(self) -> Architecture:
        plain = super().architecture()
        return replace(
            plain, embedding=replace(plain.embedding, scale=self.width**0.5), logit_cap=self.logit_cap
        )

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Read RoPE, which has a section for each type of layer, or older keys that lie over them."""
        full, local = rope_sections(settings)
        if read_hf_rope({"rope_parameters": local, "max_position_embeddings": 1})["rope_scaling"]:
            raise UnsupportedSetting(f"rope_parameters.{SLIDING}", local)
        if "rope_theta" in local:
            settings = {**settings, "rope_local_base_freq": local["rope_theta"]}
        return super().fields_from_hf({**settings, "rope_parameters": full, "rope_scaling": None})

    def rope_parameters(self) -> dict[str, Any]:
        return {
            FULL: super().rope_parameters(),
            SLIDING: {"rope_type": "default", "rope_theta": self.local_rope_theta},
        }

    def to_hf(self) -> dict[str, Any]:
        settings = super().to_hf() | {"hidden_activation": _GELU}
        del settings["hidden_act"]
        return settings


def rope_sections(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings of RoPE in the blocks with full attention, and in the others."""
    sections, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    try:
        if sections.keys() <= {FULL, SLIDING}:
            return {**(sections.get(FULL) or {}), **scaling}, {**(sections.get(SLIDING) or {})}
    except (AttributeError, TypeError):
        pass
    raise UnsupportedSetting("rope_parameters" if sections else "rope_scaling", sections or scaling)


_FORMAT = gemma_format(
    "Gemma3ForCausalLM",
    {"query_scale": "query_pre_attn_scalar"},
    {"attn_logit_softcapping": (None,), "use_bidirectional_attention": (False, None)},
    vocab_size=262208,
    num_hidden_layers=26,
    query_pre_attn_scalar=256,
    sliding_window=4096,
)
_WRAPPER = Wrapper(
    "gemma3", "language_model.model.", "language_model.lm_head.", ignored=("final_logit_softcapping",)
)


class Gemma3Config(GemmaConfig):
    hf_formats: ClassVar = {
        "gemma3_text": replace(_FORMAT, wrapper=_WRAPPER, older_keys=("sliding_window_pattern",))
    }
    norm_kind: ClassVar = "rms_plus_one"
    interval_key: ClassVar = "sliding_window_pattern"

    type: Literal["gemma3"] = "gemma3"
    """The model family."""
    query_scale: Count = Field(default_factory=lambda known: known.get("head_size", 1))
    """Attention's scores are divided by the root of this. By default, `head_size`."""

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.query_scale**-0.5)
