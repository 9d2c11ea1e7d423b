"""RWKV-7's two layers through the kernels for a CPU. They read the parameters of any backend's module.

The six projections stay the modules' own, so they may have adapters or be quantized.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unified_trainer.kernels.operators import Array, Arrays, Kernels, Result, like
from unified_trainer.kernels.wkv7 import saved_states
from unified_trainer.models.lookback import Lookback

_BLENDS, _PRODUCTS, _STRIP = 3, 4, 32
_NONE, _TANH, _SIGMOID = range(3)
"""The constants of `rwkv7_mix.cpp`."""
_CHUNK = 32
"""That of `rwkv7_heads.cpp`."""
_LOW_RANK = (("w", _TANH), ("a", _NONE), ("g", _SIGMOID), ("v", _NONE))
"""The letter in each product's names, and its activation. The first layer lacks the last product."""
_FIRST_PRODUCT = 4 + _BLENDS
"""Its place among the inputs of `Mix`."""


class Mix:
    """Takes the resets and the `Arrays` of `rwkv7_mix.cpp`, and gives its `Outputs`."""

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        x: Array = inputs[1]
        ratios, ranks = inputs[4:_FIRST_PRODUCT], self._ranks(inputs)
        results = [None if ratio is None else Result(x.shape, kernels.dtype) for ratio in ratios]
        results += [like(x) if rank else None for rank in ranks]
        results += [Result((*x.shape[:2], rank), x.dtype) if rank else None for rank in ranks]
        arrays = kernels.launch("mix_forward", self._constants(inputs), inputs, results)
        return arrays[:-_PRODUCTS], [*inputs, *arrays[-_PRODUCTS:]]

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        inputs = saved[:-_PRODUCTS]
        results = [like(x) for x in inputs]
        for ratio in range(_FIRST_PRODUCT, len(inputs), 3):
            for factor in (ratio + 1, ratio + 2):
                results[factor] = results[factor] if wanted[factor] else None
        arrays = [*saved, *upstream]
        return [None, *kernels.launch("mix_backward", self._constants(inputs), arrays, results[1:])]

    @staticmethod
    def _ranks(inputs: Arrays) -> list[int]:
        return [0 if up is None else len(up) for up in inputs[_FIRST_PRODUCT + 2 :: 3]]

    def _constants(self, inputs: Any) -> list[int]:
        kinds = zip(self._ranks(inputs), (activation for _, activation in _LOW_RANK), strict=True)
        return [*inputs[1].shape, *(field for kind in kinds for field in kind)]


