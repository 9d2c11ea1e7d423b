"""Starts or continues the run that a config describes."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from unified_trainer.checkpoint.failures import reporting_failed_logs
from unified_trainer.checkpoint.locate import config_to_continue, open_checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import changes_that_need_a_step
from unified_trainer.config.files import command_arguments
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.launch import launch
from unified_trainer.distributed.setup import log_only_on_main
from unified_trainer.distributed.world import RankInfo, World, launched_rank
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import Engine, StepBatch
from unified_trainer.engine.recipe import Recipe
from unified_trainer.evaluation.losses import with_eval_prefix
from unified_trainer.jobs.announcements import announce_start, death_error
from unified_trainer.jobs.engines import build_engine, custom_model_scope
from unified_trainer.jobs.handover import check_handover, parity_command
from unified_trainer.jobs.memory import check_fits_in_memory
from unified_trainer.jobs.probe import Prober
from unified_trainer.jobs.ranks import early_backend, init_distributed, with_total_weights
from unified_trainer.jobs.resolve import resolved
from unified_trainer.jobs.resolve_data import resolve_data_defaults, revalidate
from unified_trainer.jobs.run_data import RunData, open_data
from unified_trainer.jobs.saving import RunSaver, open_checkpoints
from unified_trainer.jobs.start import Start, check_stop_at, resume, start_new
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.factory import check_installed, open_loggers, wandb_run
from unified_trainer.loggers.mfu import MfuMeter
from unified_trainer.loggers.profile import Profile
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.loggers.starts import record_start
from unified_trainer.loggers.tables import html_table
from unified_trainer.loop.bookkeeper import Ranks
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.errors import InputError, Interrupted
from unified_trainer.utils.signals import StopRequest, stop_on_signals, until_stopped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The state of a run when `train` returns."""

    step: int
    """The last step that has been run."""
    finished: bool
    """False if it only paused, at `stop_at` or after `training.max_time`."""
    stopped_early: bool
    """True if `evaluation.patience` ended it."""
    checkpoint: Path
    """The newest checkpoint, or the best one with `evaluation.load_best_model_at_end`."""
    best_step: int | None
    best_metric: float | None

    def _repr_html_(self) -> str:
        return html_table([asdict(self)])


def train(config: RunConfig, *, stop_at: int | None = None, progress: bool = True) -> TrainResult:
    """Train in `config.output_dir`, going on from its newest intact checkpoint if it has one.

    `stop_at` saves and returns at that step, without changing the schedule. `progress` shows the loss on
    standard error. Raises `InputError` before the first step if the config or the data is bad,
    `RunError` if a write fails or the run dies, and `Interrupted` after saving on SIGTERM or Ctrl-C.
    """
    if not isinstance(config, RunConfig):
        raise TypeError(f"`train` takes a RunConfig, not {type(config).__name__}. Use `load_config(path)`.")
    check_stop_at(stop_at)
    parity = parity_command(command_arguments(config))
    config = revalidate(resolved(config))
    deadline = time.monotonic() + (config.training.max_time or math.inf)
    check_fits_in_memory(config)  # Before the data is read
    rank_info = launched_rank() if config.parallel.devices > 1 else None
    is_main = rank_info is None or rank_info.rank == 0
    progress = progress and is_main
    with log_only_on_main(is_main), ExitStack() as stack:
        config = resolve_data_defaults(config, config_to_continue(config), progress=progress)
        backend = early_backend(config)
        if backend and backend.process_per_device and config.parallel.devices > 1 and not rank_info:
            return _launch(config.model_copy(update={"backend": backend.name}), stop_at, progress, parity)
        # A user's code may use a device, so the processes connect first.
        world, assignment = init_distributed(config, backend, rank_info or RankInfo())
        custom_model = stack.enter_context(custom_model_scope(config, backend))
        data = open_data(config, custom_model, progress=progress, assignment=assignment)
        if config.backend != "auto":
            choose_backend(config.backend, model=config.model)  # Before the folder is made
        check_installed(config.loggers)

        checkpoints, resumed = stack.enter_context(open_checkpoints(config, data, world, assignment))
        start = resume(config, data, resumed) if resumed else start_new(config, data, stop_at)
        plan = start.plan(config, stop_at)
        if plan.is_over(start.state):
            return _result(config, plan, _finish_without_steps(config, start, checkpoints, world))

        start.check_can_go_on(config)
        backend = backend or choose_backend(config.backend, start.last_backend, config.model)
        backend.check_can_train(config)
        config = start.resolved(config, backend.name)
        run = _Run(config, backend, custom_model, data, start, plan, checkpoints, world, assignment)
        with reporting_failed_logs(config.output_dir):
            state = run.train(deadline, parity, progress=progress)
        return _result(config, plan, state)


