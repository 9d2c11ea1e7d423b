"""The processes of a run. One process serves all devices of a machine."""

import json
import os
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from unified_trainer.distributed.addresses import find_own_address, listening_host
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.gathering import Words, gather_bytes, gather_number
from unified_trainer.distributed.world import TIMEOUT_SECONDS, RankInfo, World, rendezvous_address
from unified_trainer.utils.errors import InputError

_HEARTBEAT_SECONDS = 180
"""The silence after which JAX aborts a process. `Peers` ends it sooner, and with one message."""
_SHUTDOWN_SECONDS = 30
"""The time for which a process that fails alone waits for the others as it exits."""


def init_distributed(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    with suppress(RuntimeError):  # Too late if JAX has been used. The count is checked below.
        jax.config.update("jax_num_cpu_devices", assignment.local)
    world = _connect(rank_info, assignment) if rank_info.processes > 1 else World(rank_info)
    if (count := jax.local_device_count()) < assignment.local:
        fix = "Train before anything else uses JAX" if jax.default_backend() == "cpu" else "Lower it"
        raise InputError(
            f"`parallel.devices` needs {assignment.local} in this process, but JAX has {count}. {fix}."
        )
    return world


def _connect(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    host, port = rendezvous_address()
    port += "TORCHELASTIC_RUN_ID" in os.environ  # torchrun's store has the port itself.
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the loop.
    jax.distributed.initialize(
        f"{host}:{port}",
        rank_info.processes,
        rank_info.rank,
        local_device_ids=list(rank_info.local_gpus(assignment.local)),
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get(
            "JAX_COORDINATOR_BIND_ADDRESS", f"{listening_host(host)}:{port}"
        ),
        initialization_timeout=TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
    address = _choose_address(host, rank_info)
    return World.over(partial(_gather, rank_info.rank), rank_info, address, jax.distributed.shutdown)


def _choose_address(host: str, rank_info: RankInfo) -> str:
    """Return the address at which the others reach this process, and make the CPU's collectives use it.

    By themselves they go by the machine's own name, and JAX has no public way to tell them otherwise.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client: Any = distributed.global_state.client
    get = partial(client.blocking_key_value_get, timeout_in_ms=1000 * TIMEOUT_SECONDS)
    address = find_own_address(host, rank_info.rank, rank_info.processes, client.key_value_set, get)

    def make_cpu_client() -> Any:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", make_cpu_client, fail_quietly=False)
    return address


def gather_numbers(position: int, number: int) -> list[int]:
    """Return each process's number, ordered by `position`."""
    return gather_number(partial(_gather, position), number)


def gather_values(value: Any) -> list[Any]:
    """Return each process's piece of JSON, by `jax.process_index`."""
    contents = gather_bytes(json.dumps(value).encode(), partial(_gather, jax.process_index()))
    return list(map(json.loads, contents))


def _gather(position: int, words: Words) -> Words:
    """Return each process's words, ordered by `position`: on TPUs, JAX's own order follows the wiring."""
    rows = multihost_utils.process_allgather(np.insert(words, 0, position))
    return rows[rows[:, 0].argsort(), 1:]
