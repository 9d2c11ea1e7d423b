"""RWKV-7, with the names of the official RWKV-LM."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.outline import Outline
from unified_trainer.models.packed import PackedFormat
from unified_trainer.models.rwkv7_specs import ChannelMix, TimeMix, orthogonal_linear
from unified_trainer.models.specs import Architecture, Block, Embedding, Norm
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive, UserPath


def _default_rank(factor: float) -> Callable[[dict[str, Any]], int]:
    return lambda known: max(32, 32 * round(factor * math.sqrt(known.get("width", 1)) / 32))


def _default_head_size(known: dict[str, Any]) -> int:
    return max(1, known.get("width", 1) // known["heads"]) if known.get("heads") else 64


class RWKV7Config(FamilyConfig):
    adapters: ClassVar = "`model.lora` or `model.state_tuning`"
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
    """The size of a head, which divides `width`. By default 64. The kernels take 32, 64 and 128."""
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
    state_tuning: Annotated[bool | UserPath, Field(union_mode="left_to_right")] = False
    """Freeze the pretrained model, and [train each block's initial state](rwkv7-tuning.md). The path of a
    file of states starts from those. `optimizer.learning_rate` then defaults to 0.01."""
    initial_state: bool = False
    """Each block has an initial state among its weights, in the place of zeros. It follows from
    `pretrained`, and `state_tuning` turns it on."""

    @property
    def has_adapter(self) -> bool:
        return super().has_adapter or bool(self.state_tuning)

    def without_adapter(self) -> Self:
        return super().without_adapter().model_copy(update={"state_tuning": False})

    @model_validator(mode="after")
    def _check_state_tuning(self) -> Self:
        if not self.state_tuning:
            return self
        if not self.pretrained:
            raise refuse("state_tuning", "needs a model to start from. Name one in `model.pretrained`.")
        if self.add_tokens and not self.lora:
            raise refuse("add_tokens", "has rows to train, but a state has none. Set `model.lora` too.")
        vars(self)["initial_state"] = True
        return self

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
            initial_state=self.initial_state or bool(self.state_tuning),
        )

    def outline(self) -> Outline:
        blocks = range(self.layers if self.state_tuning else 0)
        return replace(super().outline(), zero_if_absent=tuple(f"blocks.{x}.att.time_state" for x in blocks))

    def adapter_plan(self, packed: Mapping[str, PackedFormat] = {}) -> AdapterPlan | None:
        if not self.state_tuning:
            return super().adapter_plan(packed)
        outline = self.outline()
        plan = super().adapter_plan(packed) if self.lora else None
        plan = plan or AdapterPlan(outline, layers={}, whole=(), rows={}, packed=packed)
        return replace(plan, whole=tuple(dict.fromkeys([*plan.whole, *outline.zero_if_absent])))

    def quantized_format(self, dtype: str) -> PackedFormat:
        """Return the format for bf16, the type of published files, since a wider copy is the same base."""
        return super().quantized_format("bfloat16")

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