@dataclass(frozen=True)
class _Run:
    """A run that has steps left, in one of its processes."""

    config: RunConfig
    backend: Backend
    custom_model: CustomModel | None
    data: RunData
    start: Start
    plan: Plan
    checkpoints: CheckpointManager[RunFolder]
    world: World
    assignment: DeviceAssignment

    def train(self, deadline: float, parity: str, *, progress: bool) -> LoopState:
        """Build and restore the engine, then run the loop. `parity` is the command that compares backends."""
        config, world = self.config, self.world
        start, plan = self.start, self.plan
        environment = self._describe_environment()
        profile = Profile(config, self.backend, range(start.state.step + 1, plan.end + 1), plan.last_step)
        engine = self._build_engine()
        prober = Prober(engine, config, self.data.feed, self.assignment)
        check_handover(prober, config, start, world, parity)
        lineage = start.lineage(config, is_main=world.is_main)
        announce_start(config, self.data, start, engine, environment)
        mfu = MfuMeter.of_run(config, environment["device"], world.rank_info.processes)
        recorder = RunRecorder(engine, self.backend.name, mfu=mfu, profile=profile)

        with ExitStack() as stack:
            if world.is_main:
                self._open_logs(stack, recorder, progress)
            stack.callback(profile.close)
            request = stack.enter_context(stop_on_signals())
            stack.callback(self.checkpoints.close)  # No signal cuts a background save off.
            saver = RunSaver(self.checkpoints, engine, config, self.data, environment, lineage, prober)
            rule = Recipe.for_run(config).rule
            health = Health(engine, rule, start.state.step, is_language_model=config.model.type != "custom")
            state = Loop(
                engine,
                self._feed(recorder.timed(prober.step_batches(start.state.position)), request),
                plan,
                start.state,
                evaluate=partial(self._evaluate, engine) if self.data.validation else None,
                save=saver.save,
                checkpoints=self.checkpoints,
                listener=recorder,
                stop_requested=lambda: request() or time.monotonic() > deadline,
                ranks=Ranks(world.rank_info.rank, world.any),
                health=health,
            ).run()
            signal_number = max(world.gather(request.signal_number or 0))  # All wait here for the last save.
            world.shutdown()

        if health.cause_of_death:
            raise death_error(config, health, start.state.step, state.step)
        if signal_number:
            raise Interrupted(signal_number, state.step)
        if not plan.is_over(state):
            log.info("`training.max_time` is up. Run it again to continue.")
        return state

    def _describe_environment(self) -> dict[str, str]:
        environment = self.backend.load().describe()
        if environment["device"] == "cpu":
            check_fits_in_memory(self.config, with_state=True)
        if self.assignment.devices > 1:
            environment |= {
                "devices": str(self.assignment.devices),
                "strategy": self.config.parallel.strategy,
            }
        return environment

    def _build_engine(self) -> Engine:
        start, model = self.start, self.custom_model
        if model:
            model = replace(model, keeps_single_biases=start.keeps_single_biases)
        engine = build_engine(self.config, self.backend, model, start.saved, self.assignment)
        start.load_into(engine, self.config)
        return engine

    def _open_logs(self, stack: ExitStack, recorder: RunRecorder, progress: bool) -> None:
        """Write the config and this start into the run's folder, and give the recorder its loggers."""
        config, folder, step = self.config, self.config.output_dir, self.start.state.step
        if not self.start.is_continued:
            keep_logs_aside(folder)
        RunFolder(folder).write_config(config)
        record_start(folder, step, config.backend, self.assignment.devices, after=self.start.last_backend)
        wandb = wandb_run(folder, step, config.backend, config.wandb, config.model_dump(mode="json"))
        bar = self.plan.end, "rows" if self.custom_model else "tokens"
        loggers = open_loggers(folder, step, config.loggers, wandb=wandb, progress=bar if progress else None)
        recorder.loggers = stack.enter_context(loggers)

    def _feed(self, step_batches: Iterator[StepBatch], request: StopRequest) -> Iterator[StepBatch]:
        if self.world.rank_info.processes == 1:
            return until_stopped(step_batches, request)
        return step_batches if self.custom_model else with_total_weights(step_batches, self.world)

    def _evaluate(self, engine: Engine, state: LoopState) -> dict[str, float]:
        assert self.data.validation is not None
        return with_eval_prefix(self.data.validation.metrics(engine, state.epoch))


def _launch(config: RunConfig, stop_at: int | None, progress: bool, parity: str) -> TrainResult:
    job = {"config": config.model_dump(mode="json"), "stop_at": stop_at, "progress": progress}
    try:
        result = launch(job | {"log_level": log.getEffectiveLevel()}, config.parallel.devices)
    except InputError as error:  # The processes do not know the config's file.
        raise InputError(str(error).replace(parity_command(command_arguments(config)), parity)) from None
    return TrainResult(checkpoint=Path(result.pop("checkpoint")), **result)


def _finish_without_steps(
    config: RunConfig, start: Start, checkpoints: CheckpointManager[RunFolder], world: World
) -> LoopState:
    """Prune and mirror a run that is at its end already, and return its saved state."""
    assert start.source is not None
    state = start.state._replace(best=start.source.manifest.loop.best)
    log.info("Nothing to do: %s is at step %d already.", config.output_dir, state.step)
    if changes := changes_that_need_a_step(start.source.config, config):
        log.warning("Without a further step, this has no effect: %s.", changes)
    checkpoints.prune(state.best)
    checkpoints.confirm(state.step)
    checkpoints.finish()
    world.gather(0)  # Nobody opens the folder while it is being pruned.
    world.shutdown()
    return state


def _result(config: RunConfig, plan: Plan, state: LoopState) -> TrainResult:
    best = state.best
    stopped_early = state.step < plan.last_step and best is not None and best.exhausts(plan.patience)
    return TrainResult(
        step=state.step,
        finished=stopped_early or state.step >= plan.last_step,
        stopped_early=stopped_early,
        checkpoint=open_checkpoint(config.output_dir).path,
        best_step=best.step if best else None,
        best_metric=best.value if best else None,
    )
