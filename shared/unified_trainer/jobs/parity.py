"""`parity`: finds the first difference between backends, from the same weights and rows."""

import itertools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.layout import BiasFold, TensorSpec, fold_biases
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, Step, StepBatch, StepResult, TensorState
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.recurrent import recurrent_renames
from unified_trainer.jobs.engines import build_engine, custom_model_scope
from unified_trainer.jobs.resolve_data import resolve_data_defaults
from unified_trainer.jobs.resolve_rows import resolve_train_tokens
from unified_trainer.jobs.run_data import open_data
from unified_trainer.jobs.run_objective import ObjectiveSetup, setup_class
from unified_trainer.jobs.start import branch, start_afresh
from unified_trainer.loop.bookkeeper import Listener
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import Plan
from unified_trainer.model_io.restore import (
    check_fit,
    missing_bias_error,
    model_specs,
    restart_average,
    with_saved_names,
    write_model,
)
from unified_trainer.models import ModelConfig
from unified_trainer.plugins.backends import Backend, backends_for, check_supports, find_backend
from unified_trainer.utils.errors import InputError, install_command

log = logging.getLogger(__name__)

TENSOR_TOLERANCE = 2e-4
"""The tolerance relative to a tensor's largest magnitude. Rounding in fp32 is about a hundredth of it."""
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Difference:
    where: str
    size: float
    tolerance: float

    @property
    def too_large(self) -> bool:
        return not self.size <= self.tolerance  # NaN is too large.


@dataclass(frozen=True)
class Comparison:
    """One phase on two backends: its first difference that is too large, or else its largest."""

    backends: tuple[str, str]
    phase: str
    difference: Difference


@dataclass(frozen=True)
class _Trace:
    """The values that one backend computed. Gradients run from the last layer back."""

    backend: str
    specs: dict[str, TensorSpec]
    outputs: dict[str, Array]
    gradients: dict[str, Array]
    before: dict[str, Array]
    after: dict[str, dict[str, Array]]
    """Each group of tensors after one update."""
    losses: dict[int, float]
    folds: dict[str, BiasFold]
    lacking: list[str]
    """The second biases of the GRUs that have none inside their reset gate."""
    rows: int
    """The size of the batch of that update, for a user's model."""
    sampled: list[StepBatch] | None
    """GRPO's batches. The other backends take them over, since their own would part ways at a near tie."""


class _Losses(Listener):
    def __init__(self) -> None:
        self.by_step: dict[int, float] = {}

    def log(self, step: Step, result: StepResult) -> None:
        self.by_step[step.number] = float(result.loss)


def compare_backends(config: RunConfig, names: Sequence[str] | None, steps: int) -> Iterator[Comparison]:
    """Compare each backend with the first, up to its first difference. Nothing is written."""
    if names is None:
        backends = backends_for(config.model)
    else:
        backends = [check_supports(find_backend(name), config.model) for name in dict.fromkeys(names)]
    if len(backends) < 2:
        code = ", and give each its code in `model.custom`" if config.model.type == "custom" else ""
        raise InputError(
            "`parity` needs two backends. Name them, as in `--backends torch,jax`. Install them with "
            f"{install_command('torch,jax')}{code}."
        )
    config = _in_fp32_without_dropout(config)
    for backend in backends:
        backend.load()  # Before a user's module imports a framework
    first = _trace(backends[0], config, steps, None)
    for backend in backends[1:]:
        other = _trace(backend, config, steps, first)
        for phase, find in _PHASES.items():
            differences = list(find(first, other))
            found = next((difference for difference in differences if difference.too_large), None)
            largest = max(differences, key=lambda difference: difference.size)
            yield Comparison((backends[0].name, backend.name), phase, found or largest)
            if found:
                break


def _in_fp32_without_dropout(config: RunConfig) -> RunConfig:
    model, lora = config.model, config.model.lora
    is_half = config.training.resolved_precision != "fp32"
    if getattr(model, "dropout", 0) or (lora and lora.dropout) or is_half:
        log.info("Comparing in fp32 and without dropout: frameworks round and draw masks in their own ways.")
    if isinstance(model, ModelConfig):
        model = model.model_copy(update={"dropout": 0.0})
    if lora:
        model = model.model_copy(update={"lora": lora.model_copy(update={"dropout": 0.0})})
    training = config.training.model_copy(update={"precision": "fp32"})
    return resolve_data_defaults(config.model_copy(update={"model": model, "training": training}), None)


