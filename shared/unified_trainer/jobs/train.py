"""Starts or continues the run that a config describes."""

import errno
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.locate import config_to_continue, open_checkpoint
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import changes_that_need_a_step
from unified_trainer.config.files import arguments_of
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.launch import launch
from unified_trainer.distributed.setup import log_only_on_main
from unified_trainer.distributed.world import RankInfo, World, launched_rank
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import WEIGHTS, Engine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.evaluation.losses import named_for_rows
from unified_trainer.jobs.handover import check_handover, parity_command
from unified_trainer.jobs.memory import check_fits_in_memory
from unified_trainer.jobs.prepare import build_engine, users_code
from unified_trainer.jobs.probe import Prober
from unified_trainer.jobs.ranks import init_distributed, owning, with_total_weights
from unified_trainer.jobs.resolve import resolved
from unified_trainer.jobs.run_data import RunData, open_data
from unified_trainer.jobs.saving import Bystander, RunSaver, writer_for
from unified_trainer.jobs.settle import checked, settle
from unified_trainer.jobs.start import Start, check_fetchable, check_stop_at, resume, start_new
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.factory import check_loggers, open_loggers
from unified_trainer.loggers.mfu import MfuMeter
from unified_trainer.loggers.profile import Profile
from unified_trainer.loggers.progress import ProgressLogger
from unified_trainer.loggers.rows import RunRows
from unified_trainer.loggers.starts import StartRecord, record_start
from unified_trainer.loggers.tables import html_table
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop, Ranks, Saver
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.signals import stop_on_signals, until_cut_off

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands when `train` returns."""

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
    """Train in `config.output_dir`, going on from its newest whole checkpoint if it has one.

    `stop_at` saves and returns at that step, without changing the schedule. `progress` shows the loss on
    standard error. Raises `InputError` before the first step if the config or the data is bad,
    `RunError` if a write fails or the run dies, and `Interrupted` after saving on SIGTERM or Ctrl-C.
    """
    if not isinstance(config, RunConfig):
        raise TypeError(f"`train` takes a RunConfig, not {type(config).__name__}. Use `load_config(path)`.")
    check_stop_at(stop_at)
    parity = parity_command(arguments_of(config))
    config = checked(resolved(config))
    deadline, devices = time.monotonic() + (config.training.max_time or math.inf), config.parallel.devices
    check_fits_in_memory(config)  # Before the data is read
    backend, rank_info, assignment = None, launched_rank() if devices > 1 else None, SINGLE_DEVICE
    is_main = rank_info is None or rank_info.rank == 0
    with log_only_on_main(is_main):
        config = settle(config, config_to_continue(config), progress=progress and is_main)
        if config.model.type == "custom" or devices > 1:  # Even the data may depend on the backend.
            backend = choose_backend(
                config.backend, RunFolder(config.output_dir).last_backend(), config.model
            )
            if shards := config.parallel.shards:
                backend.check_can_train(config)
            if devices > 1 and backend.process_for_each_device and rank_info is None:
                return _launch(config.model_copy(update={"backend": backend.name}), stop_at, progress, parity)
            assignment = (rank_info or RankInfo()).assignment(
                devices, one_each=backend.process_for_each_device, shards=shards
            )
        # Before a user's code, which may use a device.
        world = (
            init_distributed(backend, rank_info or RankInfo(), assignment)
            if backend and devices > 1
            else World()
        )
        with users_code(config, backend) as custom_model:
            data = open_data(config, custom_model, progress=progress and is_main, assignment=assignment)
            if config.backend != "auto":
                choose_backend(config.backend, model=config.model)  # Before the folder is made
            check_loggers(config)
            with owning(config, world, partial(check_fetchable, config, data)) as (own, mirror):
                run = _Run(config, data, custom_model, world, assignment, deadline, mirror, parity)
                return _train(run, own, backend, stop_at, progress and is_main)


def _launch(config: RunConfig, stop_at: int | None, progress: bool, parity: str) -> TrainResult:
    job = {"config": config.model_dump(mode="json"), "stop_at": stop_at, "progress": progress}
    try:
        result = launch(job | {"log_level": log.getEffectiveLevel()}, config.parallel.devices)
    except InputError as error:  # The processes do not know the config's file.
        raise InputError(str(error).replace(parity_command(arguments_of(config)), parity)) from None
    return TrainResult(checkpoint=Path(result.pop("checkpoint")), **result)


class _Run(NamedTuple):
    config: RunConfig
    data: RunData
    custom_model: CustomModel | None
    world: World
    assignment: DeviceAssignment
    deadline: float
    mirror: Mirror | None
    parity: str
    """The command that compares backends on this config."""


def _train(
    run: _Run, own: Checkpoint | None, backend: Backend | None, stop_at: int | None, progress: bool
) -> TrainResult:
    config, data, folder = run.config, run.data, RunFolder(run.config.output_dir)
    start = resume(config, data, own) if own else start_new(config, data, stop_at)
    plan, state = start.plan(config, stop_at), start.state
    if not plan.is_over(state):
        start.check_can_go_on(config)
        backend = backend or choose_backend(
            config.backend, start.source.manifest.backend if start.source else None, config.model
        )
        backend.check_can_train(config)
        config = start.resolved(config, backend.name)
        with _naming_failed_writes(folder.path):
            state = _run(run._replace(config=config), backend, start, plan, progress)
    else:
        assert own is not None
        state = state._replace(best=own.manifest.loop.best)
        log.info("Nothing to do: %s is at step %d already.", folder.path, state.step)
        if changes := changes_that_need_a_step(own.config, config):
            log.warning("Without a further step, this has no effect: %s.", changes)
        if run.world.is_main:
            folder.prune(state.best, config.checkpoint.save_total_limit, config.checkpoint.keep_every)
        if run.mirror:
            run.mirror.finish(state.step)
        run.world.gather(0)  # Nobody opens the folder while it is being pruned.
        run.world.leave()
    return _result(config, plan, state)


@contextmanager
def _naming_failed_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        raise RunError(
            f"Could not write {error.filename or f'the metrics in {folder}'}: {error.strerror}. Checkpoints "
            "are untouched. Free some space or repair the disk, then run the same command again."
        ) from error


def _run(run: _Run, backend: Backend, start: Start, plan: Plan, progress: bool) -> LoopState:
    (config, data, custom_model, world, assignment, deadline, mirror, parity), state = run, start.state
    environment = backend.load().describe()
    if environment["device"] == "cpu":
        check_fits_in_memory(config, with_state=True)
    profile = Profile(config, backend, range(state.step + 1, plan.end + 1), plan.last_step)
    custom_model = custom_model and replace(custom_model, keeps_single_biases=start.keeps_single_biases)
    engine = build_engine(config, backend, custom_model, start.saved, assignment)
    if assignment.devices > 1:
        environment |= {"devices": str(assignment.devices), "strategy": config.parallel.strategy}
    start.load_into(engine, config)
    prober = Prober(engine, config, data.feed, assignment)
    check_handover(prober, config, start, world, parity)
    lineage = start.lineage(config, is_main=world.is_main)
    _announce(config, data, start, engine, environment)
    if world.is_main:
        if not start.is_continued:
            keep_logs_aside(config.output_dir)
        RunFolder(config.output_dir).write_config(config)
        after = start.source.manifest.backend if start.source else None
        record = StartRecord(step=state.step, backend=backend.name, devices=assignment.devices, after=after)
        record_start(config.output_dir, record)

    def evaluate(state: LoopState) -> dict[str, float]:
        assert data.validation is not None
        return named_for_rows(
            data.validation.metrics(engine, state.position.epoch - (not state.position.row))
        )

    with ExitStack() as stack:
        opened = open_loggers(config, state.step) if world.is_main else ()
        loggers = [stack.enter_context(closing(logger)) for logger in opened]
        if progress:
            bar = ProgressLogger(state.step, plan.end, "rows" if custom_model else "tokens")
            loggers.append(stack.enter_context(closing(bar)))
        utilisation = MfuMeter.of_run(config, environment["device"], world.rank_info.processes)
        stack.callback(profile.close)
        rows = RunRows(engine, backend.name, loggers, utilisation, profile if world.is_main else None)
        request, step_batches = (
            stack.enter_context(stop_on_signals()),
            rows.timing(prober.step_batches(state.position)),
        )
        if world.rank_info.processes == 1:
            step_batches = until_cut_off(step_batches, request)
        saver: Saver = Bystander(prober.record)
        if writer := writer_for(config, world, assignment):
            saving = RunSaver(
                engine,
                config,
                data,
                environment,
                lineage,
                mirror,
                writer,
                prober.record,
                is_main=world.is_main,
            )
            saver = stack.enter_context(closing(saving))
        rule = Recipe.for_run(config).rule
        health = Health(engine, rule, state.step, is_language_model=config.model.type != "custom")
        state = Loop(
            engine,
            with_total_weights(step_batches, world)
            if world.rank_info.processes > 1 and not custom_model
            else step_batches,
            plan,
            state,
            evaluate=evaluate if data.validation else None,
            saver=saver,
            listener=rows,
            stop_requested=lambda: request() or time.monotonic() > deadline,
            ranks=Ranks(world.rank_info.rank, world.rank_info.processes, world.any),
            health=health,
        ).run()
        number = max(world.gather(request.signal_number or 0))  # All wait here for the last save.
        world.leave()
    if health.cause_of_death:
        raise _death(config, health, start.state.step, state.step)
    if number:
        raise Interrupted(number, state.step)
    if not plan.is_over(state):
        log.info("`training.max_time` is up. Run it again to continue.")
    return state


def _death(config: RunConfig, health: Health, first_step: int, step: int) -> RunError:
    """Return the error that says why the run has died, and from which checkpoint to go on."""
    folder, training = RunFolder(config.output_dir), config.training
    if config.model.type == "custom":
        fix = "Check the loss and the data, or lower `optimizer.learning_rate`"
    elif training.precision == "fp16" or training.loss_scale:
        fix = "Lower `optimizer.learning_rate` or `training.loss_scale`, or set `training.precision` to bf16"
    else:
        fix = "Lower `optimizer.learning_rate`"
    death = f"The run has died by step {step}: {health.cause_of_death}."
    if sound := [one for one in folder.saved_steps() if one <= max(health.sound_step, first_step - 1)]:
        places = "a new `output_dir`" + ", a new `checkpoint.mirror`" * bool(config.checkpoint.mirror)
        way = f"with {places} and `checkpoint.branch_from={folder.checkpoint_path(sound[-1])}`"
        return RunError(f"{death} {fix}, and go on {way}.")
    return RunError(f"{death} No checkpoint is known to be sound. {fix}.")


def _announce(
    config: RunConfig, data: RunData, start: Start, engine: Engine, environment: dict[str, str]
) -> None:
    count = sum(math.prod(spec.shape) for spec in engine.layouts()[WEIGHTS].own.values())
    log.info(
        "Training %s with %s parameters in %s on %s (%s).",
        config.model.type + "'s LoRA adapter" * bool(config.model.lora),
        f"{count:,}",
        config.training.precision,
        config.backend,
        ", ".join(f"{name}: {value}" for name, value in environment.items()),
    )
    log.info("%s.", data.feed.summary())
    if start.source:
        saved = start.source.manifest
        log.info("Going on from step %d of %s, saved by %s.", saved.step, start.source.path, saved.backend)
    elif start.saved:
        log.info("Starting with the weights of %s.", start.saved.path)
    if data.validation is None:
        log.info("There is no validation data, so `evaluation.eval_steps` evaluates nothing.")
    if config.optimizer.warmup_steps > start.last_step:
        log.warning("`optimizer.warmup_steps` outlasts the run, so the rate never reaches its peak.")
    if config.optimizer.schedule == "constant" and start.schedule.length < start.last_step:
        log.info("The rate is constant, so `optimizer.schedule_steps` ends no decay.")
    if not config.checkpoint.save_optimizer_state:
        log.warning("With `checkpoint.save_optimizer_state: false`, this run cannot go on once it stops.")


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
