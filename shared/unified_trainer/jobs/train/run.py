"""Builds the engine, the feed, the loggers and the saver of a run, and runs the training loop on them."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import WEIGHTS, Engine, StepBatch
from unified_trainer.engine.recipe import Recipe
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.engines import build_engine
from unified_trainer.jobs.train.callbacks import Callbacks
from unified_trainer.jobs.train.evaluation import Evaluation, Evaluator, with_outcome
from unified_trainer.jobs.train.handover import check_handover
from unified_trainer.jobs.train.objective import ObjectiveSetup
from unified_trainer.jobs.train.probe import Prober
from unified_trainer.jobs.train.saving import RunSaver
from unified_trainer.jobs.train.start import Start
from unified_trainer.loggers.base import Logger
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.factory import open_loggers, wandb_run
from unified_trainer.loggers.mfu import MfuMeter
from unified_trainer.loggers.profile import Profile
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.loggers.starts import record_start
from unified_trainer.loop.bookkeeper import Ranks
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import Interrupted, RunError
from unified_trainer.utils.signals import StopRequest, stop_on_signals, until_stopped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run that has steps left, in one of its processes."""

    config: RunConfig
    backend: Backend
    custom_model: CustomModel | None
    data: RunData
    evaluation: Evaluation
    start: Start
    plan: Plan
    checkpoints: CheckpointManager[RunFolder]
    world: World
    assignment: DeviceAssignment
    callbacks: Callbacks
    objective: ObjectiveSetup

    def train(self, deadline: float, parity: str, *, progress: bool) -> LoopState:
        """Build and restore the engine, then run the loop. `parity` is the command that compares backends."""
        config, world, objective = self.config, self.world, self.objective
        start, plan, control = self.start, self.plan, self.callbacks.run
        environment = self._describe_environment()
        profile = Profile(config, self.backend, range(start.state.step + 1, plan.end + 1), plan.last_step)

        def catch_signals() -> Callable[[], bool]:
            return partial(self._is_asked_to_stop, stack.enter_context(stop_on_signals()), deadline)

        with ExitStack() as stack:
            objective.watch_for_stop = catch_signals  # The loop's own request starts with what that caught.
            engine, prober, saver = self._build(environment, parity)
            mfu = MfuMeter.of_run(config, environment["device"])
            recorder = RunRecorder(engine, self.backend.name, mfu=mfu, profile=profile)
            evaluator = Evaluator(self.evaluation, engine, world, is_sharded=self.assignment.sharded)
            if world.is_main:
                recorder.loggers = stack.enter_context(self._open_logs(progress))
                self.callbacks.listen_to(recorder, self.checkpoints)
                self.callbacks.begin(config, start.state.step, plan.last_step)
            if not start.is_continued:
                evaluator.show_baseline(start.state, recorder)
            stack.callback(profile.close)
            request = stack.enter_context(stop_on_signals())
            stack.callback(self.checkpoints.close)  # No signal cuts a background save off.
            rule = Recipe.for_run(config).rule
            is_in_nats = config.model.type != "custom" and config.objective.type in ("next_token", "distill")
            health = Health(engine, rule, start.state.step, is_language_model=is_in_nats)
            batches = prober.step_batches(start.state.position)
            state = Loop(
                engine,
                self._feed(batches if config.objective.type == "grpo" else recorder.timed(batches), request),
                replace(plan, save_at=start.state.step + 1) if objective.wants_early_save else plan,
                start.state,
                evaluate=evaluator.metrics if self.evaluation.has_metrics else None,
                sample=evaluator.samples if self.evaluation.samples else None,
                has_evaluation_failed=evaluator.has_failed,
                save=saver.save,
                checkpoints=self.checkpoints,
                listener=recorder,
                stop_requested=partial(self._is_asked_to_stop, request, deadline),
                ranks=Ranks(world.rank_info.rank, world.any),
                health=health,
            ).run()
            signal_number = max(world.gather(request.signal_number or 0))  # All wait here for the last save.
            world.shutdown()

        if health.cause_of_death:
            raise _death_error(config, health, start.state.step, state.step)
        if objective.failure:
            saved = f"The run is saved at step {state.step}" if state.step else "Nothing was trained"
            raise with_outcome(objective.failure, f"{saved}. Correct that, and run it again to continue.")
        if evaluator.failure:
            raise evaluator.error_after_saving(state.step, is_finished=state.step == plan.last_step)
        if signal_number:
            raise Interrupted(signal_number, state.step)
        if not plan.is_over(state):
            cause = "A callback has stopped the run" if control.is_stopping else "`training.max_time` is up"
            log.info("%s. Run it again to continue.", cause)
        return state

    def _build(self, environment: dict[str, str], parity: str) -> tuple[Engine, Prober, RunSaver]:
        """Return the engine, restored and with its objective, and what probes and saves it."""
        config, start, objective = self.config, self.start, self.objective
        if model := self.custom_model:
            model = replace(model, keeps_single_biases=start.keeps_single_biases)
        objective.before_engine()
        engine = build_engine(config, self.backend, model, start.saved, self.assignment)
        start.load_into(engine, config)
        prober = Prober(engine, config, self.data.feed, self.assignment)
        check_handover(prober, config, start, self.world, parity)
        self._announce(engine, environment)
        objective.connect(engine)
        files, frozen = objective.files, objective.record
        saver = RunSaver(
            self.checkpoints, engine, config, self.data, environment, start, prober, files, frozen
        )
        return engine, prober, saver

    def _is_asked_to_stop(self, request: StopRequest, deadline: float) -> bool:
        return request() or self.callbacks.run.is_stopping or time.monotonic() > deadline

    def _describe_environment(self) -> dict[str, str]:
        environment = self.backend.load().describe()
        if (devices := self.assignment.devices) > 1:
            environment |= {"devices": str(devices), "strategy": self.config.parallel.strategy}
        if self.assignment.sharded:
            environment["shard_size"] = str(self.assignment.shard_size)
        return environment

    def _open_logs(self, progress: bool) -> AbstractContextManager[list[Logger]]:
        """Write the config and this start into the run's folder, and open the loggers."""
        config, folder, step = self.config, self.config.output_dir, self.start.state.step
        if not self.start.is_continued:
            keep_logs_aside(folder)
        RunFolder(folder).write_config(config)
        record_start(folder, step, config.backend, self.assignment.devices, after=self.start.last_backend)
        wandb = wandb_run(folder, step, config.backend, config.wandb, config.model_dump(mode="json"))
        bar = self.plan.end, "rows" if self.custom_model else "tokens"
        return open_loggers(
            folder,
            step,
            config.loggers,
            wandb=wandb,
            progress=bar if progress else None,
            has_samples=bool(config.evaluation.samples) or config.objective.type == "grpo",
        )

    def _feed(self, batches: Iterator[StepBatch], request: StopRequest) -> Iterator[StepBatch]:
        with closing(cast(Generator[StepBatch, None, None], batches)):
            if self.world.rank_info.processes == 1:
                yield from until_stopped(batches, request)
            elif self.custom_model:
                yield from batches
            else:  # A step's loss is over the rows of all processes, so a batch gets the weight of them all.
                for batch in batches:
                    yield replace(batch, weight=sum(self.world.gather(round(batch.weight))))

    def _announce(self, engine: Engine, environment: dict[str, str]) -> None:
        config, data, start = self.config, self.data, self.start
        count = sum(math.prod(spec.shape) for spec in engine.layouts()[WEIGHTS].native.values())
        trained = {"lora": "LoRA adapter", "state_tuning": "initial state"}
        parts = " and ".join(part for field, part in trained.items() if getattr(config.model, field, None))
        model = f"{config.model.type}'s {parts}" if parts else config.model.type
        by = "" if config.objective.type == "next_token" else f", by the objective {config.objective.type}"
        training = f"{model} with {count:,} parameters in {config.training.precision} on {config.backend}{by}"
        details = ", ".join(f"{name}: {value}" for name, value in environment.items())
        log.info("Training %s (%s).", training, details)
        if unused := self.backend.unused_accelerator():
            log.warning("%s", unused)
        log.info("%s.", data.feed.summary())
        if start.source:
            path = start.source.path
            log.info("Going on from step %d of %s, saved by %s.", start.state.step, path, start.last_backend)
        elif start.saved:
            log.info("Starting with the weights of %s.", start.saved.path)
        for note in self.evaluation.notes():
            log.info("%s", note)
        if not (self.evaluation.has_metrics or self.evaluation.samples):
            log.info("There is no validation data, so `evaluation.eval_steps` evaluates nothing.")
        if start.schedule.warmup > start.last_step:
            field = "warmup_ratio" if config.optimizer.warmup_ratio else "warmup_steps"
            log.warning("`optimizer.%s` outlasts the run, so the rate never reaches its peak.", field)
        if config.optimizer.schedule == "constant" and start.schedule.length < start.last_step:
            log.info("The rate is constant, so `optimizer.schedule_steps` ends no decay.")
        if not config.checkpoint.save_optimizer_state:
            log.warning("With `checkpoint.save_optimizer_state: false`, this run cannot go on once it stops.")


def _death_error(config: RunConfig, health: Health, first_step: int, step: int) -> RunError:
    """Return the error that says why the run has died, and from which checkpoint to go on."""
    folder, training = RunFolder(config.output_dir), config.training
    if config.model.type == "custom":
        fix = "Check the loss and the data, or lower `optimizer.learning_rate`"
    elif training.precision == "fp16" or training.loss_scale:
        fix = "Lower `optimizer.learning_rate` or `training.loss_scale`, or set `training.precision` to bf16"
    else:
        fix = "Lower `optimizer.learning_rate`"
    death = f"The run has died by step {step}: {health.cause_of_death}."
    if sound := [saved for saved in folder.saved_steps() if saved <= max(health.sound_step, first_step - 1)]:
        mirror = ", a new `checkpoint.mirror`" if config.checkpoint.mirror else ""
        branch = f"`checkpoint.branch_from={folder.checkpoint_path(sound[-1])}`"
        return RunError(f"{death} {fix}, and go on with a new `output_dir`{mirror} and {branch}.")
    return RunError(f"{death} No checkpoint is known to be sound. {fix}.")
