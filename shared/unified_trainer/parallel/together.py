"""What the processes of a run settle among themselves."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace

from unified_trainer.allocator import give_back_large_blocks
from unified_trainer.backends import Backend
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import Manifest
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.pins import pin_for_neighbours
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.protocol import Draw
from unified_trainer.errors import InputError
from unified_trainer.parallel.share import Share
from unified_trainer.parallel.world import Place, World

_NEW, _REFUSED = -1, -2
"""What rank 0 tells the others in place of a step."""


def meet(backend: Backend, place: Place, share: Share) -> World:
    if share.shards:
        give_back_large_blocks()
    with _patient_threads() if place.processes > 1 else nullcontext():
        return backend.load().join(place, share)


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start within this do not push others off a core when they wake.

    Gloo's would, and would then spin on a lock that the other holds, which halves the speed of a busy CPU.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def owning(
    config: RunConfig, world: World, check_fetchable: Callable[[Manifest, str], None]
) -> Iterator[tuple[Checkpoint | None, Mirror | None]]:
    """Rank 0 holds the lock and the mirror, and finds the checkpoint from which all go on."""
    folder, own, mirror = RunFolder(config.output_dir), None, None
    with ExitStack() as stack:
        if world.leads:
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
        if step != _NEW and not world.leads:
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


def with_total_weights(draws: Iterator[Draw], world: World) -> Iterator[Draw]:
    """A process has read only its own rows, but a step's loss is over all."""
    try:
        for draw in draws:
            yield replace(draw, weight=sum(world.gather(round(draw.weight))))
    finally:
        if isinstance(draws, Generator):
            draws.close()


@contextmanager
def quiet_unless(leads: bool) -> Iterator[None]:
    """So that each message comes once."""
    log = logging.getLogger("unified_trainer")
    level = log.level
    log.setLevel(level if leads else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
