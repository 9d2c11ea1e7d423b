"""Saves a config's run into its folder."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from unified_trainer.checkpoint.joint_writer import JointWriter
from unified_trainer.checkpoint.manifest import (
    Base,
    DataPosition,
    LoopRecord,
    Parent,
    Probe,
    RunIdentity,
    RunState,
)
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.pruner import Pruner
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.order import Position
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import BUFFERS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.model_files import texts_of
from unified_trainer.jobs.run_data import RunData
from unified_trainer.loop.loop import Saver
from unified_trainer.loop.plan import LoopState


class Lineage(NamedTuple):
    """What a run's checkpoints keep of where it came from."""

    identity: RunIdentity
    parent: Parent | None
    base: Base | None = None
    hub_name: str | None = None
    original_dtype: str = "fp32"
    texts: Mapping[str, str | bytes] = {}


def writer_for(
    config: RunConfig, world: World, assignment: DeviceAssignment
) -> CheckpointWriter | JointWriter | None:
    """None in a process that has nothing to save."""
    storage, background = config.checkpoint.format, config.checkpoint.save_async
    if assignment.sharded or (storage == "orbax" and world.rank_info.processes > 1):
        return JointWriter(storage, world, assignment, background=background)
    return CheckpointWriter(storage, background=background) if world.is_main else None


class Bystander(Saver):
    """The `Saver` of a process that writes nothing. It takes part in the probe, which may need all."""

    def __init__(self, probe: Callable[[Position], Probe | None]) -> None:
        self._probe = probe

    def save(self, state: LoopState) -> None:
        self._probe(state.position)

    def check(self) -> None:
        return

    def wait(self) -> None:
        return


class RunSaver:
    """The loop's `Saver`. `close` waits for a background save."""

    def __init__(
        self,
        engine: Engine,
        config: RunConfig,
        data: RunData,
        environment: dict[str, str],
        lineage: Lineage,
        mirror: Mirror | None,
        writer: CheckpointWriter | JointWriter,
        probe: Callable[[Position], Probe | None],
        *,
        is_main: bool,
    ) -> None:
        self._engine = engine
        self._config = config
        self._data = data
        self._texts = texts_of(data, config, lineage.texts)
        self._environment, self._system_prompt = environment, data.findings.system_prompt
        self._lineage, self._mirror = lineage, mirror
        self._writer, self._probe = writer, probe
        self._folder = RunFolder(config.output_dir)
        self._pruner = Pruner(self._folder, self._prune, background=config.checkpoint.save_async)
        self._leads = is_main

    def save(self, state: LoopState) -> None:
        recipe, settings = Recipe.for_run(self._config), self._config.checkpoint
        buffers = () if self._lineage.base else (BUFFERS,)  # Under an adapter, they are the base.
        self._writer.wait()
        self._pruner.wait()  # So the disk needs room for only one checkpoint beyond the limit.
        self._writer.save(
            self._folder.free_path(state.step) if self._leads else self._folder.checkpoint_path(state.step),
            self._describe(state),
            self._engine,
            (*recipe.weight_groups, *buffers, *(recipe.slots if settings.save_optimizer_state else ())),
            texts=self._texts,
            then=lambda: self._pruner.written(state),
        )

    def confirm(self, step: int) -> None:
        self._pruner.sound_step = step

    def discard_unconfirmed(self) -> None:
        self._writer.wait()
        self._pruner.discard_unconfirmed()

    def check(self) -> None:
        self._writer.check()
        self._pruner.check()

    def wait(self) -> None:
        self._writer.wait()
        self._pruner.wait()
        if self._mirror:
            self._mirror.finish(self._pruner.sound_step)

    def close(self) -> None:
        self._writer.close()
        self._pruner.close()

    def _prune(self, state: LoopState) -> None:
        settings = self._config.checkpoint
        limit, keep_every = settings.save_total_limit, settings.keep_every
        steps = self._folder.prune(state.best, limit, keep_every, up_to=state.step)
        if self._mirror:
            self._mirror.request(steps, state.step)

    def _describe(self, state: LoopState) -> RunState:
        counters, feed = self._engine.read_counters(), self._data.feed
        return RunState(
            step=state.step,
            updates=counters.updates,
            backend=self._config.backend,
            environment=self._environment,
            config=self._config,
            identity=self._lineage.identity,
            loop=LoopRecord(
                loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best
            ),
            data=DataPosition.at(
                state.position,
                feed.identity,
                feed.next_batch_sha256(state.position),
                feed.places(state.position),
            ),
            probe=self._probe(state.position),
            parent=self._lineage.parent,
            base=self._lineage.base,
            hub_name=self._lineage.hub_name,
            original_dtype=self._lineage.original_dtype,
            has_replies=self._data.has_replies,
            system_prompt=self._system_prompt,
        )
