"""Starts and connects the processes of a run on several devices."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.locate import config_to_continue
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.launch import launch
from unified_trainer.distributed.world import RankInfo, World, batch_scheduling
from unified_trainer.jobs.train.callback_relay import answer_event
from unified_trainer.jobs.train.callbacks import Callbacks
from unified_trainer.jobs.train.handover import parity_command
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.allocator import mmap_large_blocks
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

_KEPT = {
    "data": {"seq_len", "overlong", "chat_template"},
    "training": {"precision", "loss_scale", "chunk_length"},
}
"""What `resolve_data_defaults` and `keep_precision` take from the run that goes on."""


def early_backend(config: RunConfig) -> Backend | None:
    """Choose the backend before the data is opened, if the model is a user's or on several devices."""
    if config.model.type != "custom" and config.parallel.devices == 1:
        return None
    backend = choose_backend(config.backend, RunFolder(config.output_dir).last_backend(), config.model)
    if config.parallel.shards:
        backend.check_can_train(config)
    return backend


def connect_processes(
    config: RunConfig, backend: Backend | None, rank_info: RankInfo
) -> tuple[World, DeviceAssignment]:
    """Connect to the other processes, and return the world and this process's devices."""
    if backend is None:
        return World(), SINGLE_DEVICE
    devices, shard_size = config.parallel.devices, config.parallel.shard_count
    assignment = rank_info.assignment(
        devices, one_device_each=backend.process_per_device, shard_size=shard_size
    )
    if devices == 1:
        return World(), assignment
    if assignment.sharded:
        mmap_large_blocks()
    with batch_scheduling() if rank_info.processes > 1 else nullcontext():
        return backend.load().init_distributed(rank_info, assignment), assignment


def continued_on_all_ranks(config: RunConfig, world: World) -> RunConfig | None:
    """Return the config with the stored values that a continued run keeps, or None for a new run.

    Rank 0 reads them, since the others may not reach the mirror.
    """
    stored = config_to_continue(config) if world.is_main else None
    if (values := world.broadcast(stored and stored.model_dump(mode="json", include=_KEPT))) is None:
        return None
    sections = {name: getattr(config, name).model_copy(update=fields) for name, fields in values.items()}
    return config.model_copy(update=sections)


def train_in_new_processes(
    config: RunConfig, callbacks: Callbacks, stop_at: int | None, progress: bool, parity: str
) -> dict[str, Any]:
    """Train in a process for each device, and return the fields of rank 0's `TrainResult`."""
    job: dict[str, Any] = {"config": config.model_dump(mode="json"), "stop_at": stop_at, "progress": progress}
    job |= {"log_level": log.getEffectiveLevel(), "events": list(callbacks.hooks)}
    serve = partial(answer_event, callbacks) if callbacks.hooks else None
    try:
        result = launch(job, config.parallel.devices, serve)
    except InputError as error:  # The processes do not know the config's file.
        error.args = (str(error).replace(parity_command(config), parity),)
        raise
    return result | {"checkpoint": Path(result["checkpoint"])}