def _trace(backend: Backend, config: RunConfig, steps: int, first: _Trace | None) -> _Trace:
    log.info("Running %s.", backend.name)
    with custom_model_scope(config, backend, dropout=False) as custom_model:
        data = open_data(config, custom_model)
        start = branch(config, data) if config.checkpoint.branch_from else start_afresh(config, data)
        start.check_can_go_on(config)
        config = resolve_train_tokens(config, data, start)
        so_far = replace(start, last_step=start.state.step + steps)
        objective = setup_class(config, data)(config, backend, data, so_far)
        objective.before_engine()
        engine, recipe = build_engine(config, backend, custom_model, start.saved), Recipe.for_run(config)
        tensors = with_saved_names(engine, first.specs) if first else engine
        buffers = () if config.model.lora else (BUFFERS,)  # Under an adapter, they are the base.
        specs = model_specs(tensors) if buffers else tensors.layouts()[WEIGHTS].stored
        if first:
            _check_comparable(tensors, specs, backend.name, first)
        start.load_into(engine, config)
        objective.connect(engine)
        before = first.before if first else _read(tensors, WEIGHTS, *buffers)
        state = start.state._replace(best=None)
        plan = Plan(config.seed, start.schedule, last_step=state.step + steps, log_interval=1)

        def reset() -> None:
            for group in recipe.slots:
                for name, spec in engine.layouts()[group].stored.items():
                    engine.write(group, name, np.zeros(spec.shape, spec.dtype))
            engine.write_counters(recipe.rule.initial_counters())
            write_model(tensors, before.items())
            restart_average(engine)
            if start.source:
                start.load_into(engine, config)

        reset()
        step_batches = first.sampled if first and first.sampled else _step_batches(objective, steps)
        batch = step_batches[0].micro_batches[0]
        outputs = engine.outputs(batch)
        renamed = recurrent_renames(model_specs(engine), model_specs(tensors))
        gradients = {renamed.get(name, name): value for name, value in engine.gradients(batch).items()}
        if custom_model:
            outputs["the loss in evaluation mode"] = np.array(float(engine.evaluate(batch).mean))
        # One update from that same batch, at the peak learning rate: in a warm-up it would drown in rounding.
        at_peak = replace(plan, schedule=lambda _: config.optimizer.learning_rate)
        Loop(engine, [replace(step_batches[0], micro_batches=[batch])], at_peak, state).run()
        after = {group: _read(tensors, group) for group in (*recipe.weight_groups, *recipe.slots, *buffers)}
        reset()
        losses = _Losses()
        Loop(engine, step_batches, plan, state, listener=losses).run()
    if isinstance(config.model, ModelConfig):
        order = [parameter.name for parameter in config.model.trained()]
    else:  # The order in which their layers ran
        indices = {layer: index for index, layer in enumerate(outputs)}
        order = sorted(gradients, key=lambda name: indices.get(name.rpartition(".")[0], -1))
    gradients = {name: gradients[name] for name in reversed(order)}
    weights, rows = tensors.layouts()[WEIGHTS], batch.size if custom_model else 1
    lacking = [fold.second for fold in weights.incomplete_folds()]
    sampled = step_batches if config.objective.type == "grpo" else None
    values = outputs, gradients, before, after, losses.by_step
    return _Trace(backend.name, specs, *values, weights.folds, lacking, rows, sampled)


def _step_batches(objective: ObjectiveSetup, steps: int) -> list[StepBatch]:
    """Return the first steps' batches. GRPO's are all sampled now, and those without a signal go last."""
    batches = list(itertools.islice(objective.data.feed.step_batches(objective.start.state.position), steps))
    if objective.failure:
        raise objective.failure
    batches.sort(key=lambda batch: batch.metrics.get("no_signal") == 1)
    if batches[0].metrics.get("no_signal") == 1:
        raise InputError(
            f"In {steps} steps, all completions of each prompt had the same reward, so there is no gradient "
            "to compare. Raise `--steps`, or give a reward that tells them apart."
        )
    return batches


def _check_comparable(
    tensors: TensorState, specs: dict[str, TensorSpec], backend: str, first: _Trace
) -> None:
    check_fit(specs, first.specs, f"The model on {first.backend}", f"that on {backend}")
    trained = tensors.layouts()[WEIGHTS]
    expected = {name: first.specs[name] for name in first.gradients}
    check_fit(trained.stored, expected, f"What trains on {first.backend}", f"what trains on {backend}")
    if differing := {fold.second for fold in trained.incomplete_folds()} ^ set(first.lacking):
        name = min(differing)
        raise missing_bias_error(name, f"The model on {backend if name in first.lacking else first.backend}")


