"""Llama: RMS norms, rotary positions, grouped-query attention and a gated feed-forward layer."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from unified_trainer.models.decoder import INIT_STD, DecoderConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.schema.section import Section, refuse
from unified_trainer.schema.types import Count, Positive


class RopeScaling(Section):
    type: Literal["llama3", "linear"] = "llama3"
    """`linear` slows all rotations by `factor`. `llama3` slows only the slow ones."""
    factor: Positive
    """How much longer the context has become."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: a pair that turns fewer times than this over the original context is slowed fully."""
    high_freq_factor: Positive = 4.0
    """One that turns more often than this is left alone."""
    original_context: Count = 8192
    """The context before it was made longer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        tuning = ("low_freq_factor", "high_freq_factor", "original_context")
        self._refuse_unused(*tuning, unless=self.type == "llama3", needs="`type: llama3`")
        if self.high_freq_factor <= self.low_freq_factor:
            raise refuse("high_freq_factor", "is not above `low_freq_factor`. Raise it.")
        return self

    def applied(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
        turns, low = frequencies * self.original_context / (2 * math.pi), self.low_freq_factor
        kept = np.clip((turns - low) / (self.high_freq_factor - low), 0, 1) * (self.type == "llama3")
        return frequencies * (kept + (1 - kept) / self.factor)


class LlamaConfig(DecoderConfig):
    extrapolates: ClassVar = True
    OPTIONS: ClassVar[dict[str, tuple[str, ...]]] = {
        "llama": ("attention_bias", "mlp_bias"),
        "mistral": ("sliding_window",),
        "qwen2": (),
        "qwen3": ("attention_bias",),
    }
    """What Transformers' class of each variant can do, so that every run can be exported."""

    type: Literal["llama"] = "llama"
    """The model family."""
    variant: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"
    """Its type in Transformers. `qwen2` adds biases to queries, keys and values, and `qwen3` norms each
    head's queries and keys."""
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
    """For `mistral`: how many tokens one sees, itself included. Null is all before it."""
    attention_bias: bool = False
    """For `llama` and `qwen3`: the four layers of attention have biases."""
    mlp_bias: bool = False
    """For `llama`: the feed-forward layers have biases."""
    norm_eps: Positive = 1e-6
    """Added to the mean square in each norm."""
    tie_embeddings: bool = False
    """The output head uses the embedding's matrix."""

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or self.variant == "qwen2"

    @property
    def norms_heads(self) -> bool:
        return self.variant == "qwen3"

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_derived = "head_size" not in self.model_fields_set
        if is_derived or self.variant == "llama":
            self._check_heads_divide()
        if self.heads % self.kv_heads:
            problem = f"is {self.kv_heads}, which does not divide `model.heads`, {self.heads}."
            raise refuse("kv_heads", f"{problem} Set it to a number that does, such as {self.heads} or 1.")
        if self.head_size % 2:
            field, even = (
                ("width", self.width + self.heads) if is_derived else ("head_size", self.head_size + 1)
            )
            problem = f"gives heads of size {self.head_size}, but rotary positions need an even size."
            raise refuse(field, f"{problem} Set it to {even}.")
        for name in ("sliding_window", "attention_bias", "mlp_bias"):
            if getattr(self, name) and name not in self.OPTIONS[self.variant]:
                raise refuse(name, f"is not a setting of `model.variant: {self.variant}`. Remove it.")
        return self

    def rope_frequencies(self) -> NDArray[np.float32]:
        """The angle by which each pair of channels turns from one position to the next."""
        plain = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        return (self.rope_scaling.applied(plain) if self.rope_scaling else plain).astype(np.float32)

    def parameters(self) -> list[Parameter]:
        width, ffn = self.width, self.ffn_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def linear(name: str, rows: int, columns: int, bias: bool = False) -> list[Parameter]:
            matrix = Parameter(f"{name}.weight", (rows, columns), std=INIT_STD)
            return [matrix, Parameter(f"{name}.bias", (rows,))] if bias else [matrix]

        def norm(name: str, size: int = width) -> Parameter:
            return Parameter(f"{name}.weight", (size,), mean=1.0)

        parameters = linear("model.embed_tokens", self.vocab_size, width)
        for block in (f"model.layers.{index}" for index in range(self.layers)):
            parameters += [
                norm(f"{block}.input_layernorm"),
                *linear(f"{block}.self_attn.q_proj", queries, width, self.qkv_bias),
                *linear(f"{block}.self_attn.k_proj", keys, width, self.qkv_bias),
                *linear(f"{block}.self_attn.v_proj", keys, width, self.qkv_bias),
                *(norm(f"{block}.self_attn.{one}_norm", self.head_size) for one in "qk" if self.norms_heads),
                *linear(f"{block}.self_attn.o_proj", width, queries, self.attention_bias),
                norm(f"{block}.post_attention_layernorm"),
                *linear(f"{block}.mlp.gate_proj", ffn, width, self.mlp_bias),
                *linear(f"{block}.mlp.up_proj", ffn, width, self.mlp_bias),
                *linear(f"{block}.mlp.down_proj", width, ffn, self.mlp_bias),
            ]
        parameters.append(norm("model.norm"))
        return parameters if self.tie_embeddings else parameters + linear("lm_head", self.vocab_size, width)
