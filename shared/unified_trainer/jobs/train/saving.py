"""Opens the checkpoints of a config's run, and saves its state in them."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unified_trainer.checkpoint.file_tasks import run_part
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import (
    Base,
    DataPosition,
    Frozen,
    PlanRecord,
    RunIdentity,
    RunState,
    Stage,
)
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.pins import BASE_COPY, keep_base, pin_for_neighbours
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.shared_folder import SharedRunFolder
from unified_trainer.checkpoint.writer import WriteOptions
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import BUFFERS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.train.checkpoint_files import checkpoint_files
from unified_trainer.jobs.train.probe import Prober
from unified_trainer.jobs.train.start import Start, check_fetchable
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.loading import CheckpointModel, base_record
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.source_files import (
    FileContents,
)
from unified_trainer.utils.errors import InputError

_NEW, _REFUSED = -1, -2
"""The codes that rank 0 sends to the others instead of a step."""


@contextmanager
def open_checkpoints(
    config: RunConfig, data: RunData, world: World, assignment: DeviceAssignment
) -> Iterator[tuple[CheckpointManager[RunFolder], Checkpoint | None]]:
    """Yield the run's manager, and the checkpoint from which all go on.

    Rank 0 locks the folder and takes every decision. The others check, upload and fetch the files it names.
    """
    folder, settings = SharedRunFolder(config.output_dir, world.peers), config.checkpoint
    if not world.is_main:
        world.peers.serve(partial(run_part, folder.path, settings.mirror))
    options = WriteOptions(settings.format, background=settings.save_async, is_main=world.is_main)
    if assignment.sharded or (settings.format == "orbax" and world.rank_info.processes > 1):
        options = replace(options, writers=world, assignment=assignment)
    retention = Retention(settings.save_total_limit, settings.keep_every)
    checkpoints = CheckpointManager[RunFolder](folder, retention, options, awaits_confirmation=True)
    resumed = None
    with ExitStack() as stack:
        try:
            if world.is_main:
                if settings.mirror:
                    checkpoints.mirror = Mirror(config, partial(check_fetchable, config, data), folder)
                stack.enter_context(folder.lock())
                resumed = stack.enter_context(closing(checkpoints)).resume()
            if resumed and resumed.manifest.identity is None:  # Format 1
                pin_for_neighbours(folder.path)
            if resumed and (best := resumed.manifest.best_step) is not None and best != resumed.manifest.step:
                folder.open_intact(best)  # This sets it aside if it is damaged.
        except InputError:
            world.gather(_REFUSED)  # So that nobody waits for rank 0.
            raise
        step = world.gather(resumed.manifest.step if resumed else _NEW)[0]
        if step == _REFUSED:
            raise InputError(f"Rank 0 cannot start the run in {folder.path}. Its message says why.")
        if step != _NEW and not world.is_main:
            world.check_shared_folder(folder.checkpoint_path(step))
            resumed = Checkpoint(folder.checkpoint_path(step))
            resumed.mark_verified()
        yield checkpoints, resumed


@dataclass
class RunSaver:
    """Gives the manager the tensors, the files and the state of a config's run."""

    checkpoints: CheckpointManager[RunFolder]
    engine: Engine
    config: RunConfig
    data: RunData
    environment: dict[str, str]
    start: Start
    prober: Prober
    objective_files: FileContents
    frozen: Frozen | None

    def __post_init__(self) -> None:
        config, start = self.config, self.start
        self._fields: dict[str, Any] = {
            "backend": config.backend,
            "environment": self.environment,
            "config": config,
            "identity": _next_identity(config, start),
            "plan": PlanRecord(last_step=start.last_step, warmup_steps=start.schedule.warmup),
            "parent": start.parent,
            "has_replies": self.data.has_replies,
            "system_prompt": self.data.findings.system_prompt,
            "frozen": self.frozen,
        }
        """The fields of `RunState` that are the same in each checkpoint."""
        if start.saved and config.model.type != "custom":
            self._fields |= {"hub_name": start.saved.hub_name, "original_dtype": start.saved.original_dtype}
            if config.model.has_adapter:
                self._fields["base"] = self._keep_base(start.saved)
        self._files = {**checkpoint_files(config, self.data, start.saved), **self.objective_files}

    def save(self, state: LoopState) -> None:
        folder, options = self.checkpoints.store, self.checkpoints.options
        if not (options.is_main or options.writers):
            self.prober.record(state.position)  # It writes nothing, but the probe may need all processes.
            return
        recipe = Recipe.for_run(self.config)
        buffers = () if "base" in self._fields else (BUFFERS,)  # Under an adapter, they are the base.
        slots = recipe.slots if self.config.checkpoint.save_optimizer_state else ()
        groups = (*recipe.weight_groups, *buffers, *slots)
        path = folder.free_path(state.step) if options.is_main else folder.checkpoint_path(state.step)
        self.checkpoints.save(path, self._describe(state), self.engine, groups, texts=self._files)

    def _describe(self, state: LoopState) -> RunState:
        feed, position = self.data.feed, state.position
        counters, next_batch = self.engine.read_counters(), feed.next_batch_sha256(position)
        data = DataPosition.at(position, feed.identity, next_batch, feed.source_positions(position))
        return RunState.at(state, counters, data, probe=self.prober.record(position), **self._fields)

    def _keep_base(self, saved: SavedModel) -> Base:
        """Return the record of the adapter's base, which the main process protects from pruning."""
        recorded = self.start.source.manifest.base if self.start.source else None
        brought = recorded.brought_adapter if recorded else saved.base is not None
        folder = self.config.output_dir
        base = base_record(saved, folder, brought_adapter=brought)
        model, is_main = saved.base or saved, self.checkpoints.options.is_main
        if is_main and isinstance(model, CheckpointModel) and keep_base(model.checkpoint, folder):
            return base.model_copy(update={"from_run": BASE_COPY})
        return base


def _next_identity(config: RunConfig, start: Start) -> RunIdentity:
    """Return the identity of a new run, or that of a continued one with the stage that begins."""
    stage, new_id = Stage.of(config, start.state.step + 1), uuid.uuid4().hex
    if not (start.source and start.is_continued):
        return RunIdentity(id=new_id, stages=(stage,))
    resumed = start.source.manifest
    identity = resumed.identity or RunIdentity(id=new_id, began_in_format_1=True, stages=resumed.stages)
    if identity.stages[-1].settings == stage.settings:
        return identity
    return identity.model_copy(update={"stages": (*identity.stages, stage)})
