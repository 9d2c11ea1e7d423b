"""Finds the first place where backends differ, from the same weights and rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unified_trainer.backends import Backend, find_backend, installed_backends
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import RunData, open_data
from unified_trainer.engine.protocol import WEIGHTS, Array
from unified_trainer.engine.recipe import Recipe
from unified_trainer.errors import InputError, install_command
from unified_trainer.jobs.start import Start, branch, start_afresh
from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loop.loop import Loop, Plan

log = logging.getLogger(__name__)

TENSOR_TOLERANCE = 2e-4
"""Of a tensor's largest magnitude. Rounding in fp32 stays about a hundred times below it."""
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Difference:
    place: str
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
    """What one backend computed. Gradients run from the last layer back."""

    outputs: dict[str, Array]
    gradients: dict[str, Array]
    before: dict[str, Array]
    after: dict[str, dict[str, Array]]
    """Each group of tensors after one update."""
    losses: dict[int, float]


class _Losses(Logger):
    def __init__(self) -> None:
        self.by_step: dict[int, float] = {}

    def log(self, row: Row) -> None:
        self.by_step[row["step"]] = row["loss"]


def compare_backends(config: RunConfig, names: Sequence[str] | None, steps: int) -> Iterator[Comparison]:
    """Compare each backend with the first, up to its first difference. Nothing is written."""
    backends = (
        installed_backends() if names is None else [find_backend(name) for name in dict.fromkeys(names)]
    )
    if len(backends) < 2:
        raise InputError(
            "`parity` needs two backends. Name them, as in `--backends torch,jax`. Install them with "
            f"{install_command('torch,jax')}."
        )
    config, data = _comparable(config), open_data(config)
    start = branch(config, data) if config.checkpoint.branch_from else start_afresh(config, data)
    start.check_can_go_on(config)
    first = _trace(backends[0], config, data, start, steps)
    for backend in backends[1:]:
        other = _trace(backend, config, data, start, steps)
        for phase, find in _PHASES.items():
            differences = list(find(first, other))
            found = next((difference for difference in differences if difference.too_large), None)
            largest = max(differences, key=lambda difference: difference.size)
            yield Comparison((backends[0].name, backend.name), phase, found or largest)
            if found:
                break


def _comparable(config: RunConfig) -> RunConfig:
    if config.model.dropout or config.training.precision != "fp32":
        log.info("Comparing in fp32 and without dropout: frameworks round and draw masks in their own ways.")
    model = config.model.model_copy(update={"dropout": 0.0})
    training = config.training.model_copy(update={"precision": "fp32"})
    return config.model_copy(update={"model": model, "training": training})


def _trace(backend: Backend, config: RunConfig, data: RunData, start: Start, steps: int) -> _Trace:
    log.info("Running %s.", backend.name)
    recipe, state = Recipe.for_run(config), replace(start.state, best=None)
    engine = backend.load().build_engine(config.model, recipe)
    names = [parameter.name for parameter in reversed(config.model.parameters())]
    plan = Plan(backend.name, config.seed, start.schedule, last_step=state.step + steps, log_interval=1)

    def reset() -> None:
        for group in recipe.slots:
            for name, weight in before.items():
                engine.write(group, name, np.zeros_like(weight))
        engine.write_counters(recipe.rule.initial_counters())
        start.load_into(engine, config)

    start.load_into(engine, config)
    batch = data.feed.draw(state.position).micro_batches[0]
    outputs = dict(zip(config.model.stage_names(), engine.stages(batch), strict=True))
    gradients = engine.gradients(batch)
    before = {name: engine.read(WEIGHTS, name) for name in names}

    # One update from that same batch, at the peak rate: early in a warm-up it would drown in rounding.
    draw = replace(data.feed.draw(state.position), micro_batches=[batch])
    Loop(engine, [draw], replace(plan, schedule=lambda _: config.optimizer.learning_rate), state).run()
    groups = recipe.weight_groups + recipe.slots
    after = {group: {name: engine.read(group, name) for name in names} for group in groups}

    reset()
    losses = _Losses()
    Loop(engine, data.feed.draws(state.position), plan, state, loggers=[losses]).run()
    return _Trace(outputs, {name: gradients[name] for name in names}, before, after, losses.by_step)


def _relative(place: str, error: Array, scale: Array, floor: float = 0.0) -> Difference:
    size = float(np.abs(error).max(initial=0))
    return Difference(place, size and size / max(float(np.abs(scale).max()), floor, 1e-30), TENSOR_TOLERANCE)


def _forward(a: _Trace, b: _Trace) -> Iterator[Difference]:
    for name, output in a.outputs.items():
        yield _relative(f"the output of {name}", b.outputs[name] - output, output)


def _backward(a: _Trace, b: _Trace) -> Iterator[Difference]:
    # A gradient that is zero in theory is all rounding, so its own size is no measure for it.
    floor = 1e-4 * max(float(np.abs(gradient).max()) for gradient in a.gradients.values())
    for name, gradient in a.gradients.items():
        yield _relative(f"the gradient of {name}", b.gradients[name] - gradient, gradient, floor)


def _optimizer(a: _Trace, b: _Trace) -> Iterator[Difference]:
    for group, tensors in a.after.items():
        for name, tensor in tensors.items():
            # Adam scales even a gradient that is mere rounding to a full step, so leave those elements out.
            size, gap = np.abs(a.gradients[name]), np.abs(b.gradients[name] - a.gradients[name])
            sound = ((gap <= 1e-4 * size) & (size >= 1e-4 * size.max())) | (size + gap == 0)
            error = np.maximum(np.abs(b.after[group][name] - tensor) - 4 * np.spacing(np.abs(tensor)), 0)
            change = tensor if group.startswith("optimizer") else tensor - a.before[name]
            place = f"the update of {name}" if group == WEIGHTS else f"{group} of {name}"
            yield _relative(place, error[sound], change)


def _losses(a: _Trace, b: _Trace) -> Iterator[Difference]:
    for step, loss in a.losses.items():
        yield Difference(f"the loss of step {step}", abs(b.losses[step] - loss), LOSS_TOLERANCE)


_PHASES = {"forward": _forward, "backward": _backward, "optimizer": _optimizer, "losses": _losses}
