"""`parity`: finds the first difference between backends, from the same weights and rows."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.layout import BiasFold, fold_biases
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array
from unified_trainer.jobs.parity_trace import Trace, trace_backend
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.models import ModelConfig
from unified_trainer.plugins.backends import backends_for, check_supports, find_backend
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
    first = trace_backend(backends[0], config, steps, None)
    for backend in backends[1:]:
        other = trace_backend(backend, config, steps, first)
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


def _with_folded_biases(trace: Trace, folds: Collection[BiasFold]) -> Trace:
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


def _forward(a: Trace, b: Trace) -> Iterator[Difference]:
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


def _backward(a: Trace, b: Trace) -> Iterator[Difference]:
    # A gradient that is zero in theory is all rounding, so its own size is no measure for it.
    largest = max(float(np.abs(gradient).max()) for gradient in a.gradients.values())
    for name, gradient in a.gradients.items():
        is_rounding = max(np.abs(gradient).max(), np.abs(b.gradients[name]).max()) < 2e-6 * largest
        floor = largest * (0.1 if is_rounding else 1e-4)
        yield _relative(f"the gradient of {name}", b.gradients[name] - gradient, gradient, floor)


def _optimizer(a: Trace, b: Trace) -> Iterator[Difference]:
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


def _losses(a: Trace, b: Trace) -> Iterator[Difference]:
    for step, loss in a.losses.items():
        yield Difference(f"the loss of step {step}", abs(b.losses[step] - loss), LOSS_TOLERANCE)


_PHASES = {"forward": _forward, "backward": _backward, "optimizer": _optimizer, "losses": _losses}
