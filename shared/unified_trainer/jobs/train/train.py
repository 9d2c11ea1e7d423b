"""Starts or continues the run that a config describes."""

import errno
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.locate import config_to_continue, open_checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import changes_that_need_a_step
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.world import RankInfo, World, launched_rank
from unified_trainer.jobs.data.given import check_has_data, with_data
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.engines import custom_model_scope
from unified_trainer.jobs.memory.check import check_memory
from unified_trainer.jobs.memory.refusals import check_sizes
from unified_trainer.jobs.resolve.config import resolved
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.jobs.resolve.precision import choose_precision, keep_precision
from unified_trainer.jobs.resolve.train_tokens import resolve_train_tokens
from unified_trainer.jobs.train.callbacks import Callbacks
from unified_trainer.jobs.train.evaluation import Evaluation
from unified_trainer.jobs.train.handover import parity_command
from unified_trainer.jobs.train.objective import set_up_objective
from unified_trainer.jobs.train.processes import (
    connect_processes,
    continued_on_all_ranks,
    early_backend,
    train_in_new_processes,
)
from unified_trainer.jobs.train.releasing import releasing_the_model
from unified_trainer.jobs.train.run import Run
from unified_trainer.jobs.train.saving import open_checkpoints
from unified_trainer.jobs.train.start import Start, check_stop_at, resume, start_new
from unified_trainer.jobs.train.trust import check_trusted
from unified_trainer.loggers.factory import check_installed
from unified_trainer.loggers.tables import html_table
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.objectives.prompts import PromptCache
from unified_trainer.plugins.backends import choose_backend
from unified_trainer.utils.console import console, log_only_on_main, print_message
from unified_trainer.utils.errors import Interrupted, disk_failure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The state of a run when `train` returns."""

    step: int
    """The last step that has been run."""
    finished: bool
    """False if it only paused, at `stop_at`, after `training.max_time`, or because a callback asked."""
    stopped_early: bool
    """True if `evaluation.patience` ended it."""
    checkpoint: Path
    """The newest checkpoint, or the best one with `evaluation.load_best_model_at_end`."""
    best_step: int | None
    best_metric: float | None

    def _repr_html_(self) -> str:
        return html_table([asdict(self)])


def train(
    config: RunConfig,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    callbacks: Any = None,
    stop_at: int | None = None,
    progress: bool = True,
    trust_code: bool = False,
) -> TrainResult:
    """Train in `config.output_dir`, going on from its newest intact checkpoint if it has one.

    `train_data` and `validation_data` stand for `data.train` and `data.validation`. Each is a list of records
    or of texts, a `datasets.Dataset` or a pandas frame. Each of `callbacks` is a function that gets every
    logged row, or an object with methods such as `on_log(run, logs)` and `on_save(run, checkpoint_path)`.

    `stop_at` saves and returns at that step, without changing the schedule. `progress` shows the loss on
    standard error. A config that was read from a run's folder needs `trust_code` if it names code, such as a
    reward or a model of a user's own. Raises `InputError` before the first step if the config or the data is
    bad, `RunError` if a write fails or the run dies, and `Interrupted` after saving on SIGTERM or Ctrl-C.
    """
    if not isinstance(config, RunConfig):
        fix = "Use `load_config`, which takes a path or a mapping."
        raise TypeError(f"`train` takes a RunConfig, not {type(config).__name__}. {fix}")
    check_stop_at(stop_at)
    check_trusted(config, trust_code)
    hooks = Callbacks(callbacks)
    config = with_data(config, train_data, validation_data)
    check_has_data(config)
    try:
        with releasing_the_model(config.output_dir):
            result = _train(config, hooks, stop_at, progress)
    except Interrupted as stop:
        if console.is_jupyter:  # It would show no more than an exit code.
            print_message(f"Stopped and saved at step {stop.step}. Call `train` again to continue.")
        raise
    if hooks.has_begun:
        hooks.run.step = result.step
        hooks.call("on_train_end")
    return result


def _train(config: RunConfig, callbacks: Callbacks, stop_at: int | None, progress: bool) -> TrainResult:
    """Resolve the config, open the data and the checkpoints, check all, and only then build the model."""
    parity = parity_command(config)
    config = resolved(config)
    deadline = time.monotonic() + (config.training.max_time or math.inf)
    check_sizes(config)
    rank_info = launched_rank() if config.parallel.devices > 1 else None
    is_main = rank_info is None or rank_info.rank == 0
    progress = progress and is_main
    with log_only_on_main(is_main), ExitStack() as stack:
        backend = early_backend(config)
        if backend and backend.process_per_device and config.parallel.devices > 1 and not rank_info:
            config = resolve_data_defaults(config, config_to_continue(config), progress=progress)
            config = config.model_copy(update={"backend": backend.name})
            return TrainResult(**train_in_new_processes(config, callbacks, stop_at, progress, parity))
        # A user's code may use a device, so the processes connect first.
        world, assignment = connect_processes(config, backend, rank_info or RankInfo())
        world = stack.enter_context(world.with_peers())
        continued = continued_on_all_ranks(config, world)
        prompts: PromptCache = {}
        config = resolve_data_defaults(config, continued, progress=progress, prompts=prompts)
        config = keep_precision(config, continued, backend)
        custom_model = stack.enter_context(custom_model_scope(config, backend))
        data = open_data(config, custom_model, progress=progress, assignment=assignment, prompts=prompts)
        if config.backend != "auto":
            choose_backend(config.backend, model=config.model)  # Before the folder is made
        check_installed(config.loggers)

        checkpoints, resumed = stack.enter_context(open_checkpoints(config, data, world, assignment))
        start = resume(config, data, resumed) if resumed else start_new(config, data, stop_at, world)
        evaluation = Evaluation.open(config, data, start.saved)
        start = start.with_best(config, evaluation.no_best_yet())
        plan = start.plan(config, stop_at)
        if plan.is_over(start.state):
            if world.is_main:
                callbacks.begin(config, start.state.step, plan.last_step)
            return _result(config, plan, _finish_without_steps(config, start, checkpoints, world))

        start.check_can_go_on(config)
        backend = backend or choose_backend(config.backend, start.last_backend, config.model)
        backend.check_can_train(config)
        device = backend.load().device_info()
        config = start.resolved(choose_precision(config, device, world), backend.name)
        steps = plan.end - start.state.step
        objective = set_up_objective(config, backend, data, start, world, assignment, progress)
        loads, frozen_bytes = [*evaluation.loads(), *objective.loads], objective.check_frozen_model()
        check_memory(config, backend, device, data.feed, start, steps, world, loads, frozen_bytes)
        config = objective.config = resolve_train_tokens(config, data, start)
        run = Run(
            config,
            backend,
            custom_model,
            data,
            evaluation,
            start,
            plan,
            checkpoints,
            world,
            assignment,
            callbacks,
            objective,
        )
        with _reporting_failed_logs(config.output_dir):
            state = run.train(deadline, parity, progress=progress)
        return _result(config, plan, state)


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


@contextmanager
def _reporting_failed_logs(folder: Path) -> Iterator[None]:
    """Report a full or failing disk. Any other `OSError` may be a user's own, and passes through."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        raise disk_failure(f"write {error.filename or f'the metrics in {folder}'}", error.strerror) from error
