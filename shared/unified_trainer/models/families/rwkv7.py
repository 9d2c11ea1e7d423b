"""RWKV-7, with the names of the official RWKV-LM."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.lora import NotAdaptable
from unified_trainer.models.rwkv7_specs import ChannelMix, TimeMix, orthogonal_linear
from unified_trainer.models.specs import Architecture, Block, Embedding, Norm
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive


def _default_rank(factor: float) -> Callable[[dict[str, Any]], int]:
    return lambda known: max(32, 32 * round(factor * math.sqrt(known.get("width", 1)) / 32))


def _default_head_size(known: dict[str, Any]) -> int:
    return max(1, known.get("width", 1) // known["heads"]) if known.get("heads") else 64


class RWKV7Config(NotAdaptable, FamilyConfig):
    export_format: ClassVar = "rwkv"
    own_tokenizer: ClassVar = "rwkv_world"
    fp16_problem: ClassVar = "whose range RWKV-7's projections can exceed"
    context_length: ClassVar[None] = None
    """Its state has no limit."""

    type: Literal["rwkv7"] = "rwkv7"
    """The model family."""
    heads: Count | None = Field(default=None, exclude=True)
    """Another way to give `head_size`: `width` over this."""
    head_size: Count = Field(default_factory=_default_head_size)
    """The size of a head, which divides `width`. By default 64. torch has kernels for 32, 64 and 128."""
    vocab_size: Count = Field(default_factory=lambda: 256)
    """The number of token ids. By default, the tokenizer's."""
    ffn_width: Count = Field(default_factory=lambda known: 4 * known.get("width", 1))
    """The inner size of the feed-forward layer. By default, 4 x `width`."""
    decay_low_rank: Count = Field(default_factory=_default_rank(2.5))
    """The rank of the decay's projection. By default 2.5 x the root of `width`, rounded to 32s."""
    a_low_rank: Count = Field(default_factory=_default_rank(2.5))
    """The rank of the in-context learning rate. By default, likewise."""
    v_low_rank: Count = Field(default_factory=_default_rank(1.7))
    """The rank of the blend with the first layer's values. By default, likewise with 1.7."""
    g_low_rank: Count = Field(default_factory=_default_rank(5))
    """The rank of the output gate. By default, likewise with 5."""
    norm_eps: Positive = 1e-5
    """Added to the variance in each layer norm."""
    group_norm_eps: Positive = 64e-5
    """Added to the variance in the norm of each head's output, whatever the head size."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        size = self.head_size
        if self.heads and self.heads * size != self.width:
            problem = (
                f"is {self.heads}, but so many heads of size {size} are not `model.width`, {self.width}."
            )
            raise refuse("heads", f"{problem} Change it, or set it to null and give `model.head_size`.")
        if self.width % size:
            problem = f"is {size}, which does not divide `model.width`, {self.width}."
            raise refuse(
                "head_size", f"{problem} Change it, or set the width to {self.width + -self.width % size}."
            )
        if size == 1:
            raise refuse("head_size", "is 1, and a norm over one channel leaves nothing. Set it to 32 or 64.")
        return self

    def time_mix(self, index: int) -> TimeMix:
        return TimeMix(
            "att",
            self.width,
            index=index,
            layers=self.layers,
            head_size=self.head_size,
            decay_rank=self.decay_low_rank,
            a_rank=self.a_low_rank,
            v_rank=self.v_low_rank,
            g_rank=self.g_low_rank,
            group_norm_eps=self.group_norm_eps,
        )

    def architecture(self) -> Architecture:
        norm = partial(Norm, width=self.width, eps=self.norm_eps, kind="layer")
        shape = (self.vocab_size, self.width)
        head_gain = 0.5 * math.sqrt(max(1, self.vocab_size / self.width))
        blocks = []
        for index in range(self.layers):
            channel_mix = ChannelMix("ffn", self.width, self.ffn_width, index, self.layers, self.head_size)
            embedding_norm = None if index else norm("ln0")
            blocks.append(Block(norm("ln1"), self.time_mix(index), norm("ln2"), channel_mix, embedding_norm))
        return Architecture(
            body_name="",
            embedding=Embedding("emb", *shape, initializer=lambda random: random.uniform(-1e-4, 1e-4, shape)),
            blocks_name="blocks",
            blocks=tuple(blocks),
            final_norm=norm("ln_out"),
            head=orthogonal_linear("head", self.width, self.vocab_size, head_gain),
            dropout=self.dropout,
        )

    def unused_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the tensors that official files have for the first block, which has no use for them."""
        return {f"blocks.0.att.{unused.name}": unused.shape for unused in self.time_mix(0).value_blend()}
