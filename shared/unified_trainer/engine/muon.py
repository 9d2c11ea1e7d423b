"""Muon, written once for the arrays of every framework.

It is `torch.optim.Muon` with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`, except that an fp32 run
orthogonalises in fp32. A matrix is taken as checkpoints hold it, whatever a framework makes of it.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.models.chunks import transposed
from unified_trainer.models.parameter import Parameter

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""The odd quintic that each iteration applies to the singular values."""
ITERATIONS = 5
DEFAULT_MOMENTUM = 0.95
UPDATE_SIZE = 0.2
"""The root mean square of an update. It is about AdamW's, so one learning rate and decay serve both."""

_EMBEDDING_OR_HEAD = re.compile(r"embed|(^|\.)(emb|wte|wpe|(lm_)?head)(\.|$)")


def is_inner_matrix(parameter: Parameter) -> bool:
    """Return whether Muon updates a matrix, or a stack of them. AdamW keeps embeddings and heads."""
    is_matrix = len(parameter.shape) == 2 or parameter.role == "linear"
    return is_matrix and min(parameter.shape[-2:]) > 1 and not _EMBEDDING_OR_HEAD.search(parameter.name)


@dataclass(frozen=True)
class Muon:
    """Computes Muon's updates. The caller holds the momenta, and applies the rate and the weight decay."""

    xp: Any
    """The framework's array module."""
    momentum: float
    in_bf16: bool
    matmul: Callable[[Any, Any], Any] = operator.matmul

    def directions(
        self, layout: TensorLayout, gradient: Callable[[str], Any], momenta: Mapping[str, Any]
    ) -> Iterator[tuple[str, Any, Any]]:
        """Yield each native tensor's name, its update at a learning rate of 1, and its new momentum."""
        new: dict[str, Any] = {}

        def nesterov(name: str) -> Any:
            grad = gradient(name)
            new[name] = momenta[name] + (1 - self.momentum) * (grad - momenta[name])
            return grad + self.momentum * (new[name] - grad)

        for stored in layout.stored:
            matrix = layout.gather(stored, nesterov, self.xp)
            scaled = self._orthogonalize(matrix) * (UPDATE_SIZE * math.sqrt(max(matrix.shape[-2:])))
            for name, direction in layout.scatter(stored, scaled):
                yield name, direction, new.pop(name)

    def _orthogonalize(self, matrix: Any) -> Any:
        """Run the Newton-Schulz iterations, on each matrix of a stack by itself.

        A tall matrix is transposed, for a smaller Gram matrix.
        """
        xp, is_tall = self.xp, matrix.shape[-2] > matrix.shape[-1]
        matmul = self.matmul if matrix.ndim == 2 else operator.matmul
        a, b, c = COEFFICIENTS
        squares = (
            (matrix * matrix).sum() if matrix.ndim == 2 else (matrix * matrix).sum((1, 2))[:, None, None]
        )
        x = matrix / xp.clip(xp.sqrt(squares), 1e-7, None)
        x = xp.asarray(transposed(x) if is_tall else x, dtype=xp.bfloat16 if self.in_bf16 else xp.float32)
        for _ in range(ITERATIONS):
            gram = matmul(x, transposed(x))
            x = a * x + matmul(b * gram + c * matmul(gram, transposed(gram)), x)
        return xp.asarray(transposed(x) if is_tall else x, dtype=xp.float32)
