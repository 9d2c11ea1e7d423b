"""Maps an `Objective` over a language model's logits, one chunk of targets at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from unified_trainer.engine.objective import Chunk, Namespace, Objective, TokenValues
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.models.forward import capped
from unified_trainer_mlx.frozen import for_many_products, frozen_product
from unified_trainer_mlx.loss import RowChange, with_backward, with_change
from unified_trainer_mlx.packed import Matrix
from unified_trainer_mlx.sums import total


def _log_softmax(logits: mx.array) -> mx.array:
    """Return log-probabilities. One pass of exponentials, which are slow on a CPU, serves both ways."""
    x = mx.stop_gradient(logits)
    probs = mx.softmax(x, -1)
    whole = total(probs)[..., None]
    log_probs = x - x.max(-1, keepdims=True) + mx.log(probs.max(-1, keepdims=True) / whole)
    return with_backward(log_probs, [logits], lambda grad: [grad - probs * (total(grad)[..., None] / whole)])


XP = Namespace(
    mx,
    stop_gradient=mx.stop_gradient,
    log_softmax=_log_softmax,
    take=lambda x, columns: mx.take_along_axis(x, columns[:, None], 1)[:, 0],
    total=total,
)


class Readout(NamedTuple):
    """The states [targets, width] that a model's head multiplies, and that head."""

    states: mx.array
    matrix: Matrix
    change: RowChange | None
    cap: float | None

    def with_weights(self, weights: mx.array) -> "Readout":
        """Replace what may train of the head: the changed rows if it has such, or else its matrix."""
        if self.change:
            return self._replace(change=RowChange(self.change.ids, weights))
        return self._replace(matrix=weights)

    def constant(self) -> "Readout":
        """Return the same without gradients, with the head cast once for all chunks."""
        states, matrix = mx.stop_gradient(self.states), self.matrix
        matrix = for_many_products(
            mx.stop_gradient(matrix) if isinstance(matrix, mx.array) else matrix, states
        )
        change = self.change and RowChange(self.change.ids, mx.stop_gradient(self.change.rows))
        return Readout(states, matrix, change, self.cap)

    def chunk(self, span: slice, after: Sequence[mx.array]) -> "Readout":
        """Return some targets, which wait for `after`. Left lazy, all could be computed at once."""
        states: Any = mx.depends(self.states[span], after)
        return self._replace(states=states)

    def logits(self) -> mx.array:
        logits = with_change(frozen_product(self.states, self.matrix), self.states, self.change)
        return capped(mx, logits.astype(mx.float32), self.cap)


