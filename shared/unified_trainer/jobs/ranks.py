"""Sets up the processes of a config's run."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.setup import batch_scheduling
from unified_trainer.distributed.world import RankInfo, World
from unified_trainer.engine.protocol import StepBatch
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.allocator import mmap_large_blocks


def early_backend(config: RunConfig) -> Backend | None:
    """Choose the backend if even the data may depend on it: for a user's model, or on several devices."""
    if config.model.type != "custom" and config.parallel.devices == 1:
        return None
    backend = choose_backend(config.backend, RunFolder(config.output_dir).last_backend(), config.model)
    if config.parallel.shards:
        backend.check_can_train(config)
    return backend


def init_distributed(
    config: RunConfig, backend: Backend | None, rank_info: RankInfo
) -> tuple[World, DeviceAssignment]:
    """Connect this process to the others, and return them with the devices of this one."""
    if backend is None:
        return World(), SINGLE_DEVICE
    devices, shards = config.parallel.devices, config.parallel.shards
    assignment = rank_info.assignment(devices, one_device_each=backend.process_per_device, shards=shards)
    if devices == 1:
        return World(), assignment
    if assignment.sharded:
        mmap_large_blocks()
    with batch_scheduling() if rank_info.processes > 1 else nullcontext():
        return backend.load().init_distributed(rank_info, assignment), assignment


def with_total_weights(step_batches: Iterator[StepBatch], world: World) -> Iterator[StepBatch]:
    """Yield each batch with the weight of all processes' rows, since a step's loss is over them all."""
    try:
        for step_batch in step_batches:
            yield replace(step_batch, weight=sum(world.gather(round(step_batch.weight))))
    finally:
        if isinstance(step_batches, Generator):
            step_batches.close()
