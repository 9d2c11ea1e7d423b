"""Llama, Mistral and Qwen: RMS norms, rotary positions, grouped-query attention and a gated MLP."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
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
_OLDER_ROPE_KEYS = ("rope_theta", "rope_local_base_freq", "rope_scaling")
_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "attention_dropout": (0, None),
}


def llama_format(
    class_name: str,
    *options: str,
    context: int,
    keys: Mapping[str, str] = {},
    implemented: Mapping[str, tuple[Any, ...]] = {},
    **defaults: Any,
) -> HfFormat:
    """Return Llama's format for another class, with more `keys`. `options` are keys that have our names."""
    keys = {**_KEYS, **{name: name for name in options}, **keys}
    fixed = {key: values for key, values in _IMPLEMENTED.items() if key not in keys.values()}
    return HfFormat(
        class_name, keys, {"max_position_embeddings": context, **defaults}, {**fixed, **implemented}
    )


def check_block_numbers(field: str, numbers: Collection[int] | None, layers: int) -> None:
    if numbers and max(numbers) >= layers:
        problem = f"has {max(numbers)}, but the blocks are numbered 0 to {layers - 1}."
        raise refuse(field, f"{problem} Remove that number.")


class LlamaLikeConfig(DecoderConfig):
    """The base of families that have Llama's tensors. Each says how its `attention` or `block` differs."""

    norm_kind: ClassVar[Literal["rms", "rms_plus_one"]] = "rms"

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
    """How many tokens each one sees, itself included: in `variant: mistral`, in `qwen3_moe` and in SmolLM3's
    `nope_layers`. Null is all before it."""
    attention_bias: bool = False
    """The four layers of attention have biases. The variants `mistral` and `qwen2` lack this."""
    mlp_bias: bool = False
    """The feed-forward layers have biases. Only SmolLM3 and the variants `llama` and `granite` can."""
    norm_eps: Positive = 1e-6
    """Added to the mean square in each norm."""
    tie_embeddings: bool = False
    """The output head uses the embedding's matrix."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        is_derived = "head_size" not in self.model_fields_set
        if is_derived or self.hf_type in ("llama", "gemma3_text"):  # In these, Transformers insists on it.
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

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        """Refuse what the class in Transformers cannot do, so that every run can be exported."""
        for name in ("sliding_window", "attention_bias", "mlp_bias"):
            if getattr(self, name) and name not in self.hf_format.keys:
                kind = f"variant: {self.hf_type}" if len(self.hf_formats) > 1 else f"type: {self.type}"
                raise refuse(name, f"is not a setting of `model.{kind}`. Remove it.")
        return self

    def norm(self, name: str) -> Norm:
        return Norm(name, self.width, self.norm_eps, self.norm_kind)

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

    def block(self, index: int) -> Block:
        mlp = MLP("mlp", self.width, self.ffn_width, gated=True, bias=self.mlp_bias)
        return Block(
            self.norm("input_layernorm"), self.attention(index), self.norm("post_attention_layernorm"), mlp
        )

    def architecture(self) -> Architecture:
        return Architecture(
            body_name="model",
            embedding=Embedding("embed_tokens", self.vocab_size, self.width),
            blocks_name="layers",
            blocks=tuple(map(self.block, range(self.layers))),
            final_norm=self.norm("norm"),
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

    def rope_parameters(self) -> dict[str, Any]:
        """Return the section in which Transformers 5 keeps what the older keys for RoPE say."""
        scaling = self.rope_scaling.to_hf() if self.rope_scaling else {}
        return {"rope_type": "default", "rope_theta": self.rope_theta} | scaling

    def complete_hf(self, settings: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        own = self.to_hf()
        older = {key: own[key] for key in _OLDER_ROPE_KEYS if key in own}
        if {"model_type", "sliding_window"}.intersection(changed) and "layer_types" not in own:
            settings.pop("layer_types", None)  # It follows from these.
        if {*_OLDER_ROPE_KEYS, "rope_parameters", "max_position_embeddings"}.intersection(changed):
            settings.pop("rope_scaling", None)
            settings |= older
            if "rope_parameters" in settings or "rope_parameters" in own:
                for_images = {
                    key: value
                    for key, value in (settings.get("rope_parameters") or {}).items()
                    if "mrope" in key
                }
                settings["rope_parameters"] = self.rope_parameters() | for_images
            if ORIGINAL_CONTEXT in settings and self.rope_scaling and self.rope_scaling.type != "linear":
                settings[ORIGINAL_CONTEXT] = self.rope_scaling.original_context
        elif settings.get("rope_parameters") and not settings.get("rope_scaling"):
            settings |= {key: value for key, value in older.items() if value}
        return settings | {
            key: own[key] for key in self.hf_format.older_keys if key in own and key not in settings
        }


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

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            window=self.sliding_window,
            qkv_bias=self.attention_bias or self.variant == "qwen2",
            qk_norm=self.norm("qk_norm") if self.variant == "qwen3" else None,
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
