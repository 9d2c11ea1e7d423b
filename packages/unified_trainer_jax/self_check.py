"""What `doctor --check` needs of JAX."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array
from unified_trainer.kernels.wkv7_reference import Wkv7Path, Wkv7Problem
from unified_trainer.models.wkv7 import CHUNK, chunked_wkv7


@contextmanager
def only_cpu() -> Iterator[None]:
    """Start no other platform. Unlike `jax.default_device`, this also decides `jax.default_backend`."""
    jax.config.update("jax_platforms", "cpu")
    yield


def reset() -> None:
    """Do nothing: JAX cannot reset its peak, and has no limit on programs."""


def wkv7_paths(precision: Precision) -> dict[str, Wkv7Path | str]:
    return {"chunked": _solve if precision == "fp32" else "it always computes in fp32"}


def _solve(problem: Wkv7Problem) -> list[Array]:
    @jax.jit
    def results(problem: Wkv7Problem) -> list[jax.Array]:
        def forward(inputs: list[jax.Array], state: jax.Array) -> tuple[jax.Array, jax.Array]:
            return chunked_wkv7(jnp, jax.lax.scan, jnp.arange(CHUNK), inputs, state, problem.reset)

        outputs, backward = jax.vjp(forward, problem.inputs, problem.state)
        gradients, d_state = backward((problem.dy, problem.d_state))
        return [*outputs, *gradients, d_state]

    with jax.default_matmul_precision("highest"):
        return [np.array(x) for x in results(problem)]
