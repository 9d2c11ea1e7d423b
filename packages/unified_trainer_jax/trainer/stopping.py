"""Makes all processes of a `Trainer` stop at the same step, whichever of them got the signal."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unified_trainer.utils.signals import StopRequest


class SharedStop:
    """The processes vote after each step, and read the result a step later, so that no device waits.

    `local` is this process's request, and `request` is set on all of them at once.
    """

    def __init__(self, local: StopRequest, mesh: Mesh | None) -> None:
        assert mesh is not None
        flat = Mesh(mesh.devices.reshape(-1), ("devices",))
        self.request, self._local = StopRequest(), local
        self._sharding = NamedSharding(flat, PartitionSpec("devices"))
        self._highest = jax.jit(jnp.max, out_shardings=NamedSharding(flat, PartitionSpec()))
        self._ballot = functools.cache(self._make_ballot)
        self._vote: jax.Array | None = None

    def agree(self, is_done: bool) -> bool:
        """Return whether the loop stops. `is_done` is the same on all processes."""
        earlier, self._vote = self._vote, self._highest(self._ballot(self._local.signal_number or 0))
        result = self._vote if is_done else earlier
        if result is not None and int(result):
            self.request.signal_number = int(result)
        return is_done or self.request()

    def _make_ballot(self, number: int) -> jax.Array:
        shape = (self._sharding.num_devices,)
        return jax.make_array_from_callback(shape, self._sharding, lambda _: np.array([number], np.int32))
