"""RWKV-7, with the names, initial values and optimizer groups of the official RWKV-LM."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from unified_trainer.models.base import LanguageModelConfig
from unified_trainer.models.lora import NotAdaptable
from unified_trainer.models.parameter import Initializer, Parameter
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive


def _rank(factor: float) -> Callable[[dict[str, Any]], int]:
    return lambda known: max(32, 32 * round(factor * math.sqrt(known.get("width", 1)) / 32))


def _head_size(known: dict[str, Any]) -> int:
    return max(1, known.get("width", 1) // known["heads"]) if known.get("heads") else 64


class RWKV7Config(NotAdaptable, LanguageModelConfig):
    context_length: ClassVar[None] = None
    """Its state has no limit."""

    type: Literal["rwkv7"] = "rwkv7"
    """The model family."""
    heads: Count | None = Field(default=None, exclude=True)
    """Another way to give `head_size`: `width` over this."""
    head_size: Count = Field(default_factory=_head_size)
    """It divides `width`. By default 64. torch has kernels for 32, 64 and 128."""
    vocab_size: Count = Field(default_factory=lambda: 256)
    """The number of token ids. By default, the tokenizer's."""
    ffn_width: Count = Field(default_factory=lambda known: 4 * known.get("width", 1))
    """The inner size of the feed-forward layer. By default, 4 x `width`."""
    decay_low_rank: Count = Field(default_factory=_rank(2.5))
    """The rank of the decay's projection. By default 2.5 x the root of `width`, rounded to 32s."""
    a_low_rank: Count = Field(default_factory=_rank(2.5))
    """That of the in-context learning rate. By default, likewise."""
    v_low_rank: Count = Field(default_factory=_rank(1.7))
    """That of the blend with the first layer's values. By default, likewise with 1.7."""
    g_low_rank: Count = Field(default_factory=_rank(5))
    """That of the output gate. By default, likewise with 5."""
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

    def parameters(self) -> list[Parameter]:
        """In the order of the forward pass. The first layer has no use for `v0`, `v1` and `v2`."""
        shape = (self.vocab_size, self.width)
        head_gain = 0.5 * math.sqrt(max(1, self.vocab_size / self.width))
        parameters = [
            Parameter("emb.weight", shape, initializer=lambda random: random.uniform(-1e-4, 1e-4, shape)),
            *self._norm("blocks.0.ln0"),
        ]
        for layer in range(self.layers):
            parameters += [
                *self._norm(f"blocks.{layer}.ln1"),
                *self._time_mix(layer),
                *self._norm(f"blocks.{layer}.ln2"),
                self._shift(f"blocks.{layer}.ffn.x_k", (1 - layer / self.layers) ** 4),
                _matrix(f"blocks.{layer}.ffn.key.weight", (self.ffn_width, self.width), 1),
                Parameter(f"blocks.{layer}.ffn.value.weight", (self.width, self.ffn_width)),
            ]
        return [*parameters, *self._norm("ln_out"), _matrix("head.weight", shape, head_gain)]

    def value_blend(self, layer: int) -> list[Parameter]:
        """Official files have these for the first layer too."""
        name = f"blocks.{layer}.att.v"
        bias = self._vector(f"{name}0", lambda n: 0.73 - 0.4 * self._slope(n))
        return [bias, *self._low_rank(name, self.v_low_rank)]

    def _time_mix(self, layer: int) -> list[Parameter]:
        att, width, square = f"blocks.{layer}.att", self.width, (self.width, self.width)
        shallow, deep = 1 - layer / self.layers, layer / max(1, self.layers - 1)
        powers = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}

        def zigzag(n: NDArray[Any]) -> NDArray[Any]:
            within_head = 2 * (n % self.head_size) / (self.head_size - 1) - 1
            return within_head * np.abs(within_head)

        def decay(n: NDArray[Any]) -> NDArray[Any]:
            return -5.5 + 6 * (n / (width - 1)) ** (1 + deep**0.3) + 2.5 * zigzag(n)

        return [
            *(self._shift(f"{att}.x_{name}", power * shallow) for name, power in powers.items()),
            _matrix(f"{att}.receptance.weight", square, 1),
            _matrix(f"{att}.key.weight", square, 0.1),
            _matrix(f"{att}.value.weight", square, 1),
            self._vector(f"{att}.w0", decay, rate_factor=2),
            *self._low_rank(f"{att}.w", self.decay_low_rank),
            self._vector(f"{att}.a0", lambda n: -0.19 + 0.3 * zigzag(n) + 0.4 * self._slope(n)),
            *self._low_rank(f"{att}.a", self.a_low_rank),
            *(self.value_blend(layer) if layer else []),
            *self._low_rank(f"{att}.g", self.g_low_rank),
            self._vector(f"{att}.k_k", lambda n: 0.71 - 0.1 * self._slope(n)),
            self._vector(f"{att}.k_a", lambda n: 1.02),
            Parameter(f"{att}.r_k", (width // self.head_size, self.head_size), mean=-0.04, spared=True),
            *self._norm(f"{att}.ln_x", ((layer + 1) / self.layers) ** 0.7),
            Parameter(f"{att}.output.weight", square),
        ]

    def _slope(self, n: NDArray[Any]) -> NDArray[Any]:
        return n / (self.width - 1) - 0.5

    def _norm(self, name: str, scale: float = 1.0) -> list[Parameter]:
        return [
            Parameter(f"{name}.weight", (self.width,), mean=scale),
            Parameter(f"{name}.bias", (self.width,)),
        ]

    def _vector(
        self, name: str, of_channel: Callable[[NDArray[Any]], ArrayLike], rate_factor: float = 1
    ) -> Parameter:
        def initializer(_: object) -> ArrayLike:
            return of_channel(np.arange(self.width))

        return Parameter(
            name, (1, 1, self.width), initializer=initializer, spared=True, rate_factor=rate_factor
        )

    def _shift(self, name: str, power: float) -> Parameter:
        return self._vector(name, lambda n: 1 - (n / self.width) ** power)

    def _low_rank(self, name: str, rank: int) -> list[Parameter]:
        """The factors multiply from the right, so they are [in, out]."""
        up = _orthogonal((rank, self.width), 0.1 * math.sqrt(max(1, rank / self.width)))
        return [
            Parameter(f"{name}1", (self.width, rank), spared=True),
            Parameter(f"{name}2", (rank, self.width), initializer=up, spared=True),
        ]


def _matrix(name: str, shape: tuple[int, int], gain: float) -> Parameter:
    return Parameter(name, shape, initializer=_orthogonal(shape, gain))


def _orthogonal(shape: tuple[int, int], gain: float) -> Initializer:
    def draw(random: np.random.RandomState) -> ArrayLike:
        q, r = np.linalg.qr(random.normal(size=(max(shape), min(shape))))
        q *= gain * np.sign(np.diag(r))  # With these signs, the factors are unique.
        return q if shape[0] >= shape[1] else q.T

    return draw
