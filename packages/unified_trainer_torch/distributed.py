"""The processes of a run, through torch.distributed."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor, distributed

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import RENDEZVOUS, TIMEOUT_SECONDS, RankInfo, World, rendezvous_address
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.device import best_device


def init_distributed(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    if best_device().type == "mps":
        raise InputError("`parallel.devices` is above 1, but torch has no collectives on MPS. Choose mlx.")
    if has_cuda := best_device().type == "cuda":
        [index] = rank_info.local_gpus(1)
        if (count := torch.cuda.device_count()) <= index:
            raise InputError(
                f"`parallel.devices` needs more GPUs than the {count} that are visible. Lower it."
            )
        torch.cuda.set_device(index)
    if folder := os.environ.get(RENDEZVOUS):
        method = unquote(Path(folder, "store").as_uri())  # torch takes the path as it is written.
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        method = "env://"  # torchrun has a store of its own at that address.
    else:
        method = "tcp://{}:{}".format(*rendezvous_address())
    backend = "cpu:gloo,cuda:nccl" if has_cuda else "gloo"
    distributed.init_process_group(
        backend, method, timedelta(seconds=TIMEOUT_SECONDS), rank_info.processes, rank_info.rank
    )
    # The world keeps the group beyond DDP, which would free it under the GIL, and deadlock with its threads.
    return World(rank_info, _gather, partial(distributed.destroy_process_group, distributed.group.WORLD))


def _gather(number: int) -> list[int]:
    """Return each rank's number. This runs on the host, so that nobody waits for a device."""
    numbers = torch.zeros(distributed.get_world_size(), dtype=torch.int64)
    numbers[distributed.get_rank()] = number
    distributed.all_reduce(numbers)
    return numbers.tolist()


def mean_over_ranks(*numbers: Tensor) -> tuple[Tensor, ...]:
    """Return the means over the ranks, as DDP and FSDP2 take them of the gradients."""
    distributed.all_reduce(sums := torch.stack([number.float() for number in numbers]))
    return (sums / distributed.get_world_size()).unbind()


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
