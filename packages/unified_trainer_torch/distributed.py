"""The processes of a run, through torch.distributed."""

import logging
import os
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from unified_trainer.distributed.addresses import LOOPBACK, find_own_address, interface_with, is_loopback
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.gathering import Words
from unified_trainer.distributed.world import RENDEZVOUS, TIMEOUT_SECONDS, RankInfo, World, rendezvous_address
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.device import best_device

log = logging.getLogger("unified_trainer.torch")

_TIMEOUT = timedelta(seconds=TIMEOUT_SECONDS)


def init_distributed(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    backend = _choose_backend(assignment)
    if best_device().type == "cuda":
        [index] = rank_info.local_gpus(1)
        if (count := torch.cuda.device_count()) <= index:
            raise InputError(
                f"`parallel.devices` needs more GPUs than the {count} that are visible. Lower it."
            )
        torch.cuda.set_device(index)
    store, address = _open_store(rank_info)
    distributed.init_process_group(
        backend, timeout=_TIMEOUT, world_size=rank_info.processes, rank=rank_info.rank, store=store
    )
    # The world keeps the group beyond DDP, which would free it under the GIL, and deadlock with its threads.
    shutdown = partial(_disconnect, distributed.group.WORLD)
    return World.over(_gather, rank_info, address, shutdown)


def _disconnect(group: "distributed.ProcessGroup | None") -> None:
    """Leave the group, and give Gloo's threads time to free the tensors of the last collective.

    They need the GIL for that, and asking for it while Python exits aborts the process. They cannot be
    joined, since a device mesh keeps the group alive, and a barrier only leaves them another tensor.
    """
    distributed.destroy_process_group(group)
    time.sleep(0.2)


def _choose_backend(assignment: DeviceAssignment) -> str:
    """Choose the collectives: Gloo, and NCCL for GPUs if it is built in (not on Windows)."""
    device = best_device().type
    if device == "mps":
        raise InputError("`parallel.devices` is above 1, but torch has no collectives on MPS. Choose mlx.")
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise InputError("`parallel.devices` is above 1, but this torch was built without Gloo. Set it to 1.")
    if device != "cuda":
        return "gloo"
    if distributed.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    if assignment.sharded:
        raise InputError(
            "`parallel.strategy` is fsdp, which needs NCCL on GPUs, but this torch was built without it. "
            "Set it to data, or train on Linux or in WSL."
        )
    log.warning("This torch was built without NCCL, so gradients take the slower way through Gloo.")
    return "gloo"


def _open_store(rank_info: RankInfo) -> tuple["distributed.Store", str]:
    """Return the store in which the processes meet, and the address at which the others reach this one."""
    rank, processes = rank_info.rank, rank_info.processes
    store: distributed.Store
    if folder := os.environ.get(RENDEZVOUS):
        store = distributed.FileStore(str(Path(folder, "store")), processes)
        store.set_timeout(_TIMEOUT)
        return store, LOOPBACK
    host, port = rendezvous_address()
    url = "env://" if "TORCHELASTIC_RUN_ID" in os.environ else f"tcp://{host}:{port}"  # torchrun has a store.
    store, _, _ = next(distributed.rendezvous(url, rank, processes, timeout=_TIMEOUT))
    address = find_own_address(host, rank, processes, store.set, lambda key: store.get(key).decode())
    _point_gloo_at(address)
    return store, address


def _point_gloo_at(address: str) -> None:
    """Name the interface for Gloo, unless the user has. By itself, it goes by the machine's own name."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if interface := interface_with(address):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    elif is_loopback(name := socket.gethostname()) and not is_loopback(address):
        raise InputError(
            f"This machine's name, {name}, stands for its loopback interface, where the others cannot reach "
            f"it. Set GLOO_SOCKET_IFNAME to the interface that has the address {address}."
        )


def _gather(words: Words) -> Words:
    """Return each rank's words. This runs on the host, so that nobody waits for a device."""
    by_rank = torch.zeros(distributed.get_world_size(), len(words), dtype=torch.int32)
    by_rank[distributed.get_rank()] = torch.from_numpy(words)
    distributed.all_reduce(by_rank)
    return by_rank.numpy()


def mean_over_ranks(*numbers: Tensor) -> tuple[Tensor, ...]:
    """Return the means over the ranks, as DDP and FSDP2 take them of the gradients."""
    distributed.all_reduce(sums := torch.cat([number.float().flatten() for number in numbers]))
    return split_like(sums / distributed.get_world_size(), numbers)


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Undo the joining of flattened tensors."""
    return tuple(map(Tensor.view_as, flat.split([tensor.numel() for tensor in tensors]), tensors))


def mean_metrics(local: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Average metrics over the ranks, though one that had nothing to count does not know their names."""
    by_rank: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(by_rank, {name: float(value) for name, value in local.items()})
    names = dict.fromkeys(name for metrics in by_rank for name in metrics)
    totals = {name: sum(metrics.get(name, 0.0) for metrics in by_rank) for name in names}
    return {name: torch.tensor(total / len(by_rank), device=device) for name, total in totals.items()}


def take_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        distributed.broadcast(tensor.detach(), 0)
