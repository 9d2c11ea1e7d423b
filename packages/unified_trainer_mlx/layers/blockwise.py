"""Attention in blocks of queries, of which the backward pass computes each again.

MLX's fused kernel has no backward pass on Metal or a CPU, so a call that is differentiated holds all of its
scores. Here a call has few queries, and waits for the one before: left lazy, all could exist at once.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from unified_trainer_mlx.layers.mask import Mask

QUERIES = 128
_KEY_COUNTS = 4
"""Blocks have one of this many numbers of keys, since MLX keeps its freed buffers of every size."""
_QKV = tuple[mx.array, mx.array, mx.array]


class _Block(NamedTuple):
    """Some queries, and the keys among which are all that they see."""

    queries: slice
    keys: slice | mx.array


def attend_in_blocks(
    q: mx.array, k: mx.array, v: mx.array, mask: Mask, sinks: mx.array | None = None
) -> mx.array:
    """Attend, from and to [rows, heads, tokens, head size]."""
    blocks = list(_blocks(q.shape[2], mask))

    def forward(q: mx.array, k: mx.array, v: mx.array, *sinks: mx.array) -> mx.array:
        outputs: list[mx.array] = []
        for block in blocks:
            inputs, is_seen = _inputs_of(block, (q, k, v), mask, after=outputs[-1:] or [q])
            outputs.append(attend_at_once(*inputs, *sinks, is_seen=is_seen))
        return mx.concatenate(outputs, 2)

    def backward(arguments: Any, grad: mx.array, _output: mx.array) -> tuple[mx.array, ...]:
        qkv, sinks = arguments[:3], arguments[3:]
        grad_q: list[mx.array] = []
        grad_k, grad_v, grad_sinks = mx.zeros(k.shape), mx.zeros(v.shape), list(map(mx.zeros_like, sinks))
        after = [grad]
        for block in blocks:
            inputs, is_seen = _inputs_of(block, qkv, mask, after=after)
            attend = partial(attend_at_once, is_seen=is_seen)
            _, (of_q, of_k, of_v, *of_sinks) = mx.vjp(attend, [*inputs, *sinks], [grad[:, :, block.queries]])
            grad_q.append(of_q)
            grad_k = grad_k.at[:, :, block.keys].add(of_k.astype(mx.float32))
            grad_v = grad_v.at[:, :, block.keys].add(of_v.astype(mx.float32))
            grad_sinks = list(map(mx.add, grad_sinks, of_sinks))
            after = [of_q, grad_k, grad_v, *grad_sinks]
        return mx.concatenate(grad_q, 2), grad_k.astype(k.dtype), grad_v.astype(v.dtype), *grad_sinks

    attend: Any = mx.custom_function(forward)
    attend.vjp(backward)
    return attend(q, k, v) if sinks is None else attend(q, k, v, sinks)


def attend_at_once(
    q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None = None, *, is_seen: mx.array | str | None
) -> mx.array:
    sinks = None if sinks is None else sinks.astype(q.dtype)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=is_seen, sinks=sinks)


def _blocks(length: int, mask: Mask) -> Iterator[_Block]:
    most = min(length, mask.window + QUERIES - 1) if mask.window else length
    multiple = -(-most // _KEY_COUNTS)
    for start in range(0, length, QUERIES):
        end = min(start + QUERIES, length)
        first = max(0, end - most)
        count = end - first
        count = min(most, count + -count % multiple)
        stop = min(first + count, length)
        if first <= mask.prefix_keys:
            yield _Block(slice(start, end), slice(0, stop))
        elif mask.prefix_keys:  # A document's first tokens see the prefix, however far back it lies.
            yield _Block(slice(start, end), mx.array([*range(mask.prefix_keys), *range(first, stop)]))
        else:
            yield _Block(slice(start, end), slice(first, stop))


def _inputs_of(block: _Block, qkv: _QKV, mask: Mask, *, after: list[mx.array]) -> tuple[_QKV, mx.array]:
    """Return a block's queries, keys and values, and its mask, all of which wait for the arrays `after`.

    That also stops `mx.compile` from merging the equal masks of all layers and passes, and keeping them.
    """
    arrays = {name: x for name, x in mask._asdict().items() if isinstance(x, mx.array)}
    q, k, v, *rest = mx.depends([*qkv, *arrays.values()], after)
    waiting = mask._replace(**dict(zip(arrays, rest, strict=True)))
    inputs = q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys]
    return inputs, waiting.block(block.queries, block.keys)
