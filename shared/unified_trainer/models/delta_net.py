"""Gated DeltaNet: the layer as plain data, and its mathematics on the arrays of any framework.

Per head, with a decay e^g, a rate β and a state S of [value channel, key channel], a step is

    u = β (v - e^g S k)        S' = e^g S + u k^T        y = S' q

Within a chunk, let D[i, j] be the decay from step j to step i, and d that from the chunk's start. With the
steps as rows, the whole chunk is a few matrix products:

    U = (I + before(β K K^T * D))^-1 (β V - β d K S^T)
    Y = d Q S^T + upto(Q K^T * D) U
    S' = d[last] S + U^T (D[last] K)

Every exponent is a sum of g, which is never positive, so no decay is too strong. A reset is a decay to zero.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from unified_trainer.models.chunks import Array, Scan, from_chunks, in_chunks, invert, transposed
from unified_trainer.models.parameter import Parameter
from unified_trainer.models.specs import INIT_STD, Activations, Linear, Norm, parameters_of

CHUNK = 32
L2_EPS = 1e-6
"""Added to the sum of squares by whose root each head's queries and keys are divided."""
_RESET = -1e4
"""A g whose decay is zero."""


@dataclass(frozen=True)
class DeltaNet:
    """A recurrent mixer: a short causal convolution, the gated delta rule, and a gated norm of each head."""

    name: str
    width: int
    _: KW_ONLY
    key_heads: int
    heads: int
    """The heads of values, and of the state. Consecutive ones share a head of queries and keys."""
    key_size: int
    head_size: int
    conv_size: int
    eps: float

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_size
        return keys, keys, self.heads * self.head_size

    def projections(self) -> list[Linear]:
        """Return the projections to queries, keys and values, to the gate, rate and decay, and back."""
        values = self.qkv_sizes[-1]
        sizes = {"qkv": sum(self.qkv_sizes), "z": values, "b": self.heads, "a": self.heads}
        inputs = [Linear(f"in_proj_{name}", self.width, size) for name, size in sizes.items()]
        return [*inputs, Linear("out_proj", values, self.width)]

    def head_norm(self) -> Norm:
        return Norm("norm", self.head_size, self.eps)

    def parameters(self) -> list[Parameter]:
        """Return the parameters. The decays start as Mamba-2's do, so that some heads remember for long."""
        *inputs, output = self.projections()
        shape = (self.heads,)

        def step_bias(random: np.random.RandomState) -> Array:
            return np.log(np.expm1(np.exp(random.uniform(np.log(1e-3), np.log(0.1), shape))))

        return [
            *parameters_of(*inputs),
            Parameter("conv1d.weight", (sum(self.qkv_sizes), 1, self.conv_size), std=10 * INIT_STD, active=0),
            Parameter("A_log", shape, initializer=lambda random: np.log(random.uniform(1, 16, shape))),
            Parameter("dt_bias", shape, initializer=step_bias),
            *parameters_of(self.head_norm(), output),
        ]

    def activations(self) -> Activations:
        qkv, values = sum(self.qkv_sizes), self.qkv_sizes[-1]
        states = values * self.key_size // CHUNK  # One for each chunk of tokens
        return Activations(
            needed=qkv + values,  # The convolution's input, and the gate
            in_fp32=2 * qkv + 7 * values + 2 * states,  # With the recurrence's six inputs and its output
            inputs=values,
            passing=qkv + 2 * values + self.width,
            recurrence=4 * values + 12 * self.heads * CHUNK,
            state=values * self.key_size + qkv * self.conv_size,
        )

    def mixing_flops(self, seq_len: int) -> int:
        """Count three multiply-adds and the decay for each element of the state, and the convolution."""
        return 7 * self.heads * self.head_size * self.key_size + 2 * sum(self.qkv_sizes) * self.conv_size

    def can_share_prefix(self) -> bool:
        return False


@dataclass
class DeltaState:
    """The cache of a `DeltaNet`. None stands for zeros."""

    last_inputs: Array | None = None
    """The convolution's inputs before the next token, as [rows, conv size - 1, channels]."""
    matrix: Array | None = None
    """The state S, as [rows, heads, value channel, key channel]."""


def causal_conv(xp: Any, x: Array, weight: Array, state: DeltaState, reset: Array | None) -> Array:
    """Convolve each channel of [rows, tokens, channels] over time, within documents, and advance the state.

    `weight` is [channels, 1, size], and its last tap is that of the current token.
    """
    tokens, earlier = x.shape[1], weight.shape[-1] - 1
    before = state.last_inputs
    if before is None:
        before = xp.broadcast_to(xp.zeros_like(x[:, :1]), (len(x), earlier, x.shape[2]))
    padded = xp.concatenate([before, x], 1)
    state.last_inputs = padded[:, tokens:]
    y, is_cut = x * weight[:, 0, -1], reset
    for back in range(1, earlier + 1):
        term = padded[:, earlier - back : earlier - back + tokens] * weight[:, 0, earlier - back]
        if is_cut is not None:  # True where a document has started within the last `back` tokens
            term = xp.where(is_cut[..., None], 0, term)
            is_cut = is_cut | xp.concatenate([is_cut[:, :1], is_cut[:, :-1]], 1)
        y = y + term
    return y


def unit_heads(xp: Any, x: Array) -> Array:
    return x / xp.sqrt((x * x).sum(-1)[..., None] + L2_EPS)


def chunked_delta_rule(
    xp: Any, scan: Scan, steps: Array, inputs: Sequence[Array], state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """Return y and the last state. `xp` is the framework's array module, and `steps` its `arange(CHUNK)`.

    `inputs` are q, k and v as [rows, tokens, heads, size], and g and β as [rows, tokens, heads], all of the
    state's type. `reset` is [rows, tokens], and true where a step starts from a zero state.
    """
    q, k, v, g, rate = inputs
    tokens = q.shape[1]
    if reset is not None:
        g = xp.where(reset[..., None], _RESET, g)
    if tokens == 1:  # Generation
        q, k, v = (x[:, 0, :, None] for x in (q, k, v))
        state = state * xp.exp(g[:, 0, :, None, None])
        state = state + transposed(rate[:, 0, :, None, None] * (v - k @ transposed(state))) * k
        return (q @ transposed(state)).swapaxes(1, 2), state
    q, k, v, g, rate = (in_chunks(xp, x, CHUNK) for x in (q, k, v, g[..., None], rate[..., None]))
    upto, before = steps[:, None] >= steps, steps[:, None] > steps
    # Each pair has a sum of its own: a difference of running sums would lose a weak decay after a strong one.
    decay = xp.exp(xp.cumsum(g * before, -2)) * upto
    from_start = xp.exp(xp.cumsum(g, -2))
    solve = invert((k @ transposed(k)) * decay * before * -rate, steps) * transposed(rate)

    def advance(state: Array, chunk: Sequence[Array]) -> tuple[Array, tuple[Array]]:
        q, k, v, solve, scores, from_start, to_end = chunk
        u = solve @ (v - from_start * (k @ transposed(state)))
        y = from_start * (q @ transposed(state)) + scores @ u
        return state * from_start[..., -1:, :] + transposed(u * to_end) @ k, (y,)

    chunks = q, k, v, solve, (q @ transposed(k)) * decay, from_start, transposed(decay[..., -1:, :])
    state, (y,) = scan(advance, state, chunks)
    return from_chunks(y, tokens), state
