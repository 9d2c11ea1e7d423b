"""Decides where a run starts: at the beginning, from its own checkpoint, or from a parent's."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from unified_trainer.checkpoint.file_tasks import verify_together
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, Manifest, Parent
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import (
    BRANCH_ADVICE,
    changes_in,
    check_branch,
    check_pretrained,
    check_resume,
)
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.order import Position
from unified_trainer.distributed.world import SINGLE_PROCESS, World
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.data.continued import check_same_data
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.model_loading import check_tokenizer_fits, load_language_model
from unified_trainer.jobs.resolve.pretrained import load_options_of
from unified_trainer.jobs.train.new_tensors import write_new_tensors
from unified_trainer.jobs.train.pretrained_start import (
    check_same_adapter,
    find_new_tokens,
    report_quantization,
    with_first_states,
)
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import LoopState, Plan, Schedule
from unified_trainer.model_io.loading import CheckpointModel, open_model
from unified_trainer.model_io.restore import load_model, restart_average, restore, restore_state, write_model
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.token_rows import NewTokens
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import sha256_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """The step, the schedule and the tensors with which a run starts."""

    state: LoopState
    last_step: int
    schedule: Schedule
    source: Checkpoint | None = None
    """The checkpoint that gives the tensors."""
    parent: Parent | None = None
    saved: SavedModel | None = None
    """The model that gives the weights: the source, or else the pretrained model."""
    is_continued: bool = False
    """True if the source is the run's own checkpoint."""
    new_tokens: NewTokens = field(default_factory=dict)
    """The tokens of a new fine-tune that its base lacks."""

    @property
    def last_backend(self) -> str | None:
        return self.source.manifest.backend if self.source else None

    @property
    def keeps_single_biases(self) -> bool:
        """Return whether the run began on JAX or MLX in format 1, whose recurrent biases are not torch's."""
        if self.source is None or not self.is_continued:
            return False
        saved = self.source.manifest
        first_backend = saved.identity.stages[0].settings["backend"] if saved.identity else saved.backend
        return saved.began_in_format_1 and first_backend in ("jax", "mlx")

    def plan(self, config: RunConfig, stop_at: int | None) -> Plan:
        return Plan(
            seed=config.seed,
            schedule=self.schedule,
            last_step=self.last_step,
            stop_at=stop_at,
            log_interval=config.training.log_interval,
            eval_steps=config.evaluation.eval_steps,
            save_steps=config.checkpoint.save_steps,
            save_seconds=config.checkpoint.save_every,
            keep_every=config.checkpoint.keep_every,
            patience=config.evaluation.patience,
        )

    def with_best(self, config: RunConfig, none_yet: Best | None) -> "Start":
        """Give the state its best evaluation. A continued run keeps its own, if that measures the same."""
        best = _best_so_far(config, none_yet, self.source) if self.source and self.is_continued else none_yet
        return replace(self, state=self.state._replace(best=best))

    def resolved(self, config: RunConfig, backend: str) -> RunConfig:
        optimizer = config.optimizer.model_copy(update={"schedule_steps": self.schedule.length})
        return config.model_copy(update={"backend": backend, "optimizer": optimizer})

    def load_into(self, engine: Engine, config: RunConfig) -> None:
        if self.source is None:
            self.load_model(engine, config)
            restart_average(engine)
            return
        recipe, saved = Recipe.for_run(config), self.source.manifest
        groups = [name for name in recipe.weight_groups[1:] + recipe.slots if engine.layouts()[name].stored]
        for group in set(groups) - set(saved.tensors):  # Only in a branch that adds an EMA or momentum.
            log.info("The parent has no %s, so it starts anew.", group)
        groups = [group for group in groups if group in saved.tensors]
        if config.model.type == "custom":
            restore(engine, self.source, groups)
        elif config.parallel.shards and not config.model.has_adapter:
            restore_state(engine, self.source, [WEIGHTS, BUFFERS, *groups], lambda: None)
        else:
            restore_state(engine, self.source, groups, lambda: self.load_model(engine, config))
        is_dynamic = config.training.dynamic_loss_scale and self.source.config.training.dynamic_loss_scale
        engine.write_counters(saved.counters(recipe.rule.initial_counters(), keeps_loss_scale=is_dynamic))

    def load_model(self, engine: Engine, config: RunConfig) -> None:
        """Load the saved weights, and initialise the new ones. A user's model comes with its own."""
        model, saved = config.model, self.saved
        if model.type == "custom":
            if saved:
                load_model(engine, saved)
            return
        if saved is None:
            assert model.type != "transformers"
            write_model(engine, ((one.name, one.initial_value(config.seed)) for one in model.parameters()))
            return
        load_language_model(engine, model, saved)
        if not (model.has_adapter and saved.base):
            write_new_tensors(engine, model, saved, self.new_tokens, config.seed)

    def check_can_go_on(self, config: RunConfig) -> None:
        """Refuse what is wrong only if there are steps left to run."""
        slots = Recipe.for_run(self.source.config).slots if self.source else ()
        if self.source and slots and self.source.manifest.tensors.keys().isdisjoint(slots):
            raise InputError(
                f"{self.source.path} was saved with `checkpoint.save_optimizer_state: false`, so no run can "
                "go on from it. It can still be evaluated and exported. Choose a new `output_dir`, and "
                "start afresh or name an earlier checkpoint with that state in `checkpoint.branch_from`."
            )
        optimizer, length, warmup = config.optimizer, self.schedule.length, self.schedule.warmup
        if optimizer.decay_steps and optimizer.decay_steps > length - warmup:
            raise InputError(
                f"`optimizer.decay_steps` is {optimizer.decay_steps}, but after a warm-up of "
                f"{warmup} the schedule ends at step {length}. Lower it, or lengthen the run."
            )
        if self.last_step > length and optimizer.schedule != "constant" and not optimizer.min_learning_rate:
            raise InputError(
                f"The run would go on to step {self.last_step}, but its rate is zero after step {length}, "
                f"where its decay ends. Set `optimizer.schedule_steps={self.last_step}` to stretch the "
                f"decay, or {BRANCH_ADVICE}."
            )


