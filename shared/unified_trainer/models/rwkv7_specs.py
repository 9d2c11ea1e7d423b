"""RWKV-7's two layers as plain data, with the initial values and optimizer groups of the official RWKV-LM."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unified_trainer.models.parameter import Initializer, Parameter
from unified_trainer.models.specs import Activations, Linear, Norm, parameters_of
from unified_trainer.models.wkv7 import CHUNK

_SHIFT_POWERS = {"x_r": 0.2, "x_w": 0.9, "x_k": 0.7, "x_v": 0.7, "x_a": 0.9, "x_g": 0.2}


@dataclass(frozen=True)
class TimeMix:
    """The recurrent mixer of block `index` of `layers`. The first hands its values on to all others."""

    name: str
    width: int
    _: KW_ONLY
    index: int
    layers: int
    head_size: int
    decay_rank: int
    a_rank: int
    v_rank: int
    g_rank: int
    group_norm_eps: float
    initial_state: bool = False
    """Whether it has the parameter `time_state`, as [heads, value channel, key channel]."""

    def parameters(self) -> list[Parameter]:
        width = self.width
        shallowness, depth = 1 - self.index / self.layers, self.index / max(1, self.layers - 1)

        def zigzag(channel: np.ndarray) -> np.ndarray:
            within_head = 2 * (channel % self.head_size) / (self.head_size - 1) - 1
            return within_head * np.abs(within_head)

        def decay(channel: np.ndarray) -> np.ndarray:
            return -5.5 + 6 * (channel / (width - 1)) ** (1 + depth**0.3) + 2.5 * zigzag(channel)

        norm = Norm("ln_x", width, self.group_norm_eps, "layer", ((self.index + 1) / self.layers) ** 0.7)
        return [
            *(_shift(name, width, power * shallowness) for name, power in _SHIFT_POWERS.items()),
            *parameters_of(
                orthogonal_linear("receptance", width, width, gain=1),
                orthogonal_linear("key", width, width, gain=0.1),
                orthogonal_linear("value", width, width, gain=1),
            ),
            _vector("w0", width, decay, rate_factor=2),
            *_low_rank("w", width, self.decay_rank),
            _vector("a0", width, lambda channel: -0.19 + 0.3 * zigzag(channel) + 0.4 * _slope(channel)),
            *_low_rank("a", width, self.a_rank),
            *(self.value_blend() if self.index else []),
            *_low_rank("g", width, self.g_rank),
            _vector("k_k", width, lambda channel: 0.71 - 0.1 * _slope(channel)),
            _vector("k_a", width, lambda channel: 1.02),
            Parameter("r_k", (width // self.head_size, self.head_size), mean=-0.04, no_decay=True),
            *([self.time_state()] if self.initial_state else []),
            *parameters_of(norm, Linear("output", width, width, std=0)),
        ]

    def time_state(self) -> Parameter:
        size = self.head_size
        return Parameter("time_state", (self.width // size, size, size), no_decay=True)

    def value_blend(self) -> list[Parameter]:
        """Return the parameters that blend a block's values with the first block's."""
        bias = _vector("v0", self.width, lambda channel: 0.73 - 0.4 * _slope(channel))
        return [bias, *_low_rank("v", self.width, self.v_rank)]

    def activations(self) -> Activations:
        width = self.width
        states = width * self.head_size // CHUNK  # One for each chunk of tokens
        return Activations(
            needed=3 * width,  # The projections r, k and v
            in_fp32=5 * width + states,  # Four low-rank products, and the recurrence's output
            inputs=4 * width,  # Three mixes of a token with the one before, and the result
            unfused=8 * width,  # Three more mixes, and the recurrence's five other inputs
            passing=8 * width,
            recurrence=16 * width + states,
            state=width * (self.head_size + 2),  # With the last token's input to it and to the channel mix
        )

    def mixing_flops(self, seq_len: int) -> int:
        return 8 * self.width * self.head_size  # Four multiply-adds for each element of the state

    def can_share_prefix(self) -> bool:
        return False


@dataclass(frozen=True)
class ChannelMix:
    """The feed-forward layer of block `index` of `layers`: a token shift, and an MLP with a squared ReLU."""

    name: str
    width: int
    inner_width: int
    index: int
    layers: int
    head_size: int
    """The time mix's head size. Both layers use the same kernels."""

    def parameters(self) -> list[Parameter]:
        key = orthogonal_linear("key", self.width, self.inner_width, gain=1)
        value = Linear("value", self.inner_width, self.width, std=0)
        return [_shift("x_k", self.width, (1 - self.index / self.layers) ** 4), *parameters_of(key, value)]

    def activations(self) -> Activations:
        inner = self.inner_width
        return Activations(needed=inner, inputs=self.width, unfused=inner, passing=2 * self.width + inner)


def orthogonal_linear(name: str, inputs: int, outputs: int, gain: float) -> Linear:
    return Linear(name, inputs, outputs, initializer=_orthogonal((outputs, inputs), gain))


def _vector(
    name: str, width: int, values: Callable[[np.ndarray], ArrayLike], rate_factor: float = 1
) -> Parameter:
    """Return a parameter whose initial values are a function of the channels' indices."""
    vector = Parameter(name, (1, 1, width), no_decay=True, rate_factor=rate_factor)
    return replace(vector, initializer=lambda _: values(np.arange(width)))


def _slope(channel: np.ndarray) -> np.ndarray:
    return channel / (len(channel) - 1) - 0.5


def _shift(name: str, width: int, power: float) -> Parameter:
    return _vector(name, width, lambda channel: 1 - (channel / width) ** power)


def _low_rank(name: str, width: int, rank: int) -> list[Parameter]:
    """Return two factors. They multiply from the right, so they are [in, out]."""
    up = _orthogonal((rank, width), 0.1 * math.sqrt(max(1, rank / width)))
    return [
        Parameter(f"{name}1", (width, rank), no_decay=True),
        Parameter(f"{name}2", (rank, width), initializer=up, no_decay=True),
    ]


def _orthogonal(shape: tuple[int, int], gain: float) -> Initializer:
    def initialize(random: np.random.RandomState) -> ArrayLike:
        q = orthonormal_columns(random.normal(size=(max(shape), min(shape))))
        q *= gain
        return q if shape[0] >= shape[1] else q.T

    return initialize


def orthonormal_columns(normal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return Q of the one QR decomposition of a random matrix in which R has a positive diagonal."""
    rows, columns = normal.shape
    if rows >= 2 * columns:  # It is well conditioned then, and Cholesky's way is several times as fast.
        return normal @ np.linalg.inv(np.linalg.cholesky(normal.T @ normal)).T
    q, r = np.linalg.qr(normal)
    return q * np.sign(np.diag(r))