@dataclass(frozen=True)
class Heads:
    """Takes the resets and the `Arrays` of `rwkv7_heads.cpp`, and gives the readout and the last state."""

    head_size: int
    eps: float
    keeps_state: bool

    def forward(self, kernels: Kernels, inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        r: Array = inputs[1]
        (rows, tokens, heads, eps), size, float32 = self._constants(r), self.head_size, kernels.xp.float32
        results = [like(r), Result((rows, heads, size, size), float32) if self.keeps_state else None]
        kept = [Result(r.shape, float32), Result(saved_states(rows, tokens, heads, size, _CHUNK), float32)]
        results += kept if saves else [None, None]
        arrays = kernels.launch("heads_forward", (rows, tokens, heads, eps), inputs, results)
        return arrays[:2], [*inputs, *arrays[2:]]

    def backward(self, kernels: Kernels, saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        *inputs, state, initial = saved[1:-2]
        results = [
            *map(like, inputs),
            like(state) if wanted[-2] else None,
            like(initial) if wanted[-1] else None,
        ]
        return [
            None,
            *kernels.launch("heads_backward", self._constants(inputs[0]), [*saved, *upstream], results),
        ]

    def _constants(self, r: Array) -> tuple[int, int, int, float]:
        rows, tokens, width = r.shape
        return rows, tokens, width // self.head_size, float(self.eps)


class SquaredRelu:
    def forward(self, kernels: Kernels, inputs: Any, saves: bool) -> tuple[Arrays, Arrays]:
        outputs = kernels.launch(
            "squared_relu_forward", [math.prod(inputs[0].shape)], inputs, [like(inputs[0])]
        )
        return outputs, outputs

    def backward(self, kernels: Kernels, saved: Any, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        [y] = saved
        return kernels.launch("squared_relu_backward", [math.prod(y.shape)], [y, *upstream], [like(y)])


class Past(NamedTuple):
    """What a time mix knows of the tokens before a call. None stands for zeros."""

    before: Array | None = None
    state: Array | None = None
    """As `Lookback.recur` takes it."""
    unless_padding: Callable[[Array, float], Array] | None = None
    """Gives padding another value, where there is any. It must neither decay the state nor add to it."""


def time_mix(
    kernels: Kernels,
    layer: Any,
    x: Array,
    v_first: Array | None,
    lookback: Lookback,
    past: Past | None,
    *extra: Any,
) -> tuple[Array, Array, Array]:
    """Return the layer's output, the first layer's values, and, with a `past`, the last state.

    The projections also get the `extra` arguments.
    """
    xp, (before, state, unless_padding), is_first = kernels.xp, past or Past(), v_first is None
    _check_fits(state, (len(x), *layer.r_k.shape, layer.head_size))
    letters = [letter for letter, _ in _LOW_RANK[: _PRODUCTS - is_first]]
    products = [[getattr(layer, name) for name in (f"x_{n}", f"{n}1", f"{n}2")] for n in letters]
    xr, xk, xv, *low_rank = _mix(kernels, x, before, lookback, [layer.x_r, layer.x_k, layer.x_v], products)
    r, key, value = layer.receptance(xr, *extra), layer.key(xk, *extra), layer.value(xv, *extra)
    if unless_padding:
        key, low_rank[0] = unless_padding(key, 0), unless_padding(low_rank[0], -math.inf)
    sequences = [*kernels.as_type(kernels.dtype, r, key, value, v_first), *low_rank]

    own = layer.w0, layer.a0, None if is_first else layer.v0, layer.k_k, layer.k_a, layer.r_k
    norm, initial = (layer.ln_x.weight, layer.ln_x.bias), getattr(layer, "time_state", None)
    *parameters, state, initial = kernels.as_type(xp.float32, *own, *norm, state, initial)
    if initial is not None:
        state = xp.broadcast_to(initial, (len(x), *initial.shape)) if state is None else state + initial
    y, state = kernels.apply(
        Heads(layer.head_size, layer.ln_x.eps, past is not None),
        lookback.reset,
        *(None if one is None else lookback.spread(one) for one in sequences),
        *parameters,
        state,
        None if lookback.reset is None else initial,
    )
    if state is not None and initial is not None:
        state = state - initial
    return layer.output(lookback.gather(y), *extra), value if is_first else v_first, state


def channel_mix(
    kernels: Kernels, layer: Any, x: Array, lookback: Lookback, before: Array | None, *extra: Any
) -> Array:
    key = layer.key(_mix(kernels, x, before, lookback, [layer.x_k], [])[0], *extra)
    width = key.shape[-1]
    [y] = kernels.apply(SquaredRelu(), _padded(kernels.xp, kernels.cast(key, kernels.dtype)))
    return layer.value(y[..., :width] if width % _STRIP else y, *extra)


def _mix(
    kernels: Kernels,
    x: Array,
    before: Array | None,
    lookback: Lookback,
    ratios: list[Any],
    products: list[list[Any]],
) -> list[Any]:
    """Return a blend for each ratio, and then each low-rank product, filled up with None."""
    _check_fits(before, (len(x), 1, x.shape[-1]))
    xp, reset, change = kernels.xp, lookback.reset, None
    if lookback.predecessors is not None:  # After a shared prefix, a predecessor may lie further back.
        reset, before, change = None, None, lookback.token_shift(xp, x, before)
    inputs = kernels.as_type(xp.float32, x, before, change, *ratios, *[None] * (_BLENDS - len(ratios)))
    for product in products:
        ratio, down, up = (kernels.cast(parameter, xp.float32) for parameter in product)
        inputs += ratio, _padded(xp, down), _padded(xp, up.T).T if len(up) % _STRIP else up
    return list(kernels.apply(Mix(), reset, *inputs, *[None] * 3 * (_PRODUCTS - len(products))))


def _check_fits(cached: Array | None, shape: tuple[int, ...]) -> None:
    """Refuse a cache of other rows or of another model, whose end a kernel could read past."""
    if cached is not None and tuple(cached.shape) != shape:
        raise ValueError(
            f"The cache holds {list(cached.shape)}, but these rows need {list(shape)}. Start a new cache."
        )


def _padded(xp: Any, x: Array) -> Array:
    """Add zeros to the last axis, up to a size that the kernels take."""
    if not (missing := -x.shape[-1] % _STRIP):
        return x
    return xp.concatenate([x, xp.broadcast_to(xp.zeros_like(x[..., :1]), (*x.shape[:-1], missing))], -1)
