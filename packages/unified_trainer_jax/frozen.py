"""Products with a matrix that is frozen in low precision."""

import jax
import jax.numpy as jnp
from jax import Array


def upcast(matrix: Array, after: Array) -> Array:
    """Cast a matrix to the dtype of `after`, and not before `after` has been computed.

    XLA would cast all matrices at the start and keep them for the backward pass. It cannot see through this
    choice, which changes only a product that is NaN anyway.
    """
    if matrix.dtype == after.dtype:
        return matrix
    first = jax.lax.stop_gradient(after[(0,) * after.ndim])
    return jnp.where(jnp.isnan(first), first, matrix.astype(after.dtype))


@jax.custom_vjp
def frozen_product(x: Array, kernel: Array) -> Array:
    """Return `x @ kernel`, casting the kernel in each pass so that no fp32 copy outlives the layer."""
    return x @ upcast(kernel, x)


frozen_product.defvjp(
    lambda x, kernel: (frozen_product(x, kernel), kernel),
    lambda kernel, grad: (grad @ upcast(kernel, grad).T, None),
)
