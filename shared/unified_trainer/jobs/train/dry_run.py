"""Shows what `train` would do. It prepares the data, but touches no run folder."""

import math
from dataclasses import replace
from functools import partial

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.locate import config_to_continue
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.files import config_as_yaml
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.world import World
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.engines import build_engine, custom_model_scope
from unified_trainer.jobs.memory.check import MemoryCheck, memory_check_of, row_lengths
from unified_trainer.jobs.memory.estimate import micro_batch_rows, state_bytes
from unified_trainer.jobs.memory.refusals import parameter_count
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.jobs.resolve.precision import choose_precision, keep_precision
from unified_trainer.jobs.train.evaluation import Evaluation
from unified_trainer.jobs.train.objective import set_up_objective
from unified_trainer.jobs.train.start import Start, check_fetchable, check_stop_at, resume, start_new
from unified_trainer.loggers.factory import check_installed
from unified_trainer.loggers.profile import Profile
from unified_trainer.models import ModelConfig
from unified_trainer.objectives.prompts import PromptCache
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.memory import in_units

_MEMORY = "Memory on each device, estimated"
_PARTS = {
    "weights": "for the weights",
    "frozen_model": "for the teacher or the reference",
    "optimizer": "for the optimizer's state and any EMA",
    "gradients": "for gradients",
    "activations": "for activations",
    "reused": "that those two have in turn",
    "temporaries": "for a chunk of logits, and copies in the loss, the update or a save",
    "caches": "for the caches of decoding, beyond what the activations leave to them",
    "framework": "for the framework's compiler and libraries",
    "tokenizer": "for the tokenizer and its libraries",
}


def dry_run(config: RunConfig, stop_at: int | None = None) -> str:
    """Return the resolved config under comments with the run's sizes, so that the text is a config too."""
    check_stop_at(stop_at)
    folder = RunFolder(config.output_dir)
    folder.refuse_foreign_files()
    continued = config_to_continue(config)
    prompts: PromptCache = {}
    config = resolve_data_defaults(config, continued, progress=True, prompts=prompts)
    backend = choose_backend(config.backend, folder.last_backend(), config.model)
    backend.check_can_train(config)
    check_installed(config.loggers)
    config = keep_precision(config, continued, backend)
    with custom_model_scope(config, backend) as custom_model:
        data = open_data(config, custom_model, progress=True, prompts=prompts)
        saved = folder.saved_steps()
        fetched = None
        if config.checkpoint.mirror:
            newest = Mirror(config, partial(check_fetchable, config, data)).check()
            fetched = newest.step if newest and newest.step > max(saved, default=-1) else None
        if saved:
            start = resume(config, data, Checkpoint(folder.checkpoint_path(saved[-1])))
        else:
            start = start_new(config, data, stop_at)
        evaluation = Evaluation.open(config, data, start.saved)
        start = start.with_best(config, evaluation.no_best_yet())
        steps = range((fetched or start.state.step) + 1, start.plan(config, stop_at).end + 1)
        if steps:
            start.check_can_go_on(config)
            Profile(config, backend, steps, start.last_step)  # For its checks
        device = backend.load().device_info()
        is_auto = config.training.precision == "auto"
        config = choose_precision(config, device, World())
        # Accelerators may be on several machines, of which only a launcher knows.
        here = config.parallel.devices if device.shares_host_memory else 1
        local = 1 if backend.process_per_device else here
        objective = set_up_objective(config, backend, data, start)
        loads = [*evaluation.loads(), *objective.loads]
        frozen_bytes = objective.check_frozen_model() if steps else 0
        check = memory_check_of(config, backend, device, start, here, local, loads, frozen_bytes)
        memory = []
        if check:
            check = replace(check, is_new=check.is_new and not fetched)
            memory = _describe_memory(check, *row_lengths(config, data.feed, start, len(steps)))
        trained, frozen = _count_parameters(config, backend, custom_model, start)
    and_frozen = f", and {frozen:,} that do not" if frozen else ""
    lines = [
        f"Parameters: {trained:,} that train{and_frozen}",
        f"Data: {data.feed.summary()}",
        f"Steps: {steps.start:,} to {steps.stop - 1:,}" if steps else "Steps: none are left",
    ]
    if config.optimizer.warmup_ratio is not None and not fetched:
        lines.append(f"Warm-up: {start.schedule.warmup:,} steps")
    if fetched:
        lines.append(f"Mirror: the run would go on from its step {fetched:,}")
    if config.data.train is not None and config.objective.reads == "tokens":
        tokens = config.training.batch_size * config.data.seq_len
        lines.append(f"Tokens: {tokens:,} in a full step, and up to {tokens * len(steps):,} in these steps")
    lines += evaluation.notes()
    if is_auto:
        chosen = f"{config.training.precision}, as `auto` chooses on {device.kind}"
        lines.append(f"Precision: {chosen}. For another machine, set it back to auto.")
    lines += memory or _state_alone(config, trained, frozen)
    comments = "".join(f"# {' '.join(line.splitlines())}\n" for line in lines)
    return comments + config_as_yaml(start.resolved(config, backend.name))


def _describe_memory(check: MemoryCheck, seen: int, longest: int) -> list[str]:
    estimator = check.estimator(check.config, longest)
    estimate = estimator.estimate()
    beyond = f", beyond {check.backend.name}'s import" if check.device.shares_host_memory else ""
    sizes = {_PARTS[name]: size for name, size in estimate._asdict().items() if size}
    parts = (f"{'+' if size > 0 else '-'} {in_units(abs(size))} {part}" for part, size in sizes.items())
    shape = f"{micro_batch_rows(check.config):,} x {estimator.width:,}"
    in_chunks = f", in rows of {estimator.chunks:,} chunks" if estimator.chunks > 1 else ""
    lines = [
        f"{_MEMORY}: {in_units(estimate.total)} at its peak{beyond}",
        f"  on {check.device.kind}, with {shape} tokens at a time{in_chunks}:",
        *(f"  {part}" for part in parts),
    ]
    verdict = check.verdict(seen, longest)
    return [*lines, verdict.message] if verdict else lines


def _state_alone(config: RunConfig, trained: int, frozen: int) -> list[str]:
    """Describe the memory of a model whose layers are unknown."""
    per_frozen = 2 if config.model.has_adapter and config.model.frozen_dtype != "fp32" else 4
    state = (8 * trained + state_bytes(config, trained) + per_frozen * frozen) / config.parallel.shard_count
    return [
        f"{_MEMORY}: {in_units(state)} of weights, gradients and optimizer state",
        "  and activations, which depend on the model",
    ]


def _count_parameters(
    config: RunConfig, backend: Backend, custom_model: CustomModel | None, start: Start
) -> tuple[int, int]:
    """Return the trained and the frozen parameters. Only a model that is not built in is built for it."""
    if isinstance(model := config.model, ModelConfig):
        trained = sum(math.prod(parameter.shape) for parameter in model.trained())
        return trained, parameter_count(model) if model.has_adapter else 0
    if model.type == "transformers" and not model.lora and start.saved:
        return sum(math.prod(spec.shape) for spec in start.saved.stored_specs().values()), 0
    layouts = build_engine(config, backend, custom_model, start.saved).layouts()
    trained, frozen = (
        sum(math.prod(spec.shape) for spec in layouts[group].native.values()) for group in (WEIGHTS, BUFFERS)
    )
    return trained, frozen
