"""Products with a matrix that is frozen in low precision."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer_jax import device
from unified_trainer_jax.ordering import after


def cast_after(x: Array, matrix: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return `x`, and the matrix as `dtype`, which is not cast before `x` has been computed.

    XLA would cast all matrices at the start, and keep them for the backward pass. On a CPU it does so even
    with a matrix that has the dtype already, since it multiplies half precision in fp32 there.
    """
    on_cpu = device.device_info().kind == "cpu"
    if matrix.dtype == dtype and (dtype == jnp.float32 or not on_cpu):
        return x, matrix
    if not on_cpu:
        x, matrix = jax.lax.optimization_barrier((x, matrix))
        return x, matrix.astype(dtype)
    return x, after(x, matrix.astype(dtype))


@jax.custom_vjp
def frozen_product(x: Array, kernel: Array) -> Array:
    """Return `x @ kernel`, casting the kernel in each pass so that no wider copy outlives the layer."""
    x, kernel = cast_after(x, kernel, x.dtype)
    return x @ kernel


def _backward(kernel: Array, grad: Array) -> tuple[Array, None]:
    grad, kernel = cast_after(grad, kernel, grad.dtype)
    return grad @ kernel.T, None


frozen_product.defvjp(lambda x, kernel: (frozen_product(x, kernel), kernel), _backward)
