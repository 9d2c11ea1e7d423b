"""A model's outputs for some rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """A model's outputs, with None for what it cannot give. They add and divide, for a mean over models."""

    predictions: Floats
    """Quantities as [rows], or the fraction of the votes for each class as [rows, classes]."""
    probabilities: Floats | None = None
    """The probabilities, as [rows, classes]."""
    decisions: Floats | None = None
    """The `decision_function` of a model without probabilities, as [rows, classes]."""

    @classmethod
    def from_outputs(cls, outputs: Floats) -> "Scores":
        """Return the scores of quantities as [rows], or of probabilities as [rows, classes]."""
        if outputs.ndim == 1:
            return cls(outputs)
        return cls(one_hot(outputs.argmax(1), outputs.shape[1]), outputs)

    @property
    def rows(self) -> int:
        return len(self.predictions)

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 for a regression."""
        return self.predictions.shape[1] if self.predictions.ndim == 2 else 0

    @property
    def ranking(self) -> Floats | None:
        """The scores that order the rows for each class, as a ROC curve needs them."""
        return self.decisions if self.probabilities is None else self.probabilities

    @cached_property
    def predicted(self) -> NDArray[Any]:
        """The predicted quantity or class of each row. Where models disagree, their mean ranking decides."""
        if not self.classes:
            return self.predictions
        voted = self.predictions.argmax(1)
        if self.ranking is None:
            return voted
        return np.where(self.predictions.max(1) == 1, voted, self.ranking.argmax(1))

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self._arrays if array is not None)

    def take(self, rows: Any) -> "Scores":
        others = (None if array is None else array[rows] for array in self._arrays[1:])
        return Scores(self.predictions[rows], *others)

    def __add__(self, other: "Scores") -> "Scores":
        pairs = zip(self._arrays[1:], other._arrays[1:], strict=True)
        others = (None if left is None or right is None else left + right for left, right in pairs)
        return Scores(self.predictions + other.predictions, *others)

    def __truediv__(self, count: float) -> "Scores":
        others = (None if array is None else array / count for array in self._arrays[1:])
        return Scores(self.predictions / count, *others)

    @property
    def _arrays(self) -> tuple[Floats | None, ...]:
        return self.predictions, self.probabilities, self.decisions


def one_hot(labels: NDArray[Any], classes: int) -> Floats:
    return (labels[:, None] == np.arange(classes)).astype(float)
