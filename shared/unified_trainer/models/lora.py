"""The settings of LoRA: a frozen linear layer W computes W x + scale x B A x, and only A and B train."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from unified_trainer.models.quantizer import QuantizationConfig
from unified_trainer.schema.section import FREE, Section, refuse
from unified_trainer.schema.types import Count, Names, NonNegativeInt, Positive, Probability, split_names

ALL_LINEAR = "all-linear"


def as_list(given: Any) -> Any:
    """Read an override's text as JSON, which allows any character in a token, or split it at commas."""
    with suppress(TypeError, ValueError):
        if isinstance(parsed := json.loads(given), list | dict):
            return parsed
    return split_names(given)


_Tokens = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    BeforeValidator(as_list, json_schema_input_type=list[str] | str),
]
_Ids = tuple[NonNegativeInt, ...]


class LoraConfig(Section):
    rank: Count = 8
    """The inner size of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha` / `rank`."""
    dropout: Probability = 0.0
    """Dropout on each adapter's input."""
    targets: Names | None = None
    """The linear layers to adapt, by the ends of their names, such as `q_proj` or `attn.c_proj`. Null and
    `all-linear` are all but the head and the experts' routers."""
    layers: Count | None = None
    """Adapt only this many blocks, counted from the last. Null is all."""
    variant: Literal["lora", "rslora", "dora"] = "lora"
    """`rslora` scales by `alpha` over the root of `rank`. `dora` trains each row's length too."""
    rank_pattern: dict[str, Count] = Field(default_factory=dict)
    """Other ranks for some layers. A key is a regular expression for the end of their names."""
    alpha_pattern: dict[str, Positive] = Field(default_factory=dict)
    """Other values of `alpha`, likewise."""
    also_train: Names = Field(default_factory=tuple)
    """Modules or tensors that train whole, by the ends of their names, such as `embed_tokens`, `lm_head` or
    `norm`. A tied head stays tied."""
    train_tokens: Annotated[_Ids | dict[str, _Ids] | None, BeforeValidator(as_list)] = None
    """The ids whose rows of the embeddings and the head train, or a mapping from those layers to ids. With
    null, a new run takes added tokens and [untrained ones](fine-tuning.md#new-and-untrained-tokens)."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.targets == ():
            raise refuse("targets", "is empty. Name some layers, or remove it to adapt all.")
        if self.targets and ALL_LINEAR in self.targets and len(self.targets) > 1:
            raise refuse("targets", f"has `{ALL_LINEAR}` beside other names. Keep it alone, or remove it.")
        for field in ("rank_pattern", "alpha_pattern"):
            for key in getattr(self, field):
                try:
                    matching_keys({key: None}, "")
                except re.error as error:
                    problem = f"has `{key}`, which is no regular expression: {error}."
                    raise refuse(field, f"{problem} Correct it.") from None
        tokens = self.train_tokens
        for ids in tokens.values() if isinstance(tokens, dict) else [tokens or ()]:
            if len(set(ids)) < len(ids):
                raise refuse("train_tokens", "has an id twice. Keep one.")
        return self

    def plain_alpha(self, alpha: float, rank: int) -> float:
        """Return the alpha that gives plain LoRA the scale which `alpha` gives this variant."""
        return alpha * math.sqrt(rank) if self.variant == "rslora" else alpha

    def in_plain_terms(self) -> Self:
        """Return the same adapter with a larger `alpha` in place of `rslora`, if one number can say that."""
        if self.variant != "rslora" or self.rank_pattern or self.alpha_pattern:
            return self
        return self.model_copy(update={"variant": "lora", "alpha": self.plain_alpha(self.alpha, self.rank)})


def matching_keys(pattern: Mapping[str, Any], name: str) -> list[str]:
    """Return the keys of a rank or alpha pattern that apply to a layer, as PEFT matches them."""
    return [key for key in pattern if re.match(rf"(.*\.)?({key})$", name)]


class Adaptable(Section):
    """The settings of a model that can come from the Hub, and take LoRA and new tokens."""

    adapters: ClassVar[str] = "`model.lora`"
    """The fields that give it an adapter, for messages."""

    revision: Annotated[str, Field(min_length=1)] | None = None
    """A branch, tag or commit of `pretrained` on the Hub."""
    add_tokens: _Tokens = Field(default_factory=tuple)
    """Texts that become [tokens of their own](fine-tuning.md#new-and-untrained-tokens), such as `<tool>`."""
    lora: LoraConfig | None = None
    frozen_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], FREE] = "auto"
    """Under an adapter, the type in which the base's dense matrices are kept. `auto` is as they are stored.
    They are computed in `training.precision`."""
    quantization: QuantizationConfig | None = None
    """Under an adapter, [quantize](quantization.md) the linear layers of a dense base as it loads."""

    @property
    def has_adapter(self) -> bool:
        """True if only an adapter trains, and the pretrained model stays frozen as its base."""
        return self.lora is not None

    def without_adapter(self) -> Self:
        """Return the settings of the model into which its adapter has been merged."""
        return self.model_copy(update={"lora": None, "frozen_dtype": "auto", "quantization": None})

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        for name in ("revision", "lora"):
            if getattr(self, name) and not getattr(self, "pretrained", None):
                raise refuse(name, "needs a model to start from. Name one in `model.pretrained`.")
        self._refuse_unused("frozen_dtype", "quantization", unless=self.has_adapter, needs=self.adapters)
        return self


class NotAdaptable(Section):
    revision: ClassVar[None] = None
    add_tokens: ClassVar[tuple[str, ...]] = ()
    lora: ClassVar[None] = None
    has_adapter: ClassVar[bool] = False
    frozen_dtype: ClassVar[str] = "auto"
    quantization: ClassVar[None] = None
