"""Calls the core's bookkeeping from inside `lightning.Trainer.fit`, in each of its processes."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from unified_trainer.data.order import Position
from unified_trainer.engine.protocol import EpochEnd, Step, StepBatch, StepResult
from unified_trainer.loop.bookkeeper import Bookkeeper, Ranks
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.signals import stop_on_signals
from unified_trainer_lightning.experiments import Floats, log
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.monitor import initial_best
from unified_trainer_lightning.experiments.neural.loading import Batches, Resumable
from unified_trainer_lightning.experiments.neural.modules import compute_scores
from unified_trainer_lightning.experiments.neural.recorder import EpochRecorder
from unified_trainer_lightning.experiments.neural.saving import OURS, BufferedCheckpointIO
from unified_trainer_lightning.experiments.predictions import Scores
from unified_trainer_lightning.experiments.sections import ModelDL, TrainerDL
from unified_trainer_lightning.experiments.trial import FitInputs, TargetScale
from unified_trainer_torch.device import keep_compiled_programs
from unified_trainer_torch.rng import default_generator

SIGNAL = "unified_trainer/signal"
"""The key of a stop signal among `callback_metrics`, which Lightning hands back from its processes."""
_DEFAULT_EPOCHS = 1000
_BATCH_LIMITS = {RunModes.DEBUG: 5, RunModes.FAST_DEV_RUN: 1}
"""The batches of each kind that a run in these modes sees."""


class LoopCallback(Checkpoint):
    """The callback that logs, evaluates and saves. As a `Checkpoint` it runs after the module's own hooks.

    Lightning may pickle it, so most attributes are made as it runs.
    """

    def __init__(
        self, inputs: FitInputs, model: ModelDL, config: TrainerDL, batches: Batches, scale: TargetScale
    ) -> None:
        self._inputs, self._config = inputs, config
        self._batches, self._scale = batches, scale
        self._recorder = EpochRecorder(scale.std**2)
        self._factor = 1.0
        self._is_over = False
        self.batch_limit = _BATCH_LIMITS.get(RunModes(config.run_mode))
        self.epochs = 1 if self.batch_limit else len(inputs.history) or model.max_epochs or _DEFAULT_EPOCHS
        every = 5 if config.run_mode == RunModes.DEBUG else 250
        patience = model.early_stopping_patience
        self._plan = Plan(
            config.seed, log_interval=every, eval_steps="epoch", save_steps="epoch", patience=patience
        )
        best = initial_best(inputs.monitor, inputs.custom_metrics) if len(inputs.val) else None
        self._start = LoopState(position=Position(), best=best)
        self.checkpoint_io = BufferedCheckpointIO(inputs.folder)
        newest = self.checkpoint_io.manager().resume()
        self.resume_from = newest.path if newest else None
        if newest:
            manifest = newest.manifest
            self._start = LoopState(manifest.step, manifest.data.position, manifest.loop.best)

    def is_finished(self) -> bool:
        """Return whether an earlier process has saved the end of the training already."""
        return self._plan.is_over(self._start) or self._start.position.epoch >= self.epochs

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.set_float32_matmul_precision(str(self._config.float32_matmul_precision))
        self._trainer = trainer
        self._data: LightningDataModule = trainer.datamodule  # type: ignore[attr-defined]
        make_loader = self._data.train_dataloader
        arguments = self._batches, trainer, self._config, self._start.position
        vars(self._data)["train_dataloader"] = lambda: Resumable(make_loader(), *arguments)
        if self._config.use_torch_compile:  # The method, so that the weights keep their names
            # The next replay of a CUDA graph overwrites the gradients that are being accumulated.
            can_use_graphs = trainer.accumulate_grad_batches == 1 and module.automatic_optimization
            mode = "reduce-overhead" if can_use_graphs else "default"
            keep_compiled_programs()
            vars(module)["training_step"] = torch.compile(module.training_step, mode=mode)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        inputs, start = self._inputs, self._start
        self._stack = ExitStack()
        self._request = self._stack.enter_context(stop_on_signals())  # Instead of Lightning's handler
        if trainer.is_global_zero:
            loggers = inputs.logs.open(inputs.folder, start.step or -1)
            self._recorder.loggers = self._stack.enter_context(loggers)
        self._val = self._data.val_dataloader() if len(inputs.val) else None
        self._is_ours = getattr(trainer.train_dataloader, "is_ours", False)
        self._bookkeeper = Bookkeeper(
            self._plan,
            start,
            evaluate=self._evaluate,
            save=self._save,
            listener=self._recorder,
            stop_requested=self._request,
            # Each rank acts as the first, since Lightning's saving needs them all.
            ranks=Ranks(any=lambda flag: trainer.strategy.reduce_boolean_decision(flag, all=False)),
        )
        self._bookkeeper.begin()
        if self._val is None:  # A refit has no validation metrics to monitor.
            watchers: list[Any] = [*trainer.lr_scheduler_configs, *trainer.early_stopping_callbacks]
            for watcher in watchers:
                watcher.strict = False
        if start.step and not start.position.row:
            self._catch_up_plateaus()
        if self._val is not None and self._config.run_mode == RunModes.DEBUG:
            self._scores(2)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        seed = derive_seed(self._config.seed, "dropout", trainer.current_epoch, index, trainer.global_rank)
        default_generator(module.device).manual_seed(seed)
        optimizers = trainer.optimizers
        self._recorder.learning_rate = float(optimizers[0].param_groups[0]["lr"]) if optimizers else math.nan
        if self._is_ours and trainer.accumulate_grad_batches * trainer.world_size > 1:
            self._factor = self._batches.correction(index, trainer.accumulate_grad_batches)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: torch.Tensor) -> None:
        if (factor := self._factor) != 1:
            loss.register_hook(lambda gradient: gradient * factor)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        is_log_step = (self._bookkeeper.state.step + 1) % (self._plan.log_interval or 1) == 0
        if self._config.log_gradients and (is_log_step or trainer.is_last_batch):
            self._recorder.measure_gradients(module)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning hands over the loss that it has divided for the accumulation.
        loss = math.nan if loss is None else loss.float() * trainer.accumulate_grad_batches
        self._recorder.add_loss(loss)
        if (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            step_batch = StepBatch((), 1, Position(trainer.current_epoch, index + 1))
            step = Step(self._bookkeeper.state.step + 1, step_batch, self._recorder.learning_rate, ())
            self._bookkeeper.after_step(step, StepResult(loss, math.nan))
            if self._bookkeeper.done and not trainer.is_last_batch:
                self._end()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop.restarting = False  # Or a continued epoch would not step its plateau schedulers.
        if not self._is_over:
            self._bookkeeper.end_epoch(EpochEnd(Position(trainer.current_epoch + 1, 0), is_empty=True))
            is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
            if self._bookkeeper.done or trainer.should_stop or is_last_epoch:
                self._end()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")
        if isinstance(exception, KeyboardInterrupt):
            raise exception  # Lightning would turn it into `sys.exit(1)`.

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.teardown(trainer, module, "fit")

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        vars(self).pop("_stack", ExitStack()).close()

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Any) -> None:
        checkpoint[OURS] = self._recorder.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Any) -> None:
        self._recorder.load_state_dict(checkpoint[OURS])

    def _save(self, state: LoopState) -> None:
        self.checkpoint_io.state = state
        path = self.checkpoint_io.folder.checkpoint_path(state.step)
        self._trainer.save_checkpoint(path, weights_only=False)
        if self.checkpoint_io.is_due():
            self._write()
            if self._trainer.is_global_zero and (best := state.best) and best.value is not None:
                log.info("Epoch %d: the best %s is %.4g.", state.position.epoch, best.metric, best.value)

    def _write(self) -> None:
        self._recorder.flush()  # A checkpoint is never ahead of the rows.
        self.checkpoint_io.write()

    def _end(self) -> None:
        self._bookkeeper.finish()
        self._write()
        trainer, strategy = self._trainer, self._trainer.strategy
        number = torch.tensor(float(self._request.signal_number or 0), device=strategy.root_device)
        trainer.callback_metrics[SIGNAL] = strategy.reduce(number, reduce_op="max")
        self._is_over = trainer.should_stop = True

    def _scores(self, limit: int | None) -> Floats:
        trainer, inputs = self._trainer, self._inputs
        module, precision = trainer.lightning_module, trainer.precision_plugin
        shape = len(inputs.val), inputs.classes
        with precision.predict_step_context():
            return compute_scores(module, self._data, self._val, shape, limit, precision.convert_input)

    def _evaluate(self, state: LoopState) -> Mapping[str, float]:
        inputs, metrics = self._inputs, {}
        if self._val is not None and self._trainer.is_global_zero:
            outputs = self._scale.restore(self._scores(self.batch_limit))
            metrics = inputs.val_metrics(Scores.from_outputs(outputs))
        metrics = self._trainer.strategy.broadcast(metrics)
        self._recorder.end_epoch(self._trainer, state, metrics, inputs.history)
        return {inputs.monitor: math.nan} | metrics

    def _catch_up_plateaus(self) -> None:
        """Make the step of the plateau schedulers that a checkpoint lacks, since it follows the save."""
        monitored = self._recorder.monitored
        for config in self._trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and self._start.position.epoch % config.frequency == 0
            if config.reduce_on_plateau and is_due and config.monitor in monitored:
                config.scheduler.step(torch.tensor(monitored[config.monitor]))  # type: ignore[arg-type]
