"""The messages with which a config's run starts, and the error with which it dies."""

import logging
import math

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.protocol import WEIGHTS, Engine
from unified_trainer.jobs.run_data import RunData
from unified_trainer.jobs.start import Start
from unified_trainer.loop.health import Health
from unified_trainer.utils.errors import RunError

log = logging.getLogger(__name__)


def announce_start(
    config: RunConfig, data: RunData, start: Start, engine: Engine, environment: dict[str, str]
) -> None:
    count = sum(math.prod(spec.shape) for spec in engine.layouts()[WEIGHTS].native.values())
    log.info(
        "Training %s with %s parameters in %s on %s (%s).",
        f"{config.model.type}'s LoRA adapter" if config.model.lora else config.model.type,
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


def death_error(config: RunConfig, health: Health, first_step: int, step: int) -> RunError:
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
