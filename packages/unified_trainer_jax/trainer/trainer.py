"""`Trainer`: runs the core's loop on a user's model, and tells callbacks what happens."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import jax
import optax

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.config.schema import Storage
from unified_trainer.data.order import Position
from unified_trainer.dataflow.profiles import Dataflow, flatten_options, make_splits
from unified_trainer.dataflow.source import BatchSource, EpochFeed
from unified_trainer.engine.protocol import EMA, EpochEnd, StepBatch
from unified_trainer.engine.user_loss import Loss
from unified_trainer.fit.locations import TrainerFolder
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.factory import open_loggers
from unified_trainer.loggers.tables import Record
from unified_trainer.loop.best import Best
from unified_trainer.loop.bookkeeper import Ranks
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import ENDLESS, LoopState
from unified_trainer.model_io.restore import restore
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.console import shows_progress
from unified_trainer.utils.errors import InputError, Interrupted, RunError, check_choice
from unified_trainer.utils.signals import StopRequest, stop_on_signals, until_stopped
from unified_trainer_jax._plugin import LOSS_EXTRAS
from unified_trainer_jax.custom import adapt
from unified_trainer_jax.model_graph import split_model
from unified_trainer_jax.optimizer import UserOptimizer
from unified_trainer_jax.tensors import copied
from unified_trainer_jax.trainer import saving
from unified_trainer_jax.trainer.batches import BatchTransfer, feed
from unified_trainer_jax.trainer.callbacks import HOOKS, Reporter, check_callback, has_hook
from unified_trainer_jax.trainer.config import (
    DatasetConfig,
    TrainingConfig,
    build_plan,
    check_arguments,
    saves_checkpoints,
    update_rule,
)
from unified_trainer_jax.trainer.evaluation import Evaluator
from unified_trainer_jax.trainer.history import HistoryRecorder
from unified_trainer_jax.trainer.multi_step import MultiStepEngine
from unified_trainer_jax.trainer.state import TrainerState
from unified_trainer_jax.trainer.state_sync import StateSync

Function = Callable[..., Any]


class Trainer(TrainerState):
    """Trains an NNX module, Linen's variables or a pytree, in place as far as its containers allow.

    `loss_fn(model, batch)` returns a scalar or `(scalar, metrics)`, and gets `rng`, `rngs` and `train` if it
    names them. `compute_metrics` is called like it for each validation batch. With `finalize_metrics` it may
    give arrays, which that function gets joined over all batches. `patience` stops after so many evaluations
    in a row without a new best. `progress` shows a bar; None does so in a terminal or a notebook. `options`
    are those of the dataflow, and `dataflow` holds the names that they use.
    """

    def __init__(
        self,
        model: Any,
        training_config: TrainingConfig,
        dataset_config: DatasetConfig,
        *,
        loss_fn: Function,
        loss_has_aux: bool = False,
        callbacks: Any = None,
        compute_metrics: Function | None = None,
        finalize_metrics: Function | None = None,
        patience: int | None = None,
        checkpoint_format: Storage = "orbax",
        dataflow: Dataflow | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        config, data = training_config, dataset_config
        check_arguments(config, data, loss_has_aux, patience, compute_metrics, finalize_metrics, progress)
        check_choice("`checkpoint_format`", checkpoint_format, get_args(Storage))
        self.model = model
        self._config, self._data = config, data
        self._patience, self._storage, self._progress = patience, checkpoint_format, progress
        self._callbacks: list[Any] = []
        self._by_hook: dict[str, list[Any]] = {}
        if not isinstance(callbacks, Sequence):
            callbacks = [] if callbacks is None else [callbacks]
        for callback in callbacks:
            self.add_callback(callback)
        loss = Loss(loss_fn, takes_model=True, extras=LOSS_EXTRAS, any_name=True)
        self._loss = adapt(loss, needs_metrics=loss_has_aux)
        splits = make_splits(dataflow or Dataflow(), flatten_options(options), loss, self)
        train, held_out = data.train_dataloader, data.validation_dataloader
        self._source = BatchSource(train, splits["train"], "train_dataloader", seed=config.seed, strict=False)
        self._evaluator = None
        if held_out is not None:
            source = BatchSource(held_out, splits["validation"], "validation_dataloader", seed=config.seed)
            self._evaluator = Evaluator(source, data.prefetch_size, compute_metrics, finalize_metrics)
        self._folder = TrainerFolder(as_user_path(Path(config.output_dir))) if config.output_dir else None
        self._recorder = HistoryRecorder(config, splits["train"].reduce, self._notify, self._by_hook)
        metric = f"eval_{config.metric_for_best_model.removeprefix('eval_')}"
        self._no_best = Best.of(metric, config.greater_is_better)
        self._recorder.state = LoopState(position=Position(), best=self._no_best)
        self._sync: StateSync | None = None
        self._is_training = False
        self._calling: set[tuple[int, str]] = set()

    @property
    def training_config(self) -> TrainingConfig:
        return self._config

    @property
    def dataset_config(self) -> DatasetConfig:
        return self._data

    @property
    def callbacks(self) -> list[Any]:
        return list(self._callbacks)

    def add_callback(self, callback: Any) -> None:
        check_callback(callback)
        self._set_callbacks([*self._callbacks, callback])

    def remove_callback(self, callback: Any) -> None:
        if not any(added is callback for added in self._callbacks):
            raise InputError(f"{callback!r} is not among the trainer's callbacks.")
        self._set_callbacks([added for added in self._callbacks if added is not callback])

    def _set_callbacks(self, callbacks: list[Any]) -> None:
        self._callbacks = callbacks
        self._by_hook.clear()
        for hook in HOOKS:
            if listeners := [callback for callback in callbacks if has_hook(callback, hook)]:
                self._by_hook[hook] = listeners

    @property
    def ema(self) -> Any:
        """A new model with a copy of the averaged weights, which are fp32."""
        if not (self._config.ema_decay and self._has_trained):
            why = "before `train`" if self._config.ema_decay else "without `ema_decay`"
            raise RuntimeError(f"There is no EMA of the weights {why}.")
        engine = self._recorder.engine
        return engine.graph.merge(copied(engine.tensors[EMA] | engine.buffers, engine.mesh))

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | None = None) -> None:
        """Go on to `max_steps`, or through one epoch. It resumes from a checkpoint's path, or `"latest"`.

        If the run saves, SIGTERM and Ctrl-C save first and then raise `Interrupted`, and a run that has died
        raises `RunError` and keeps its last sound checkpoint.
        """
        config, recorder = self._config, self._recorder
        if config.eval_strategy != "no":
            self._require_evaluator()
        self._prepare()
        with ExitStack() as stack:
            stack.enter_context(self._syncing())
            folder = self._folder if saves_checkpoints(config) else None
            if folder and jax.process_index() == 0:
                stack.enter_context(folder.lock())
            self._start(resume_from_checkpoint, folder)
            self._has_trained = self._is_training = True
            stack.callback(setattr, self, "_is_training", False)
            request = self._run(stack, folder, is_resumed=resume_from_checkpoint is not None)
            if request.signal_number is not None:
                raise Interrupted(request.signal_number, recorder.state.step)
            if config.load_best_model_at_end:
                self._load_best()
            self._notify("on_train_end")

    def evaluate(self) -> dict[str, float]:
        """Return `eval_loss` and the metrics of the current weights. They are logged, but never the best."""
        self._require_evaluator()
        self._prepare()
        with self._syncing():
            metrics = self._evaluate(self._recorder.state)
            self._recorder.evaluated(self._recorder.state, metrics)
        return Record(metrics)

    def _prepare(self) -> None:
        if self._sync:
            self._sync.update_engine(self.model, restarts_average=not self._has_trained)
            return
        config, graph = self._config, split_model(self.model)
        if not graph.trained:
            raise InputError("The model has no floating-point parameter to train.")
        jit_compile = bool(config.jit_compile)
        learning_rate = config.schedule or config.learning_rate
        optimizer = config.optimizer or optax.adamw(learning_rate, weight_decay=config.weight_decay)
        engine = MultiStepEngine(
            graph,
            self.model,
            self._loss,
            UserOptimizer(optimizer, graph),
            rule=update_rule(config),
            ema_decay=config.ema_decay,
            jit_compile=jit_compile,
        )
        self._to_device = BatchTransfer(self._data.batch_sharding, engine.mesh, jit_compile=jit_compile)
        self._recorder.engine, self._sync = engine, StateSync(engine, self.model)
        accumulation = config.gradient_accumulation_steps
        self._epochs = EpochFeed(self._source, self._to_device, accumulation, ahead=self._data.prefetch_size)

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        """Give the model the newest weights and close the reporters, however the block ends."""
        assert self._sync is not None
        try:
            yield
        finally:
            self.model = self._sync.update_model(self.model)
            for callback in self._callbacks:
                if isinstance(callback, Reporter) and not self._is_training:
                    callback.close()

    def _start(self, source: Any, folder: TrainerFolder | None) -> None:
        recorder = self._recorder
        if source is not None:
            checkpoint = saving.find(source, self._folder)
            if folder and folder.saved_steps() and checkpoint.path.resolve().parent != folder.path.resolve():
                raise FileExistsError(
                    f"{folder.path} holds checkpoints, but {checkpoint.path} is not among them. Go on from "
                    "its own with `train('latest')`, or choose another `output_dir`."
                )
            recorder.read()
            saving.resume(checkpoint, recorder, self._no_best)
            self._resumed = checkpoint
        elif folder and not recorder.state.step and (steps := folder.saved_steps()):
            raise FileExistsError(
                f"{folder.checkpoint_path(steps[-1])} is there already. Go on from it with "
                "`train('latest')`, or choose another `output_dir`."
            )

    def _run(self, stack: ExitStack, folder: TrainerFolder | None, *, is_resumed: bool) -> StopRequest:
        config, recorder, state = self._config, self._recorder, self._recorder.state
        has_had_its_epoch = is_resumed and config.max_steps is None and not state.position.row
        if has_had_its_epoch or state.step >= (config.max_steps or ENDLESS):
            folder = None  # With no step to run, nothing in it changes.
        saver = health = None
        request, ranks = StopRequest(), Ranks()
        if folder:
            saver = saving.TrainerSaver(folder, recorder, self._epochs, self._storage)
            stack.callback(saver.checkpoints.close)
            health = self._build_health()
            request = stack.enter_context(stop_on_signals())
        if jax.process_index() == 0:
            self._open_logs(stack, folder.path if folder else None, is_new=not (is_resumed or state.step))
        items: Iterable[StepBatch | EpochEnd] = ()
        if not has_had_its_epoch:
            items = feed(self._epochs, state.position, state.step, repeats=bool(config.max_steps))
        if folder and jax.process_count() > 1:
            shared = saving.SharedStop(request, recorder.engine.mesh)
            request, ranks = shared.request, Ranks(any=shared.agree)
        else:
            items = until_stopped(items, request)
        recorder.state = Loop(
            recorder.engine,
            items,
            build_plan(config, self._patience),
            state,
            evaluate=self._evaluate,
            save=saver.save if saver else None,
            checkpoints=saver.checkpoints if saver else None,
            listener=recorder,
            stop_requested=request,
            ranks=ranks,
            health=health,
        ).run()
        if folder and health and health.cause_of_death:
            raise RunError(
                f"The run has died by step {recorder.state.step}: {health.cause_of_death}. Its sound "
                f"checkpoints stay in {folder.path}. Check the loss and the data, or lower the learning rate."
            )
        if saver and saver.has_saved and health:
            saver.checkpoints.prune(recorder.state.best, up_to=health.sound_step)
        return request

    def _build_health(self) -> Health:
        config, engine = self._config, self._recorder.engine
        # A user's optimizer may skip steps itself, so one NaN does not prove that the weights are lost.
        rule = replace(update_rule(config), skip_non_finite=config.skip_non_finite or bool(config.optimizer))
        return Health(
            engine,
            rule,
            self.global_step,
            most_unread=256,  # Its steps may take microseconds.
            read=lambda result: engine.request([result])()[1:],
        )

    def _open_logs(self, stack: ExitStack, folder: Path | None, *, is_new: bool) -> None:
        if folder and is_new:
            keep_logs_aside(folder)
        progress = (self._config.max_steps, "rows") if shows_progress(self._progress) else None
        loggers = open_loggers(folder, self.global_step, progress=progress, constants={"backend": "jax"})
        self._recorder.loggers = stack.enter_context(loggers)
        stack.callback(setattr, self._recorder, "loggers", ())
        if folder:
            stack.callback(self._recorder.catch_up)

    def _load_best(self) -> None:
        path = self.best_model_checkpoint
        if path is None:
            raise InputError(
                f"`load_best_model_at_end` finds no best checkpoint: `{self._no_best.metric}` was never "
                "evaluated to a finite value, or that checkpoint is gone. The model has the last step's "
                "weights."
            )
        restore(self._recorder.engine, Checkpoint(Path(path)), saving.ema_groups(self._config))

    def _require_evaluator(self) -> Evaluator:
        if self._evaluator is None:
            raise InputError("Evaluation needs a `validation_dataloader`. Give one in `DatasetConfig`.")
        return self._evaluator

    def _evaluate(self, state: LoopState) -> dict[str, float]:
        evaluator = self._require_evaluator()
        return evaluator(self._recorder.engine, self._to_device, state)

    def _notify(self, hook: str, **arguments: Any) -> None:
        assert self._sync is not None
        for callback in self._by_hook.get(hook, ()):
            if (id(callback), hook) in self._calling:  # It has called `evaluate`, which logs.
                continue
            reads_model = type(callback).__module__ != Reporter.__module__
            if reads_model:
                self.model = self._sync.update_model(self.model)
            self._calling.add((id(callback), hook))
            try:
                getattr(callback, hook)(self, **arguments)
            finally:
                self._calling.remove((id(callback), hook))
            if reads_model:
                self._sync.update_engine(self.model, restarts_average=not self.global_step)
