"""cuDNN's fused attention, on NVIDIA's GPUs from Ampere on. It takes packed rows from Hopper on."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention
from jax.typing import DTypeLike

from unified_trainer_jax import device
from unified_trainer_jax.layers.mask import Mask, pad_tokens

MAX_DOCUMENTS = 32
"""The documents of a row for which there is room, its padding included.

Each takes as much memory as a whole row would, used or not, so the number must not grow with the row.
"""


def applies(shape: tuple[int, ...], dtype: DTypeLike, *, is_packed: bool) -> bool:
    """Return whether the default CUDA device can take queries of [rows, tokens, heads, head size]."""
    capability, head_size = device.compute_capability(), shape[-1]
    if capability < 8 or dtype == jnp.float32 or head_size % 8 or head_size > 128:
        return False
    # Offsets count elements in 32 bits. GeForce's Blackwell, 12.x, has them only in the newest cuDNN.
    return not is_packed or (9 <= capability < 12 and math.prod(shape) < 2**30)


def has_room(mask: Mask) -> Array:
    """Return whether no packed row has more than `MAX_DOCUMENTS`."""
    return ((mask.starts == mask.indices).sum(1) <= MAX_DOCUMENTS).all()


def attend(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    """Attend, from and to [rows, tokens, heads, head size]."""
    length, group = q.shape[1], q.shape[2] // k.shape[2]
    q, k, v = (pad_tokens(x, 2) for x in (q, k, v))  # JAX refuses to differentiate an odd length.
    lengths = offsets = None
    if mask.starts is not None:
        lengths, offsets = document_spans(mask.starts == mask.indices, q.shape[1])
        # JAX 0.10 scales the keys' offsets by the queries' heads, so grouped heads would read wrong tokens.
        k, v = k.repeat(group, 2), v.repeat(group, 2)
    mixed = dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=MaskType.CAUSAL if offsets is None else MaskType.PADDING_CAUSAL,
        sliding_window_length=mask.window,
    )
    return mixed[:, :length]


def document_spans(is_start: Array, length: int) -> tuple[Array, Array]:
    """Return the lengths and offsets of each row's documents, filled up with -1. Offsets have one more.

    They cover all `length` tokens, padding too: cuDNN leaves garbage in what it does not write. A row ends
    where the next one starts, so its end is no offset.
    """
    bounds = jax.vmap(lambda row: jnp.flatnonzero(row, size=MAX_DOCUMENTS + 1, fill_value=length))(is_start)
    bounds = bounds.astype(jnp.int32)
    is_used = bounds < length
    return jnp.where(is_used[:, :-1], jnp.diff(bounds), -1), jnp.where(is_used, bounds, -1)
