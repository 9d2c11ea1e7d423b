"""Llama, Mistral and Qwen: RMS norms, rotary positions, grouped-query attention and a gated MLP."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.hf_format import HfFormat, UnsupportedSetting
from unified_trainer.models.rope import ORIGINAL_CONTEXT, Rope, RopeScaling, read_hf_rope
from unified_trainer.models.specs import MLP, Architecture, Attention, Block, Embedding, Linear, Norm
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive

_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
}
_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "attention_dropout": (0, None),
}


def llama_format(class_name: str, *options: str, context: int, **defaults: Any) -> HfFormat:
    """Return Llama's format for another class, which also has the fields `options`, under our names."""
    keys = _KEYS | {name: name for name in options}
    return HfFormat(class_name, keys, {"max_position_embeddings": context, **defaults}, _IMPLEMENTED)


class LlamaLikeConfig(DecoderConfig):
    """The base of families that have Llama's tensors. Each says how its `attention` differs."""

    kv_heads: Count = Field(default_factory=lambda known: known.get("heads", 1))
    """Key and value heads, each shared by a group of query heads. By default, `heads`."""
    head_size: Count = Field(default_factory=lambda known: known.get("width", 1) // known.get("heads", 1))
    """By default, `width` over `heads`."""
    ffn_width: Count = Field(default_factory=lambda known: 64 * math.ceil(known.get("width", 1) / 24))
    """The inner size of the feed-forward layer. By default 8/3 of `width`, rounded up to 64s."""
    rope_theta: Positive = 10000.0
    """The base of the rotary position embedding."""
    rope_scaling: RopeScaling | None = None
    sliding_window: Count | None = None
    """How many tokens each one sees, itself included, in `variant: mistral` and in SmolLM3's `nope_layers`.
    Null is all before it."""
    attention_bias: bool = False
    """The four layers of attention have biases. The variants `mistral` and `qwen2` lack this."""
    mlp_bias: bool = False
    """The feed-forward layers have biases. The variants `mistral`, `qwen2` and `qwen3` lack this."""
    norm_eps: Positive = 1e-6
    """Added to the mean square in each norm."""
    tie_embeddings: bool = False
    """The output head uses the embedding's matrix."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        is_derived = "head_size" not in self.model_fields_set
        if is_derived or self.hf_type == "llama":  # Transformers' Llama insists on it.
            self._check_heads_divide()
        if self.heads % self.kv_heads:
            problem = f"is {self.kv_heads}, which does not divide `model.heads`, {self.heads}."
            raise refuse("kv_heads", f"{problem} Set it to a number that does, such as {self.heads} or 1.")
        if self.head_size % 2:
            problem = f"gives heads of size {self.head_size}, but rotary positions need an even size."
            if is_derived:
                raise refuse("width", f"{problem} Set it to {self.width + self.heads}.")
            raise refuse("head_size", f"{problem} Set it to {self.head_size + 1}.")
        return self

    def attention(self, index: int) -> Attention:
        """Return the attention of the block with this index."""
        return Attention(
            "self_attn",
            self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rope=Rope(self.head_size, self.rope_theta, self.rope_scaling),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def architecture(self) -> Architecture:
        norm = partial(Norm, width=self.width, eps=self.norm_eps)
        mlp = MLP("mlp", self.width, self.ffn_width, gated=True, bias=self.mlp_bias)
        return Architecture(
            body_name="model",
            embedding=Embedding("embed_tokens", self.vocab_size, self.width),
            blocks_name="layers",
            blocks=tuple(
                Block(norm("input_layernorm"), self.attention(index), norm("post_attention_layernorm"), mlp)
                for index in range(self.layers)
            ),
            final_norm=norm("norm"),
            head=None if self.tie_embeddings else Linear("lm_head", self.width, self.vocab_size),
            dropout=self.dropout,
        )

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(settings.get("layer_types") or [], list):
            raise UnsupportedSetting("layer_types", settings["layer_types"])
        settings = read_hf_rope({**cls.hf_formats[settings["model_type"]].defaults, **settings})
        return super().fields_from_hf(settings) | {"rope_scaling": settings["rope_scaling"]}

    def to_hf(self) -> dict[str, Any]:
        """Use the older keys for RoPE, which every version of Transformers and mlx-lm reads."""
        scaling = self.rope_scaling.to_hf() if self.rope_scaling else None
        return super().to_hf() | {"hidden_act": "silu", "rope_scaling": scaling}

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        theta, scaling = {"rope_theta": self.rope_theta}, self.to_hf()["rope_scaling"]
        if {"model_type", "sliding_window"}.intersection(changed):
            settings.pop("layer_types", None)  # It follows from these.
        if {"rope_theta", "rope_scaling", "max_position_embeddings"}.intersection(changed):
            settings |= theta | {"rope_scaling": scaling}
            if "rope_parameters" in settings:
                settings["rope_parameters"] = {"rope_type": "default"} | theta | (scaling or {})
            if scaling and ORIGINAL_CONTEXT in scaling and ORIGINAL_CONTEXT in settings:
                settings[ORIGINAL_CONTEXT] = scaling[ORIGINAL_CONTEXT]
        elif settings.get("rope_parameters") and not settings.get("rope_scaling"):
            settings |= theta | ({"rope_scaling": scaling} if scaling else {})
        return settings


class _Variants(DecoderConfig):
    """The models that Transformers has a class for, but that differ from Llama only in options."""

    hf_formats: ClassVar = {
        "llama": llama_format("LlamaForCausalLM", "attention_bias", "mlp_bias", context=2048),
        "mistral": llama_format(
            "MistralForCausalLM", "sliding_window", context=131072, num_key_value_heads=8, sliding_window=4096
        ),
        "qwen2": llama_format("Qwen2ForCausalLM", context=32768, num_key_value_heads=32),
        "qwen3": llama_format(
            "Qwen3ForCausalLM", "attention_bias", context=32768, num_key_value_heads=32, head_dim=128
        ),
    }

    variant: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"
    """Its type in Transformers. `qwen2` adds biases to queries, keys and values, and `qwen3` norms each
    head's queries and keys."""

    @property
    def hf_type(self) -> str:
        return self.variant


class LlamaConfig(LlamaLikeConfig, _Variants):
    type: Literal["llama"] = "llama"
    """The model family."""

    @model_validator(mode="after")
    def _check_variant(self) -> Self:
        """Refuse what the variant's class in Transformers cannot do, so that every run can be exported."""
        for name in ("sliding_window", "attention_bias", "mlp_bias"):
            if getattr(self, name) and name not in self.hf_format.keys:
                raise refuse(name, f"is not a setting of `model.variant: {self.variant}`. Remove it.")
        return self

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            window=self.sliding_window,
            qkv_bias=self.attention_bias or self.variant == "qwen2",
            qk_norm_eps=self.norm_eps if self.variant == "qwen3" else None,
        )

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().fields_from_hf(settings)
        variant, layer_types = settings["model_type"], settings.get("layer_types") or ()
        if "sliding_window" in fields and "full_attention" in layer_types:
            raise UnsupportedSetting("layer_types", layer_types)
        if (
            variant.startswith("qwen")
            and settings.get("use_sliding_window")
            and _has_sliding_layers(settings)
        ):
            raise UnsupportedSetting("use_sliding_window", settings["use_sliding_window"])
        return fields | {"variant": variant}


def _has_sliding_layers(settings: Mapping[str, Any]) -> bool:
    """Return whether a Qwen's window reaches any layer. It applies from `max_window_layers` on."""
    if layer_types := settings.get("layer_types"):
        return "sliding_attention" in layer_types
    first, count = settings.get("max_window_layers", 28), settings.get("num_hidden_layers")
    return not (isinstance(first, int) and isinstance(count, int) and first >= count)