def _read(tensors: TensorState, *groups: str) -> dict[str, Array]:
    return {name: tensors.read(group, name) for group in groups for name in tensors.layouts()[group].stored}


def _with_folded_biases(trace: _Trace, folds: Collection[BiasFold]) -> _Trace:
    """Return the trace with the sum of torch's two recurrent biases, which is all that others have."""
    after = {
        group: tensors if group.startswith("optimizer") else dict(fold_biases(folds, tensors.items()))
        for group, tensors in trace.after.items()
    }
    return replace(trace, before=dict(fold_biases(folds, trace.before.items())), after=after)


def _relative(where: str, error: Array, scale: Array, floor: float = 0.0) -> Difference:
    size = float(np.abs(error).max(initial=0))
    relative = size / max(float(np.abs(scale).max()), floor, 1e-30) if size else 0.0
    return Difference(where, relative, TENSOR_TOLERANCE)


def _forward(a: _Trace, b: _Trace) -> Iterator[Difference]:
    for name, output in a.outputs.items():
        where = name if name.startswith("the ") else f"the output of {name}"
        candidates = _rearrangements(b.outputs.get(name), output.shape)
        if found := [_relative(where, other - output, output) for other in candidates]:
            yield min(found, key=lambda difference: difference.size)


def _rearrangements(output: Array | None, shape: tuple[int, ...]) -> list[Array]:
    """Return an output in each axis order that a port may use: channels first or last, time first, merged."""
    if output is None or output.size != math.prod(shape):
        return []
    moved = [np.moveaxis(output, *axes) for axes in ((-1, 1), (1, -1), (0, 1))] if output.ndim > 2 else []
    return [x.reshape(shape) for x in [output, *moved] if x.shape == shape or x.ndim != len(shape)]


def _backward(a: _Trace, b: _Trace) -> Iterator[Difference]:
    # A gradient that is zero in theory is all rounding, so its own size is no measure for it.
    largest = max(float(np.abs(gradient).max()) for gradient in a.gradients.values())
    for name, gradient in a.gradients.items():
        is_rounding = max(np.abs(gradient).max(), np.abs(b.gradients[name]).max()) < 2e-6 * largest
        floor = largest * (0.1 if is_rounding else 1e-4)
        yield _relative(f"the gradient of {name}", b.gradients[name] - gradient, gradient, floor)


def _optimizer(a: _Trace, b: _Trace) -> Iterator[Difference]:
    a, b = (_with_folded_biases(trace, (a.folds | b.folds).values()) for trace in (a, b))
    for group, tensors in a.after.items():
        if group == BUFFERS:
            continue
        for name in (name for name in a.gradients if name in tensors):
            tensor = tensors[name]
            # Adam scales even a gradient that is mere rounding to a full step, so leave those elements out.
            size, gap = np.abs(a.gradients[name]), np.abs(b.gradients[name] - a.gradients[name])
            reliable = ((gap <= 1e-4 * size) & (size >= 1e-4 * size.max())) | (size + gap == 0)
            error = np.maximum(np.abs(b.after[group][name] - tensor) - 4 * np.spacing(np.abs(tensor)), 0)
            change = tensor if group.startswith("optimizer") else tensor - a.before[name]
            where = f"the update of {name}" if group == WEIGHTS else f"{group} of {name}"
            yield _relative(where, error[reliable], change)
    for name, tensor in a.after.get(BUFFERS, {}).items():
        if name in b.after[BUFFERS]:
            error = np.abs(b.after[BUFFERS][name].astype(np.float64) - tensor)
            if name.endswith("running_var") and "jax" in (a.backend, b.backend):
                # Flax divides a batch's variance by its n values, and the others by n - 1.
                error = np.maximum(error - np.maximum(tensor, b.after[BUFFERS][name]) / a.rows, 0)
            yield _relative(f"the buffer {name}", error, tensor.astype(np.float64), 1e-3)


def _losses(a: _Trace, b: _Trace) -> Iterator[Difference]:
    for step, loss in a.losses.items():
        yield Difference(f"the loss of step {step}", abs(b.losses[step] - loss), LOSS_TOLERANCE)


_PHASES = {"forward": _forward, "backward": _backward, "optimizer": _optimizer, "losses": _losses}
