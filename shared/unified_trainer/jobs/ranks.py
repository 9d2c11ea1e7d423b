"""What the processes of a run settle among themselves."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import Manifest
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.pins import pin_for_neighbours
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.setup import batch_scheduling
from unified_trainer.distributed.world import RankInfo, World
from unified_trainer.engine.protocol import StepBatch
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.allocator import give_back_large_blocks
from unified_trainer.utils.errors import InputError

_NEW, _REFUSED = -1, -2
"""What rank 0 tells the others in place of a step."""


def init_distributed(backend: Backend, rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    if assignment.sharded:
        give_back_large_blocks()
    with batch_scheduling() if rank_info.processes > 1 else nullcontext():
        return backend.load().init_distributed(rank_info, assignment)


@contextmanager
def owning(
    config: RunConfig, world: World, check_fetchable: Callable[[Manifest, str], None]
) -> Iterator[tuple[Checkpoint | None, Mirror | None]]:
    """Rank 0 holds the lock and the mirror, and finds the checkpoint from which all go on."""
    folder, own, mirror = RunFolder(config.output_dir), None, None
    with ExitStack() as stack:
        if world.is_main:
            try:
                mirror = Mirror(config) if config.checkpoint.mirror else None
                stack.enter_context(folder.own())
                if mirror:
                    stack.callback(mirror.close)
                    mirror.fetch(check_fetchable)
                own = _checked_start(folder)
            except InputError:
                world.gather(_REFUSED)  # So that nobody waits for it.
                raise
        step = world.gather(own.manifest.step if own else _NEW)[0]
        if step == _REFUSED:
            raise InputError(f"Rank 0 cannot start the run in {folder.path}. Its message says why.")
        if step != _NEW and not world.is_main:
            world.check_sees(path := folder.checkpoint_path(step))
            own = Checkpoint(path, verified=True)
        yield own, mirror


def _checked_start(folder: RunFolder) -> Checkpoint | None:
    """The newest whole checkpoint. Its best is set aside if that is damaged."""
    own = folder.newest_whole()
    if own and own.manifest.identity is None:
        pin_for_neighbours(folder)
    if own and (best := own.manifest.loop.best) and best.step is not None and best.step != own.manifest.step:
        folder.whole(best.step)
    return own


def with_total_weights(step_batches: Iterator[StepBatch], world: World) -> Iterator[StepBatch]:
    """A process has read only its own rows, but a step's loss is over all."""
    try:
        for step_batch in step_batches:
            yield replace(step_batch, weight=sum(world.gather(round(step_batch.weight))))
    finally:
        if isinstance(step_batches, Generator):
            step_batches.close()
