"""Reduces the losses of batches to one number. All weighting on the host is done here."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unified_trainer.engine.protocol import LossOutput
from unified_trainer.engine.user_loss import is_scalar
from unified_trainer.utils.errors import DataflowError
from unified_trainer.utils.trees import describe

Reduce = str | Callable[[list[float]], Any]


def reduce_values(values: Sequence[float], weights: Sequence[float], reduce: Reduce = "mean") -> float | None:
    """Return one number, or None if nothing counts. A batch of weight zero adds nothing, not even a NaN."""
    counted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if not counted:
        return None
    if reduce == "mean":
        return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)
    values = [value for value, _ in counted]
    if not callable(reduce):
        return sum(values) if reduce == "sum" else values[-1]
    if not is_scalar(result := reduce(values)):
        raise DataflowError(f"`reduce` must return a number, but it gave {describe(result)}.")
    return float(result)


class LossAccumulator:
    """The losses and metrics of an epoch's batches, on the host."""

    def __init__(self, outputs: Iterable[LossOutput] = ()) -> None:
        self.losses: list[float] = []
        self.weights: list[float] = []
        self._metrics: dict[str, tuple[list[float], list[float]]] = {}
        for output in outputs:
            self.add(output)

    def add(self, output: LossOutput) -> None:
        """Add a batch's loss, which waits for the device."""
        weight = float(output.weight)
        if not 0 <= weight < math.inf:
            raise DataflowError(f"The loss reported a `weight` of {weight}. Give a finite number, 0 or more.")
        self.losses.append(float(output.mean))
        self.weights.append(weight)
        for name, value in output.metrics.items():
            values, weights = self._metrics.setdefault(name, ([], []))
            values.append(float(value))
            weights.append(weight)

    def state(self) -> dict[str, Any]:
        return {"losses": self.losses, "weights": self.weights, "metrics": self._metrics}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.losses, self.weights = list(state["losses"]), list(state["weights"])
        self._metrics = {name: (list(pair[0]), list(pair[1])) for name, pair in state["metrics"].items()}

    def loss(self, reduce: Reduce = "mean") -> float | None:
        return reduce_values(self.losses, self.weights, reduce)

    def metrics(self) -> dict[str, float]:
        return {name: nan_if_none(reduce_values(*series)) for name, series in self._metrics.items()}


def nan_if_none(value: float | None) -> float:
    return math.nan if value is None else value