def check_stop_at(stop_at: int | None) -> None:
    if stop_at is not None and stop_at < 1:
        raise InputError(f"`--stop-at` is {stop_at}, but steps count from 1.")


def start_new(config: RunConfig, data: RunData, stop_at: int | None, world: World = SINGLE_PROCESS) -> Start:
    start = branch(config, data, world) if config.checkpoint.branch_from else start_afresh(config, data)
    step = start.state.step
    if start.last_step <= step:
        raise InputError(
            f"The run starts at step {step}, in epoch {start.state.position.epoch + 1}, and would end there. "
            "Raise `training.max_steps` or `training.epochs`: they count from the beginning."
        )
    if stop_at is not None and stop_at <= step:
        raise InputError(f"`--stop-at` is {stop_at}, but the branch starts at step {step}. Raise it.")
    return start


def start_afresh(config: RunConfig, data: RunData) -> Start:
    position = data.feed.after(Position(), config.data.skip_steps)
    start = _start(config, data, LoopState(0, position))
    if config.model.pretrained is None:
        return start
    pretrained = open_model(config.model.pretrained, load_options_of(dict(config.model)))
    new_tokens: NewTokens = {}
    if config.model.type != "custom":
        assert data.tokenizer is not None
        check_same_adapter(pretrained, config.model)
        report_quantization(pretrained, config.model)
        new_tokens = find_new_tokens(config, data.tokenizer, pretrained)
        vocab_size = max(pretrained.config.vocab_size, max(new_tokens, default=0) + 1)
        check_pretrained(pretrained.config.model_copy(update={"vocab_size": vocab_size}), config.model)
    if data.tokenizer:
        check_tokenizer_fits(data.tokenizer, config.data.tokenizer, pretrained)
    return replace(start, saved=with_first_states(pretrained, config.model), new_tokens=new_tokens)


def resume(config: RunConfig, data: RunData, checkpoint: Checkpoint) -> Start:
    saved, before = checkpoint.manifest, checkpoint.config
    if _names_the_parent(config.checkpoint.branch_from, saved.parent):
        as_first_named = {"branch_from": before.checkpoint.branch_from}
        config = config.model_copy(update={"checkpoint": config.checkpoint.model_copy(update=as_first_named)})
    check_resume(before, config)
    check_same_data(config, data, saved, checkpoint.path)
    state = LoopState(saved.step, saved.data.position)
    start = _start(config, data, state, before.optimizer.schedule_steps)
    return replace(_with_source(start, config, checkpoint), parent=saved.parent, is_continued=True)


def check_fetchable(config: RunConfig, data: RunData, manifest: Manifest, where: str) -> None:
    """Refuse to go on from a mirror's checkpoint unless the config asks for the run that made it.

    An empty folder has no identity to compare, and a folder that is behind would lose its own checkpoints.
    """
    before = manifest.config
    assert before is not None
    try:
        check_same_data(config, data, manifest, where)
    except InputError as error:
        raise InputError(
            f"{error} For a branch or a new run, choose a new `checkpoint.mirror`. A copy of the mirror's "
            "files opens as a run folder."
        ) from None
    state = LoopState(manifest.step, manifest.data.position)
    start = _with_warmup_of(manifest, _start(config, data, state, before.optimizer.schedule_steps))
    earlier = _start(before, data, state)
    changed = ["training.precision"]
    if start.last_step < earlier.last_step:
        changed += ["training.max_steps", "training.epochs"]
    if start.last_step <= earlier.last_step and config.optimizer.schedule_steps:
        changed += ["optimizer.schedule_steps"]
    if changes := changes_in(before, config, changed):
        raise InputError(
            f"The run in {where} is not the one that this config asks for: {changes}. For another run, "
            "choose a new `checkpoint.mirror`. To go on from this one, fetch it with its own values and "
            f"`--stop-at {manifest.step}`; they may change after that."
        )
    if start.last_step > manifest.step:
        start.check_can_go_on(config)


