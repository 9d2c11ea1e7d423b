"""LoRA: a frozen linear layer W computes W x + alpha / rank x B A x, and only A and B train."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from unified_trainer.models.parameter import Parameter, has_dotted_suffix
from unified_trainer.schema.section import FREE, Section, refuse
from unified_trainer.schema.types import Count, Names, Positive, Probability
from unified_trainer.utils.errors import InputError, quoted

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
"""The suffixes of the tensor names of a layer's two LoRA matrices, as in PEFT."""

Layers = Mapping[str, tuple[int, ...]]
"""The linear layers of a model but its head: the shape of each, [out, in], by its name.

Stacked experts are [experts, out, in], and each has factors of its own.
"""


class LoraConfig(Section):
    rank: Count = 8
    """The inner size of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha` / `rank`."""
    dropout: Probability = 0.0
    """Dropout on each adapter's input."""
    targets: Names | None = None
    """The linear layers to adapt, by the ends of their names, such as `q_proj` or `attn.c_proj`. Null is all
    but the head."""
    layers: Count | None = None
    """Adapt only this many blocks, counted from the last. Null is all."""

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if self.targets == ():
            raise refuse("targets", "is empty. Name some layers, or remove it to adapt all.")
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def choose(self, layers: Layers) -> dict[str, tuple[int, ...]]:
        for target in self.targets or ():
            if not any(has_dotted_suffix(name, [target]) for name in layers):
                ends = dict.fromkeys(name.rpartition(".")[2] for name in layers)
                raise InputError(
                    f"`model.lora.targets` has `{target}`, which is no linear layer of the model's blocks. "
                    f"Choose from: {quoted(ends)}."
                )
        named = {
            name: shape for name, shape in layers.items() if has_dotted_suffix(name, self.targets or [name])
        }
        if self.layers is None:
            return named
        blocks = [block for name in layers if (block := block_of(name))]
        stack = list(dict.fromkeys(block for block in blocks if block[0] == blocks[-1][0]))
        chosen = {name: shape for name, shape in named.items() if block_of(name) in stack[-self.layers :]}
        if self.layers > len(stack) or not chosen:
            raise InputError(
                f"`model.lora.layers` is {self.layers}, but the model has {len(stack)} blocks"
                f"{'' if chosen else ', and the last have none of the targets'}. Change it, or remove it."
            )
        return chosen

    def parameters(self, layers: Layers) -> list[Parameter]:
        factors = []
        for name, (*experts, outputs, inputs) in self.choose(layers).items():
            factors.append(factor(name + DOWN, (*experts, self.rank, inputs)))
            factors.append(factor(name + UP, (*experts, outputs, self.rank)))
        return factors

    def describing(self, adapted: Iterable[str], layers: Layers) -> Self:
        """Return the settings with the shortest `targets` and `layers` that choose just `adapted`."""
        adapted = list(adapted)
        blocks = len({block_of(name) for name in adapted})
        ends = [tuple(dict.fromkeys(".".join(name.split(".")[-n:]) for name in adapted)) for n in (1, 2)]
        if set(adapted) <= set(layers):
            for targets, count in itertools.product((None, *ends), (None, blocks)):
                short = self.model_copy(update={"targets": targets, "layers": count})
                if short.choose(layers).keys() == set(adapted):
                    return short
        return self.model_copy(update={"targets": tuple(adapted), "layers": None})

    def merged(self, weight: NDArray[Any], down: NDArray[Any], up: NDArray[Any]) -> NDArray[np.float32]:
        return weight.astype(np.float32) + (self.scale * up.astype(np.float32)) @ down.astype(np.float32)


class Adaptable(Section):
    """The settings of a model that can come from the Hub and take LoRA."""

    revision: Annotated[str, Field(min_length=1)] | None = None
    """A branch, tag or commit of `pretrained` on the Hub."""
    lora: LoraConfig | None = None
    frozen_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], FREE] = "auto"
    """With `lora`, the type in which the base's matrices are kept. `auto` is as they are stored. They are
    computed in `training.precision`."""

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        for name in ("revision", "lora"):
            if getattr(self, name) and not getattr(self, "pretrained", None):
                raise refuse(name, "needs a model to start from. Name one in `model.pretrained`.")
        self._refuse_unused("frozen_dtype", unless=self.lora is not None, needs="`model.lora`")
        return self


class NotAdaptable(Section):
    revision: ClassVar[None] = None
    lora: ClassVar[None] = None
    frozen_dtype: ClassVar[str] = "auto"


def factor(name: str, shape: tuple[int, ...]) -> Parameter:
    """Return A or B. B starts at zero, so the model starts as its base, and A is drawn as in PEFT."""
    if name.endswith(UP):
        return Parameter(name, shape, role="linear")
    bound = 1 / math.sqrt(shape[-1])
    return Parameter(
        name, shape, initializer=lambda random: random.uniform(-bound, bound, shape), role="linear"
    )


def block_of(name: str) -> tuple[str, int] | None:
    """Return the name of a layer's stack of blocks, and its block's number there."""
    found = re.match(r"(.*?)\.(\d+)\.", name)
    return (found[1], int(found[2])) if found else None
