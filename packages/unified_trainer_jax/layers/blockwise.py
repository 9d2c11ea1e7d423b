"""Attention in blocks of queries and keys, on any device. Only one block of scores exists at a time.

It is FlashAttention's algorithm as XLA loops. The forward pass keeps a running softmax, and the backward pass
computes each block's probabilities again from its queries' log-sum-exp. A block of queries visits only the
blocks of keys that one of them sees, so the future, other documents and what has left the window are skipped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer_jax import device
from unified_trainer_jax.layers.cache import Cache
from unified_trainer_jax.layers.mask import Mask, Span, pad_tokens

CPU_BLOCK = 128
"""The tokens of a block on a CPU. Their scores stay in the cache."""
ACCELERATOR_BLOCK = 512
"""The tokens of a block elsewhere. They must outweigh a turn of the loop, in which a GPU waits."""
CPU_CACHE_BLOCK = 32
"""A cache is read in smaller blocks, since the rest of a row's last block is wasted on every token."""
_HIDDEN = -1e30
"""The score of a key that is not seen. Minus infinity would give NaN where a whole block is hidden."""


_Blocks = Callable[[Array], Array]
"""Returns the block of keys or values at an index, as [rows, key heads, size, head size]."""


@partial(jax.jit, static_argnames="on_cpu")  # All layers then share one trace.
def attend_in_blocks(
    q: Array, k: Array, v: Array, mask: Mask, *, sinks: Array | None = None, on_cpu: bool
) -> Array:
    """Attend, from and to [rows, tokens, heads, head size]."""
    length, kv_heads = q.shape[1], k.shape[2]
    size = min(CPU_BLOCK if on_cpu else ACCELERATOR_BLOCK, length)

    def in_blocks(x: Array) -> Array:
        """Reshape to [blocks, rows, key heads, size x group, head size]: a group's heads share a product."""
        x = pad_tokens(x, size).reshape(len(x), -1, size, kv_heads, x.shape[2] // kv_heads, x.shape[3])
        x = x.transpose(1, 0, 3, 2, 4, 5)
        return x.reshape(*x.shape[:3], -1, x.shape[-1])

    def by_query(index: Array) -> Array:
        blocks = pad_tokens(index, size, "edge").reshape(len(index), -1, size).swapaxes(0, 1)
        return blocks.repeat(q.shape[2] // kv_heads, 2)

    span = jax.tree.map(by_query, mask.span())  # As [blocks, rows or 1, queries]
    if sinks is not None:  # As [key heads, size x group, 1]
        sinks = jnp.tile(sinks.reshape(kv_heads, -1), size)[..., None]
    # A CPU lacks fast products of half precision that sum in fp32.
    mixed = _attend(jnp.float32 if on_cpu else q.dtype, in_blocks(q), in_blocks(k), in_blocks(v), sinks, span)
    mixed = mixed.reshape(*mixed.shape[:3], size, -1).transpose(1, 0, 3, 2, 4)
    return mixed.reshape(len(q), -1, *q.shape[2:])[:, :length]


def attend_to_cache(q: Array, cache: Cache, window: int | None, sinks: Array | None) -> Array:
    """Attend to a cache that has the queries' own keys already, from [rows, tokens, heads, head size].

    It returns [rows, tokens, width]. The work follows the rows' lengths, and not the cache's capacity.
    """
    (rows, tokens, heads, head_size), (_, capacity, kv_heads, _) = q.shape, cache.arrays["keys"].shape
    on_cpu = device.device_info().kind == "cpu"
    size = min(CPU_CACHE_BLOCK if on_cpu else ACCELERATOR_BLOCK, capacity)

    def block(name: str, index: Array) -> Array:
        return cache.entries(name, index * size, size, q.dtype).swapaxes(1, 2)

    last = cache.placement.positions(tokens).repeat(heads // kv_heads, 1)
    span = Span(jnp.maximum(last - window + 1, 0) if window else jnp.zeros_like(last), last)
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(kv_heads, -1), tokens)[..., None]
    queries = q.reshape(rows, tokens, kv_heads, -1).swapaxes(1, 2).reshape(rows, kv_heads, -1, head_size)
    blocks = partial(block, "keys"), partial(block, "values")
    mixed, _ = _running_softmax(jnp.float32 if on_cpu else q.dtype, queries, span, sinks, size, *blocks)
    return mixed.reshape(rows, kv_heads, tokens, -1).swapaxes(1, 2).reshape(rows, tokens, -1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(dtype: Any, q: Array, k: Array, v: Array, sinks: Array | None, span: Span) -> Array:
    return _forward(dtype, q, k, v, sinks, span)[0]


def _forward(dtype: Any, q: Array, k: Array, v: Array, sinks: Array | None, span: Span) -> tuple[Array, Any]:
    def attend_block(block: tuple[Array, Span]) -> tuple[Array, Array]:
        return _running_softmax(dtype, *block, sinks, k.shape[-2], k.__getitem__, v.__getitem__)

    mixed, log_sums = jax.lax.map(attend_block, (q, span))
    return mixed, (q, k, v, sinks, span, mixed, log_sums)


def _running_softmax(
    dtype: Any, queries: Array, span: Span, sinks: Array | None, size: int, keys: _Blocks, values: _Blocks
) -> tuple[Array, Array]:
    """Return the results of one block of queries, and the log-sum-exp of each one's scores."""

    def add(index: Array, sums: Any) -> Any:
        old_max, total, mixed = sums
        scores = _scores(dtype, queries, keys(index), index, span)
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_max), jnp.exp(old_max - new_max)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_max, total, mixed * decay + _product(dtype, "qk,kd->qd", weights, values(index))

    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    largest, total = (zeros + _HIDDEN, zeros) if sinks is None else (zeros + sinks, zeros + 1)
    start = largest, total, jnp.zeros(queries.shape, jnp.float32)
    largest, total, mixed = _over_seen_blocks(span, size, add, start)
    return (mixed / total).astype(queries.dtype), (largest + jnp.log(total))[..., 0]


def _backward(dtype: Any, kept: Any, grad: Array) -> tuple[Array | None, ...]:
    q, k, v, sinks, span, mixed, log_sums = kept
    product, scale = partial(_product, dtype), q.shape[-1] ** -0.5

    def differentiate_block(sums: tuple[Array, Array], block: Any) -> tuple[Any, Array]:
        queries, span, mixed, log_sums, grad = block
        mean = (grad.astype(jnp.float32) * mixed).sum(-1, keepdims=True)

        def add(index: Array, sums: Any) -> Any:
            grad_queries, grad_k, grad_v = sums
            probs = jnp.exp(_scores(dtype, queries, k[index], index, span) - log_sums[..., None])
            grad_scores = probs * (product("qd,kd->qk", grad, v[index]) - mean) * scale
            return (
                grad_queries + product("qk,kd->qd", grad_scores, k[index]),
                _add_at(grad_k, index, product("qk,qd->kd", grad_scores, queries)),
                _add_at(grad_v, index, product("qk,qd->kd", probs, grad)),
            )

        start = jnp.zeros(queries.shape, jnp.float32), *sums
        grad_queries, grad_k, grad_v = _over_seen_blocks(span, k.shape[-2], add, start)
        return (grad_k, grad_v), grad_queries.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    blocks = q, span, mixed, log_sums, grad
    (grad_k, grad_v), grad_q = jax.lax.scan(differentiate_block, (zeros, zeros), blocks)
    if sinks is not None:
        means = (grad.astype(jnp.float32) * mixed).sum(-1, keepdims=True)
        sinks = -(jnp.exp(sinks - log_sums[..., None]) * means).sum((0, 1))
    return grad_q, grad_k.astype(k.dtype), grad_v.astype(v.dtype), sinks, None


_attend.defvjp(_forward, _backward)


def _over_seen_blocks(span: Span, size: int, add: Callable[[Array, Any], Any], start: Any) -> Any:
    first, end = span.first.min() // size, span.last.max() // size + 1
    if (prefix := span.prefix) is None:
        return jax.lax.fori_loop(first, end, add, start)
    # The prefix's blocks take the turns just before `first`, so what lies between is skipped.
    is_seen = prefix.first <= prefix.last
    prefix_end = jnp.minimum(jnp.where(is_seen, prefix.last // size + 1, 0).max(), first)
    prefix_first = jnp.where(is_seen, prefix.first // size, prefix_end).min().clip(max=prefix_end)
    gap = first - prefix_end
    return jax.lax.fori_loop(
        prefix_first + gap,
        end,
        lambda turn, sums: add(jnp.where(turn < first, turn - gap, turn), sums),
        start,
    )


def _scores(dtype: Any, queries: Array, keys: Array, index: Array, span: Span) -> Array:
    """Return the masked scores of a block of queries for the block of keys at `index`."""
    size, head_size = keys.shape[-2:]
    is_seen = span.has(index * size + jnp.arange(size))[:, None]
    return jnp.where(is_seen, _product(dtype, "qd,kd->qk", queries, keys) * head_size**-0.5, _HIDDEN)


def _product(dtype: Any, axes: str, a: Array, b: Array) -> Array:
    """Multiply matrices in `dtype`, for each row and head, and sum in fp32."""
    batched = "rh" + axes.replace(",", ",rh").replace("->", "->rh")
    return jnp.einsum(batched, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _add_at(blocks: Array, index: Array, more: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + more, index, 0)
