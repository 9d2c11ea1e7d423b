"""The processes of a run. One process serves all devices of a machine."""

import os
from contextlib import suppress
from functools import partial

import jax
import numpy as np
from jax.experimental import multihost_utils

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import TIMEOUT_SECONDS, RankInfo, World, rendezvous_address
from unified_trainer.utils.errors import InputError

_HEARTBEAT_SECONDS = 30


def init_distributed(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    with suppress(RuntimeError):  # Too late if JAX has been used. The count is checked below.
        jax.config.update("jax_num_cpu_devices", assignment.local)
    if rank_info.processes > 1:
        host, port = rendezvous_address()
        address = f"{host}:{port + ('TORCHELASTIC_RUN_ID' in os.environ)}"  # torchrun's store has the port.
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the loop.
        jax.distributed.initialize(
            address,
            rank_info.processes,
            rank_info.rank,
            local_device_ids=list(rank_info.local_gpus(assignment.local)),
            cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
            initialization_timeout=TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            # A process that fails alone waits this long as it exits, and the others wait for it.
            shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    if (count := jax.local_device_count()) < assignment.local:
        fix = "Train before anything else uses JAX" if jax.default_backend() == "cpu" else "Lower it"
        raise InputError(
            f"`parallel.devices` needs {assignment.local} in this process, but JAX has {count}. {fix}."
        )
    if rank_info.processes == 1:
        return World(rank_info)
    return World(rank_info, partial(gather_numbers, rank_info.rank), jax.distributed.shutdown)


def gather_numbers(position: int, number: int) -> list[int]:
    """Return each process's number, ordered by `position`: on TPUs, JAX's own order follows the wiring."""
    pairs = multihost_utils.process_allgather(np.array([position, number], np.int32)).tolist()
    return [number for _, number in sorted(pairs)]