def branch(config: RunConfig, data: RunData, world: World = SINGLE_PROCESS) -> Start:
    assert config.checkpoint.branch_from is not None
    try:
        checkpoint = open_checkpoint(config.checkpoint.branch_from)
        parent_config = checkpoint.config
        verify_together(checkpoint, world)
    except InputError as error:
        raise InputError(f"`checkpoint.branch_from`: {error}") from None
    saved = checkpoint.manifest
    check_branch(parent_config, config)
    position = data.feed.branch_position({at.identity: at.position for at in saved.data.sources.values()})
    has_same_order = parent_config.seed == config.seed and parent_config.data.dataflow == config.data.dataflow
    if position is None or not has_same_order:
        log.info("The rows or the seed differ from the parent's, so the data starts at its beginning.")
        position = Position()
    position = data.feed.after(position, config.data.skip_steps)
    state = LoopState(saved.step, position)
    digest = sha256_of(checkpoint.path / MANIFEST)
    parent = Parent(path=str(checkpoint.path), step=saved.step, manifest_sha256=digest)
    return replace(_with_source(_start(config, data, state), config, checkpoint), parent=parent)


def _names_the_parent(path: Path | None, parent: Parent | None) -> bool:
    if path is None or parent is None:
        return False
    manifests = (path / MANIFEST, path / f"checkpoint-{parent.step}" / MANIFEST)
    return any(file.is_file() and sha256_of(file) == parent.manifest_sha256 for file in manifests)


def _best_so_far(config: RunConfig, none_yet: Best | None, checkpoint: Checkpoint) -> Best | None:
    saved = checkpoint.manifest.loop.best
    if saved is None:
        return none_yet
    is_unset = config.evaluation.greater_is_better is None
    if none_yet and is_unset and none_yet.metric == saved.metric:  # Its name may mean otherwise today.
        if none_yet.greater_is_better != saved.greater_is_better:
            extreme = f"{'highest' if saved.greater_is_better else 'lowest'} `{saved.metric}`"
            fix = "To change that, set `evaluation.greater_is_better`"
            log.warning("The run goes on taking the %s as its best. %s.", extreme, fix)
        none_yet = replace(none_yet, greater_is_better=saved.greater_is_better)
    if none_yet and not none_yet.measures_like(saved):
        is_task = any(task.log_name == none_yet.metric for task in config.evaluation.tasks)
        data = "task" if is_task else "validation data"
        log.warning("The %s or metric has changed, so the best model and patience start anew.", data)
        return none_yet
    if saved.step is not None and saved.step != checkpoint.manifest.step:
        lost = saved.step not in RunFolder(config.output_dir).saved_steps()  # Or set aside, by rank 0
        if lost and config.evaluation.load_best_model_at_end:
            log.warning("The best checkpoint is lost, so the best model and patience start anew.")
            return none_yet
    return saved  # Also without validation data, so that retention goes on sparing it.


def _start(config: RunConfig, data: RunData, state: LoopState, saved_length: int | None = None) -> Start:
    """Return a start without tensors. `saved_length` is the `schedule_steps` of the run that goes on."""
    training = config.training
    last_step = training.max_steps or state.step + data.feed.steps_until(state.position, training.epochs or 1)
    length = config.optimizer.schedule_steps or saved_length or last_step
    return Start(state, last_step, Schedule.of(config.optimizer, length))


def _with_warmup_of(saved: Manifest, start: Start) -> Start:
    """Give a start the checkpoint's warm-up if both have one `warmup_ratio`, whatever the length is now."""
    ratio = start.schedule.optimizer.warmup_ratio
    if ratio is not None and saved.plan and saved.config and saved.config.optimizer.warmup_ratio == ratio:
        return replace(start, schedule=replace(start.schedule, warmup=saved.plan.warmup_steps))
    return start


def _with_source(start: Start, config: RunConfig, source: Checkpoint) -> Start:
    """Give a start its tensors and warm-up. An adapter has its recorded base, or the one in the config."""
    model, before = config.model, source.config.model
    options = load_options_of(dict(model))
    if (model.pretrained, model.revision) != (before.pretrained, before.revision):
        options = replace(options, base=model.pretrained)
    return replace(
        _with_warmup_of(source.manifest, start), source=source, saved=CheckpointModel(source, options)
    )
