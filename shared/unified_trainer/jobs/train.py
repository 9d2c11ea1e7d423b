"""Starts or continues the run that a config describes."""

import errno
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from unified_trainer.backends import Backend, choose_backend, find_backend
from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.checkpoint.saver import RunSaver
from unified_trainer.checkpoint.store import RunFolder
from unified_trainer.config.changes import changes_that_need_a_step
from unified_trainer.config.files import parse_config
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import RunData, open_data
from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import WEIGHTS, Engine
from unified_trainer.errors import InputError, Interrupted, RunError
from unified_trainer.jobs.memory import check_fits_in_memory
from unified_trainer.jobs.prepare import build_engine, users_code
from unified_trainer.jobs.start import Start, branch, resume, start_afresh
from unified_trainer.loggers.opening import check_loggers, open_loggers
from unified_trainer.loggers.progress import ProgressLogger
from unified_trainer.loggers.rows import RunRows
from unified_trainer.loop.evaluation import named_for_rows
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.loop.signals import stop_on_signals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands when `train` returns."""

    step: int
    """The last step that has been run."""
    finished: bool
    """False if it only paused at `stop_at`."""
    stopped_early: bool
    """True if `evaluation.patience` ended it."""
    checkpoint: Path
    """The newest checkpoint, or the best one with `evaluation.load_best_model_at_end`."""
    best_step: int | None
    best_metric: float | None


def train(config: RunConfig, *, stop_at: int | None = None, progress: bool = True) -> TrainResult:
    """Train in `config.output_dir`, going on from its newest whole checkpoint if it has one.

    `stop_at` saves and returns at that step, without changing the schedule. `progress` shows the loss on
    standard error. Raises `InputError` before the first step if the config or the data is bad,
    `RunError` if a write fails or no step was finite, and `Interrupted` after saving on SIGTERM or Ctrl-C.
    """
    if not isinstance(config, RunConfig):
        raise TypeError(f"`train` takes a RunConfig, not {type(config).__name__}. Use `load_config(path)`.")
    if stop_at is not None and stop_at < 1:
        raise InputError(f"`--stop-at` is {stop_at}, but steps count from 1.")
    # `model_copy` checks nothing.
    config = parse_config(config.model_dump(warnings=False), "The config", resolved=True)
    check_fits_in_memory(config)
    backend = None
    if config.model.type == "custom":  # Even its data may depend on the backend.
        backend = choose_backend(config.backend, RunFolder(config.output_dir).last_backend(), config.model)
    with users_code(config, backend) as port:
        data = open_data(config, port, progress=progress)
        if config.backend != "auto":
            find_backend(config.backend)  # Before the folder is made
        check_loggers(config)
        with RunFolder(config.output_dir).own():
            return _train(_Run(config, data, port), backend, stop_at, progress)


class _Run(NamedTuple):
    config: RunConfig
    data: RunData
    port: Port | None


def _train(run: _Run, backend: Backend | None, stop_at: int | None, progress: bool) -> TrainResult:
    config, data, folder = run.config, run.data, RunFolder(run.config.output_dir)
    own = folder.newest_whole()
    start = resume(config, data, own) if own else _start_new(config, data, stop_at)
    plan, state = start.plan(config, stop_at), start.state
    if not plan.is_over(state):
        start.check_can_go_on(config)
        backend = backend or choose_backend(
            config.backend, start.source.manifest.backend if start.source else None
        )
        if config.checkpoint.format not in backend.formats:
            raise InputError(
                f"`checkpoint.format` is {config.checkpoint.format}, which {backend.name} does not write. "
                "Set it to safetensors; the run's earlier checkpoints are still read."
            )
        optimizer = config.optimizer.model_copy(update={"schedule_steps": start.schedule.length})
        config = config.model_copy(update={"backend": backend.name, "optimizer": optimizer})
        with _naming_failed_writes(folder.path):
            state = _run(run._replace(config=config), backend, start, plan, progress)
    else:
        assert own is not None
        state = state._replace(best=own.manifest.loop.best)
        log.info("Nothing to do: %s is at step %d already.", folder.path, state.step)
        if changes := changes_that_need_a_step(own.config, config):
            log.warning("Without a further step, this has no effect: %s.", changes)
        folder.prune(state.best, config.checkpoint.save_total_limit, config.checkpoint.keep_every)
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


def _start_new(config: RunConfig, data: RunData, stop_at: int | None) -> Start:
    start = branch(config, data) if config.checkpoint.branch_from else start_afresh(config, data)
    step = start.state.step
    if start.last_step <= step:
        raise InputError(
            f"The run starts at step {step}, in epoch {start.state.position.epoch + 1}, and would end there. "
            "Raise `training.max_steps` or `training.epochs`: they count from the beginning."
        )
    if stop_at is not None and stop_at <= step:
        raise InputError(f"`--stop-at` is {stop_at}, but the branch starts at step {step}. Raise it.")
    return start


def _run(run: _Run, backend: Backend, start: Start, plan: Plan, progress: bool) -> LoopState:
    (config, data, port), state = run, start.state
    engine = build_engine(config, backend, port)
    start.load_into(engine, config)
    environment = backend.load().describe()
    _announce(config, data, start, engine, environment)
    RunFolder(config.output_dir).write_config(config)

    def evaluate(state: LoopState) -> dict[str, float]:
        assert data.validation is not None
        return named_for_rows(
            data.validation.metrics(engine, state.position.epoch - (not state.position.row))
        )

    with ExitStack() as stack:
        loggers = [stack.enter_context(closing(logger)) for logger in open_loggers(config, state.step)]
        if progress:
            bar = ProgressLogger(state.step, plan.end, "rows" if port else "tokens")
            loggers.append(stack.enter_context(closing(bar)))
        request = stack.enter_context(stop_on_signals())
        state = Loop(
            engine,
            data.feed.draws(state.position),
            plan,
            state,
            evaluate=evaluate if data.validation else None,
            saver=stack.enter_context(closing(RunSaver(engine, config, data, environment, start.parent))),
            listener=RunRows(engine, backend.name, loggers),
            stop_requested=request,
        ).run()
    if request.signal_number is not None:
        raise Interrupted(request.signal_number, state.step)
    if state.step == plan.last_step and not engine.read_counters().updates:
        raise RunError(
            f"The run has learned nothing: the loss or the gradient was not finite at all {state.step} "
            "steps. "
            + (
                "Check the loss."
                if port
                else "Lower `training.loss_scale`, or set `training.precision` to bf16 or fp32."
            )
        )
    return state


def _announce(
    config: RunConfig, data: RunData, start: Start, engine: Engine, environment: dict[str, str]
) -> None:
    count = sum(math.prod(spec.shape) for spec in engine.layouts()[WEIGHTS].own.values())
    log.info(
        "Training %s with %s parameters in %s on %s (%s).",
        config.model.type,
        f"{count:,}",
        config.training.precision,
        config.backend,
        ", ".join(f"{name}: {value}" for name, value in environment.items()),
    )
    log.info("%s.", data.feed.summary())
    if start.source:
        saved = start.source.manifest
        log.info("Going on from step %d of %s, saved by %s.", saved.step, start.source.path, saved.backend)
    if start.pretrained:
        log.info("Starting with the weights of %s.", start.pretrained.path)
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
