"""Saves a config's run into its folder."""

from unified_trainer.checkpoint.manifest import DataPosition, LoopRecord, Parent, RunState
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import RunData
from unified_trainer.engine.protocol import BUFFERS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.loop.plan import LoopState


class RunSaver:
    """The loop's `Saver`. `close` waits for a background save."""

    def __init__(
        self,
        engine: Engine,
        config: RunConfig,
        data: RunData,
        environment: dict[str, str],
        parent: Parent | None,
    ) -> None:
        self._engine = engine
        self._config = config
        self._feed = data.feed
        context = getattr(config.model, "context_length", None)
        self._texts = data.tokenizer.files(context) if data.tokenizer else {}
        if template := config.data.chat_template or (data.tokenizer and data.tokenizer.chat_template):
            self._texts["chat_template.jinja"] = template
        self._environment = environment
        self._parent = parent
        self._writer = CheckpointWriter(config.checkpoint.format, background=config.checkpoint.save_async)
        self.check, self.wait, self.close = self._writer.check, self._writer.wait, self._writer.close

    def save(self, state: LoopState) -> None:
        recipe, settings = Recipe.for_run(self._config), self._config.checkpoint
        folder = RunFolder(self._config.output_dir)
        self._writer.save(
            folder.checkpoint_path(state.step),
            self._describe(state),
            self._engine,
            (*recipe.weight_groups, BUFFERS, *(recipe.slots if settings.save_optimizer_state else ())),
            texts=self._texts,
            then=lambda: folder.prune(state.best, settings.save_total_limit, settings.keep_every),
        )

    def _describe(self, state: LoopState) -> RunState:
        counters, feed = self._engine.read_counters(), self._feed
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
            parent=self._parent,
        )