@dataclass
class ChunkedValues:
    """An objective's values of [targets], of which neither pass holds more than `size` tokens' logits."""

    objective: Objective
    student: Readout
    teacher: Readout | None
    targets: mx.array
    """The labels, among which `NO_TARGET` marks a token that only fills up. It gets no gradient."""
    size: int

    def __post_init__(self) -> None:
        self._spans = [slice(start, start + self.size) for start in range(0, len(self.targets), self.size)]
        self._has_target = mx.not_equal(self.targets, NO_TARGET)[:, None]
        self._student, self._teacher = self.student.constant(), self.teacher and self.teacher.constant()

    def without_gradients(self) -> TokenValues:
        chunks: list[TokenValues] = []
        after: list[mx.array] = []
        for span in self._spans:
            chunks.append(self._per_token(span, after)(self._student.chunk(span, after).logits()))
            after = [chunks[-1].value, *chunks[-1].metrics.values()]
        return _joined(chunks)

    def under_frozen_head(self) -> TokenValues:
        """Return values that have a gradient with respect to the states.

        A token's value depends on its own state alone. So its gradient is taken at once, and scaled later.
        """
        chunks: list[TokenValues] = []
        gradients: list[mx.array] = []
        after: list[mx.array] = []
        for span in self._spans:
            values, gradient = _own_gradients(self._per_token(span, after), self._student.chunk(span, after))
            chunks.append(values)
            gradients.append(gradient)
            after = [values.value, *values.metrics.values(), gradient]

        def backward(grad: mx.array) -> list[mx.array]:
            return [mx.where(self._has_target, mx.concatenate(gradients) * grad[:, None], 0)]

        value, metrics = _joined(chunks)
        return TokenValues(with_backward(value, [self.student.states], backward), metrics)

    def under_trained_head(self) -> TokenValues:
        """Return values that also have a gradient with respect to the head, which needs the logits again."""
        value, metrics = self.without_gradients()
        weights: Any = self.student.change.rows if self.student.change else self.student.matrix

        def backward(grad: mx.array) -> list[mx.array]:
            of_states: list[mx.array] = []
            of_weights, after = mx.zeros(weights.shape), [grad, value]
            for span in self._spans:
                of_chunk, more = self._chunk_gradients(span, after, grad[span])
                of_states.append(of_chunk)
                of_weights = of_weights + more
                after = [of_chunk, of_weights]
            return [mx.concatenate(of_states), of_weights]

        return TokenValues(with_backward(value, [self.student.states, weights], backward), metrics)

    def _chunk_gradients(self, span: slice, after: Sequence[mx.array], grad: mx.array) -> list[mx.array]:
        """Return the gradients of a chunk's states and of the head's weights, given that of its values."""
        chunk, per_token = self._student.chunk(span, after), self._per_token(span, after)

        def value(states: mx.array, weights: mx.array) -> mx.array:
            logits = chunk._replace(states=states).with_weights(weights.astype(states.dtype)).logits()
            # The gradient of MLX's `where` is a product, which would let a filler's NaN through.
            logits = with_backward(logits, [logits], lambda grad: [mx.where(self._has_target[span], grad, 0)])
            return per_token(logits).value

        weights: Any = chunk.change.rows if chunk.change else chunk.matrix
        return mx.vjp(value, [chunk.states, weights], [grad])[1]

    def _per_token(self, span: slice, after: Sequence[mx.array]) -> Callable[[mx.array], TokenValues]:
        """Return the function from the student's logits of a chunk to its values, in fp32."""
        labels = mx.maximum(self.targets[span], 0)
        taught = self._teacher.chunk(span, after).logits() if self._teacher else None

        def per_token(logits: mx.array) -> TokenValues:
            value, metrics = self.objective.per_token(XP, Chunk(logits, labels, taught))
            metrics = {name: mx.stop_gradient(x).astype(mx.float32) for name, x in metrics.items()}
            return TokenValues(value.astype(mx.float32), metrics)

        return per_token


def in_rows(tokens: TokenValues, inputs: dict[str, mx.array], width: int) -> TokenValues:
    """Put the values of a trimmed batch's targets into [rows, `width`], with 0 elsewhere."""
    labels, has_target = inputs["labels"], mx.not_equal(inputs["targets"], NO_TARGET)

    def placed(values: mx.array) -> mx.array:
        flat = mx.zeros(labels.size).at[inputs["target_indices"]].add(mx.where(has_target, values, 0))
        return mx.pad(flat.reshape(labels.shape), [(0, 0), (0, width - labels.shape[1])])

    return TokenValues(placed(tokens.value), {name: placed(x) for name, x in tokens.metrics.items()})


def _own_gradients(
    per_token: Callable[[mx.array], TokenValues], chunk: Readout
) -> tuple[TokenValues, mx.array]:
    """Return a chunk's values, and the gradient of each with respect to its own state."""

    def summed(states: mx.array) -> tuple[Any, ...]:
        value, metrics = per_token(chunk._replace(states=states).logits())
        return value.sum(), value, metrics

    (_, value, metrics), gradient = mx.value_and_grad(summed)(chunk.states)
    return TokenValues(value, metrics), gradient


def _joined(chunks: Sequence[TokenValues]) -> TokenValues:
    metrics = {name: mx.concatenate([one.metrics[name] for one in chunks]) for name in chunks[0].metrics}
    return TokenValues(mx.concatenate([one.value for one in chunks]), metrics)
