"""Saves a config's run into its folder."""

from collections.abc import Mapping
from typing import NamedTuple

from unified_trainer.checkpoint.joint_writer import JointWriter
from unified_trainer.checkpoint.manifest import Base, DataPosition, LoopRecord, Parent, RunState
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.checkpoint.texts import texts_of
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import RunData
from unified_trainer.engine.protocol import BUFFERS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.loop.plan import LoopState
from unified_trainer.parallel.share import Share
from unified_trainer.parallel.world import World


class Lineage(NamedTuple):
    """What a run's checkpoints keep of where it came from."""

    parent: Parent | None
    base: Base | None = None
    hub_name: str | None = None
    original_dtype: str = "fp32"
    texts: Mapping[str, str | bytes] = {}


def writer_for(config: RunConfig, world: World, share: Share) -> CheckpointWriter | JointWriter | None:
    """None in a process that has nothing to save."""
    storage, background = config.checkpoint.format, config.checkpoint.save_async
    if share.shards or (storage == "orbax" and world.place.processes > 1):
        return JointWriter(storage, world, share, background=background)
    return CheckpointWriter(storage, background=background) if world.leads else None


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
    ) -> None:
        self._engine = engine
        self._config = config
        self._data = data
        self._texts = texts_of(data, config, lineage.texts)
        self._environment = environment
        self._lineage, self._mirror = lineage, mirror
        self._writer = writer
        self.check, self.close = self._writer.check, self._writer.close

    def wait(self) -> None:
        self._writer.wait()
        if self._mirror:
            self._mirror.finish()

    def save(self, state: LoopState) -> None:
        recipe, settings = Recipe.for_run(self._config), self._config.checkpoint
        folder = RunFolder(self._config.output_dir)
        buffers = () if self._lineage.base else (BUFFERS,)  # Under an adapter, they are the base.

        def then() -> None:
            folder.prune(state.best, settings.save_total_limit, settings.keep_every)
            if self._mirror:
                self._mirror.request()

        self._writer.save(
            folder.checkpoint_path(state.step),
            self._describe(state),
            self._engine,
            (*recipe.weight_groups, *buffers, *(recipe.slots if settings.save_optimizer_state else ())),
            texts=self._texts,
            then=then,
        )

    def _describe(self, state: LoopState) -> RunState:
        counters, feed = self._engine.read_counters(), self._data.feed
        return RunState(
            step=state.step,
            updates=counters.updates,
            backend=self._config.backend,
            environment=self._environment,
            config=self._config,
            loop=LoopRecord(
                loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best
            ),
            data=DataPosition.at(
                state.position,
                feed.identity,
                feed.next_batch_sha256(state.position),
                feed.places(state.position),
            ),
            parent=self._lineage.parent,
            base=self._lineage.base,
            hub_name=self._lineage.hub_name,
            original_dtype=self._lineage.original_dtype,
            has_replies=self._data.has_replies,
        )
