"""What `train` would do. It prepares the data, but touches no run folder."""

import math
from collections.abc import Iterator
from functools import partial

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.locate import config_to_continue
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.files import config_as_yaml
from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS
from unified_trainer.jobs.memory import estimate_memory, in_units, parameter_count
from unified_trainer.jobs.prepare import build_engine, users_code
from unified_trainer.jobs.run_data import open_data
from unified_trainer.jobs.settle import settle
from unified_trainer.jobs.start import Start, check_fetchable, check_stop_at, resume, start_new
from unified_trainer.loggers.factory import check_loggers
from unified_trainer.loggers.profile import Profile
from unified_trainer.models import ModelConfig
from unified_trainer.plugins.backends import Backend, choose_backend


def dry_run(config: RunConfig, stop_at: int | None = None) -> str:
    """The resolved config, under comments with the run's sizes. So the whole is a config too."""
    check_stop_at(stop_at)
    folder = RunFolder(config.output_dir)
    folder.refuse_foreign_files()
    config = settle(config, config_to_continue(config), progress=True)
    backend = choose_backend(config.backend, folder.last_backend(), config.model)
    backend.check_can_train(config)
    check_loggers(config)
    with users_code(config, backend) as custom_model:
        data = open_data(config, custom_model, progress=True)
        saved, fetched = folder.saved_steps(), None
        if config.checkpoint.mirror:
            newest = Mirror(config).check(partial(check_fetchable, config, data))
            fetched = newest.step if newest and newest.step > max(saved, default=-1) else None
        if saved:
            start = resume(config, data, Checkpoint(folder.checkpoint_path(saved[-1])))
        else:
            start = start_new(config, data, stop_at)
        steps = range((fetched or start.state.step) + 1, start.plan(config, stop_at).end + 1)
        if steps:
            start.check_can_go_on(config)
            Profile(config, backend, steps, start.last_step)  # For its checks
        trained, frozen = _parameters(config, backend, custom_model, start)
    lines = [
        f"Parameters: {trained:,} that train" + f", and {frozen:,} that do not" * bool(frozen),
        f"Data: {data.feed.summary()}",
        f"Steps: {steps.start:,} to {steps.stop - 1:,}" if steps else "Steps: none are left",
        *([f"Mirror: the run would go on from its step {fetched:,}"] if fetched else []),
        *_tokens(config, len(steps)),
        *_memory(config, trained, frozen),
    ]
    comments = "".join(f"# {' '.join(line.splitlines())}\n" for line in lines)
    return comments + config_as_yaml(start.resolved(config, backend.name))


def _parameters(
    config: RunConfig, backend: Backend, custom_model: CustomModel | None, start: Start
) -> tuple[int, int]:
    """Only a model that is not built in has to be built for that."""
    if isinstance(model := config.model, ModelConfig):
        trained = sum(math.prod(one.shape) for one in model.trained())
        return trained, parameter_count(model) if model.lora else 0
    if model.type == "transformers" and not model.lora and start.saved:
        return sum(math.prod(spec.shape) for spec in start.saved.own_specs().values()), 0
    layouts = build_engine(config, backend, custom_model, start.saved).layouts()
    trained, frozen = (
        sum(math.prod(one.shape) for one in layouts[group].own.values()) for group in (WEIGHTS, BUFFERS)
    )
    return trained, frozen


def _tokens(config: RunConfig, steps: int) -> Iterator[str]:
    if config.data.train is not None:
        each = config.training.batch_size * config.data.seq_len
        yield f"Tokens: {each:,} in a full step, and up to {each * steps:,} in these steps"


def _memory(config: RunConfig, trained: int, frozen: int) -> Iterator[str]:
    state, activations = estimate_memory(config, trained, frozen)
    yield f"Memory on each device, estimated: {in_units(state)} of weights, gradients and optimizer state"
    yield (
        f"  and {in_units(activations)} of activations"
        if activations
        else "  and activations, which depend on the model"
    )
