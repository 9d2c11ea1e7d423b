"""Opens the checkpoints of a config's run, and says what each of them holds."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import DataPosition, RunState
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.pins import pin_for_neighbours
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.writer import WriteOptions
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import BUFFERS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.model_files import checkpoint_files
from unified_trainer.jobs.probe import Prober
from unified_trainer.jobs.run_data import RunData
from unified_trainer.jobs.start import Lineage, check_fetchable
from unified_trainer.loop.plan import LoopState
from unified_trainer.utils.errors import InputError

_NEW, _REFUSED = -1, -2
"""The codes that rank 0 sends to the others instead of a step."""


@contextmanager
def open_checkpoints(
    config: RunConfig, data: RunData, world: World, assignment: DeviceAssignment
) -> Iterator[tuple[CheckpointManager[RunFolder], Checkpoint | None]]:
    """Yield the run's manager, and the checkpoint from which all go on. Rank 0 locks the folder."""
    folder, resumed = RunFolder(config.output_dir), None
    with ExitStack() as stack:
        try:
            checkpoints = _build_manager(config, data, world, assignment)
            if world.is_main:
                stack.enter_context(folder.lock())
                resumed = stack.enter_context(closing(checkpoints)).resume()
                if resumed:
                    _check_related_checkpoints(folder, resumed)
        except InputError:
            world.gather(_REFUSED)  # So that nobody waits for rank 0.
            raise
        step = world.gather(resumed.manifest.step if resumed else _NEW)[0]
        if step == _REFUSED:
            raise InputError(f"Rank 0 cannot start the run in {folder.path}. Its message says why.")
        if step != _NEW and not world.is_main:
            world.check_shared_folder(folder.checkpoint_path(step))
            resumed = Checkpoint(folder.checkpoint_path(step), verified=True)
        yield checkpoints, resumed


def _build_manager(
    config: RunConfig, data: RunData, world: World, assignment: DeviceAssignment
) -> CheckpointManager[RunFolder]:
    settings, mirror = config.checkpoint, None
    if settings.mirror and world.is_main:
        mirror = Mirror(config, partial(check_fetchable, config, data))
    options = WriteOptions(settings.format, background=settings.save_async, is_main=world.is_main)
    if assignment.sharded or (settings.format == "orbax" and world.rank_info.processes > 1):
        options = replace(options, writers=world, assignment=assignment)
    folder = RunFolder(config.output_dir)
    retention = Retention(settings.save_total_limit, settings.keep_every)
    return CheckpointManager(folder, retention, options, awaits_confirmation=True, mirror=mirror)


def _check_related_checkpoints(folder: RunFolder, resumed: Checkpoint) -> None:
    """Pin the adapters' bases in a run of format 1, and set the best checkpoint aside if it is damaged."""
    manifest = resumed.manifest
    if manifest.identity is None:
        pin_for_neighbours(folder)
    if manifest.best_step is not None and manifest.best_step != manifest.step:
        folder.first_intact([manifest.best_step])


@dataclass
class RunSaver:
    """Gives the manager the tensors, the files and the state of a config's run."""

    checkpoints: CheckpointManager[RunFolder]
    engine: Engine
    config: RunConfig
    data: RunData
    environment: dict[str, str]
    lineage: Lineage
    prober: Prober

    def __post_init__(self) -> None:
        self._files = checkpoint_files(self.data, self.config, self.lineage.files)

    def save(self, state: LoopState) -> None:
        folder, options = self.checkpoints.store, self.checkpoints.options
        if not (options.is_main or options.writers):
            self.prober.record(state.position)  # It writes nothing, but the probe may need all processes.
            return
        recipe = Recipe.for_run(self.config)
        buffers = () if self.lineage.base else (BUFFERS,)  # Under an adapter, they are the base.
        slots = recipe.slots if self.config.checkpoint.save_optimizer_state else ()
        groups = (*recipe.weight_groups, *buffers, *slots)
        path = folder.free_path(state.step) if options.is_main else folder.checkpoint_path(state.step)
        self.checkpoints.save(path, self._describe(state), self.engine, groups, texts=self._files)

    def _describe(self, state: LoopState) -> RunState:
        feed, position, lineage = self.data.feed, state.position, self.lineage
        return RunState.at(
            state,
            self.engine.read_counters(),
            DataPosition.at(
                position, feed.identity, feed.next_batch_sha256(position), feed.source_positions(position)
            ),
            backend=self.config.backend,
            environment=self.environment,
            config=self.config,
            identity=lineage.identity,
            probe=self.prober.record(position),
            parent=lineage.parent,
            base=lineage.base,
            hub_name=lineage.hub_name,
            original_dtype=lineage.original_dtype,
            has_replies=self.data.has_replies,
            system_prompt=self.data.findings.system_prompt,
        )
