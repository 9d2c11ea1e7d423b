"""Saves a running engine into its run folder, in the background on request."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor

from safetensors import SafetensorError

from unified_trainer.checkpoint.folder import TensorGroups, write_checkpoint
from unified_trainer.checkpoint.manifest import DataPosition, LoopRecord, Parent, RunState, SourcePosition
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.order import ORDER_VERSION
from unified_trainer.data.sources import RunData
from unified_trainer.engine.protocol import Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.errors import RunError
from unified_trainer.loop.loop import LoopState

log = logging.getLogger(__name__)


class CheckpointSaver:
    """The loop's `Saver`. One save is under way at a time; `close` waits for it."""

    def __init__(
        self, config: RunConfig, data: RunData, environment: dict[str, str], parent: Parent | None
    ) -> None:
        self._config = config
        self._folder = RunFolder(config.output_dir)
        self._recipe = Recipe.for_run(config)
        self._feed = data.feed
        self._tokenizer_files = data.tokenizer.files(config.model.context_length)
        self._environment = environment
        self._parent = parent
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._pending: Future[None] | None = None

    def save(self, engine: Engine, state: LoopState) -> None:
        self.wait()
        recipe, settings = self._recipe, self._config.checkpoint
        kept = recipe.weight_groups + (recipe.slots if settings.save_optimizer_state else ())
        groups = ((group, {name: engine.read(group, name) for name in recipe.names}) for group in kept)
        if settings.save_async:
            self._pending = self._writer.submit(self._commit, self._describe(engine, state), list(groups))
        else:
            self._commit(self._describe(engine, state), groups)

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _describe(self, engine: Engine, state: LoopState) -> RunState:
        counters, at = engine.read_counters(), state.position
        return RunState(
            step=state.step,
            updates=counters.updates,
            backend=self._config.backend,
            environment=self._environment,
            config=self._config,
            loop=LoopRecord(
                loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best
            ),
            data=DataPosition(
                order_version=ORDER_VERSION,
                sources={
                    "train": SourcePosition(identity=self._feed.windows.identity, epoch=at.epoch, row=at.row)
                },
                next_batch_sha256=self._feed.next_batch_sha256(at),
            ),
            parent=self._parent,
        )

    def _commit(self, state: RunState, groups: TensorGroups) -> None:
        path = self._folder.checkpoint_path(state.step)
        try:
            write_checkpoint(path, state, groups, self._tokenizer_files)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Could not save {path}: {error}. Earlier checkpoints are untouched. Free some space or "
                "repair the disk, then run the same command again."
            ) from error
        log.info("Saved %s", path)
        self._folder.prune(self._config.checkpoint, state.loop.best.step if state.loop.best else None)
