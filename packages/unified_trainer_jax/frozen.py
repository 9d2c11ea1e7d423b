"""Products with a matrix that is frozen, in low precision or packed."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models.packed import PackedFormat
from unified_trainer_jax import device
from unified_trainer_jax.ordering import after, zeros_after
from unified_trainer_jax.packed import decode

CPU_BLOCK, ACCELERATOR_BLOCK = 2**22, 2**26
"""The most weights of a matrix that are widened at one time."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A matrix [out, in] as a layer holds it. Stacked experts have one more axis in front."""

    held: Array
    format: PackedFormat | None = field(default=None, metadata={"static": True})
    """With a format, it holds rows of bytes."""
    is_transposed: bool = field(default=False, metadata={"static": True})
    """True for a dense kernel of Flax, which is [in, out]."""

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format:
            return (*self.held.shape[:-1], self.format.columns(self.held.shape[-1]))
        return self.held.shape[::-1] if self.is_transposed else self.held.shape

    def rows(self, ids: Array) -> Array:
        """Return these rows in fp32."""
        rows = jnp.take(self.held.T if self.is_transposed else self.held, ids, axis=0)
        return decode(self.format, rows) if self.format else rows.astype(jnp.float32)

    def block(self, start: Array, size: int) -> Self:
        """Return consecutive rows, or experts, for one turn of a loop.

        Without the barrier, a CPU's compiler would widen all of a bf16 matrix ahead of the loop.
        """
        held, start = jax.lax.optimization_barrier((self.held, start))
        return replace(self, held=jax.lax.dynamic_slice_in_dim(held, start, size, int(self.is_transposed)))

    def is_widened(self, dtype: DTypeLike, kind: str) -> bool:
        """Return whether a product needs a copy. A CPU multiplies half precision in fp32."""
        return self.held.dtype != dtype or (kind == "cpu" and dtype != jnp.float32)

    def cast(self, dtype: DTypeLike) -> Array:
        weights = (decode(self.format, self.held) if self.format else self.held).astype(dtype)
        return weights.T if self.is_transposed else weights

    def cast_after(self, x: Array, dtype: DTypeLike, kind: str) -> tuple[Array, Array]:
        """Return `x`, and the weights as `dtype`, which are not cast or decoded before `x` has been computed.

        XLA would do that for all matrices at the start, and keep them for the backward pass.
        """
        if not self.is_widened(dtype, kind):
            return x, self.cast(dtype)
        if kind != "cpu":
            x, matrix = jax.lax.optimization_barrier((x, self))
            return x, matrix.cast(dtype)
        held = after(x, self.held if self.format else self.held.astype(dtype))
        return x, replace(self, held=held).cast(dtype)

    def block_rows(self, dtype: DTypeLike, kind: str) -> int:
        """Return how many rows a product takes at a time."""
        (outputs, inputs), most = self.shape, CPU_BLOCK if kind == "cpu" else ACCELERATOR_BLOCK
        if not self.is_widened(dtype, kind):
            return outputs
        blocks = -(-outputs * inputs // most)
        return min(outputs, -(-outputs // (64 * blocks)) * 64)


@partial(jax.jit, static_argnames=("axis", "kind"))  # All layers then share one trace.
def product(x: Array, matrix: Matrix, *, axis: int, kind: str) -> Array:
    """Multiply the rows of `x` along this axis of the matrix, of which a large one is widened in blocks."""
    outputs, size = matrix.shape[0], matrix.block_rows(x.dtype, kind)
    if size == outputs:
        x, weights = matrix.cast_after(x, x.dtype, kind)
        return jnp.tensordot(x, weights, (1, axis))

    in_fp32 = partial(jnp.tensordot, preferred_element_type=jnp.float32)

    def add_block(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * size, outputs - size)  # The last block may overlap the one before it.
        weights = matrix.block(start, size).cast(x.dtype)
        if axis == 1:
            return jax.lax.dynamic_update_slice_in_dim(y, in_fp32(x, weights, (1, 1)), start, 1)
        is_new = start + jnp.arange(size) >= index * size
        part = jnp.where(is_new, jax.lax.dynamic_slice_in_dim(x, start, size, 1), 0)
        return y + in_fp32(part, weights, (1, 0))

    zeros = zeros_after(x, (len(x), matrix.shape[1 - axis]), jnp.float32)
    return jax.lax.fori_loop(0, -(-outputs // size), add_block, zeros).astype(x.dtype)


@jax.custom_vjp
def frozen_product(x: Array, matrix: Matrix) -> Array:
    """Return `x @ matrix.T`, widening the matrix in each pass so that no copy outlives its product."""
    return product(x, matrix, axis=1, kind=device.device_info().kind)


frozen_product.defvjp(
    lambda x, matrix: (frozen_product(x, matrix), matrix),
    lambda matrix, grad: (product(grad, matrix, axis=0, kind=device.device_info().kind), None),
)
