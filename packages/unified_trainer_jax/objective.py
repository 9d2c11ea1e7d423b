"""Computes an `Objective` on a language model, one chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from unified_trainer.engine.long_rows import TAUGHT
from unified_trainer.engine.objective import Chunk, Namespace, Objective, TokenValues
from unified_trainer.engine.protocol import NO_TARGET, Batch, LossOutput
from unified_trainer.engine.targets import SHARED, with_aux_loss
from unified_trainer.models.chunk_state import STATE
from unified_trainer.models.forward import Auxiliary, capped
from unified_trainer_jax.frozen import Matrix, frozen_product
from unified_trainer_jax.layers.base import Rngs
from unified_trainer_jax.layers.mask import PREFIX_LENGTHS
from unified_trainer_jax.layers.model import LanguageModel
from unified_trainer_jax.loss import RowChange, with_change
from unified_trainer_jax.model_graph import ModelGraph
from unified_trainer_jax.tensors import Tensors

XP = Namespace(
    jnp,
    stop_gradient=jax.lax.stop_gradient,
    log_softmax=jax.nn.log_softmax,
    take=lambda x, columns: jnp.take_along_axis(x, columns[:, None], 1)[:, 0],
)
TEACHER = "teacher"
"""The field in which a batch carries a `Teacher` into a program, so that its tensors are arguments."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Teacher:
    tensors: Tensors
    graph: ModelGraph = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Head:
    """What turns a model's last states into logits."""

    matrix: Matrix
    change: RowChange | None
    dtype: Any = field(metadata={"static": True})
    cap: float | None = field(metadata={"static": True})
    trains: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, model: LanguageModel, *, trains: bool) -> Self:
        return cls(model.head_matrix(), model.head_change(), model.dtype, model.spec.logit_cap, trains)

    def weights(self) -> Array | None:
        """Return what trains: the matrix, the change of some rows, or nothing."""
        if self.trains:
            return self.matrix.held
        return None if self.change is None else self.change.rows

    def with_weights(self, weights: Any) -> Self:
        if self.trains:
            return replace(self, matrix=replace(self.matrix, held=weights))
        return self if self.change is None else replace(self, change=self.change._replace(rows=weights))

    def logits(self, states: Array) -> Array:
        x = states.astype(self.dtype)
        logits = x @ self.matrix.cast(self.dtype).T if self.trains else frozen_product(x, self.matrix)
        return capped(jnp, with_change(logits, x, self.change).astype(jnp.float32), self.cap)


class _Targets(NamedTuple):
    """All that the chunks need and that gets no gradient. Tokens lie as [chunks, size, ...]."""

    used_chunks: Array
    labels: Array
    head: _Head
    teacher: tuple[_Head, Array] | None
    """The teacher's head and states."""


@dataclass(frozen=True)
class ObjectiveLoss:
    """An objective as an engine's `LossFunction`."""

    objective: Objective
    chunk_tokens: int
    head_trains: bool

    def __call__(self, model: LanguageModel, batch: Batch, key: Array, train: bool) -> LossOutput:
        values, auxiliary = self.token_values(model, batch, nnx.Rngs(key) if train else None)
        fields = {name: jnp.asarray(x) for name, x in batch.items() if name not in (TEACHER, STATE)}
        mean, weight, metrics = self.objective.loss(XP, values, fields)
        loss = LossOutput(jnp.where(weight == 0, 0, mean), weight, dict(metrics))
        return with_aux_loss(jnp, loss, auxiliary, jax.lax.stop_gradient)

    def token_values(
        self, model: LanguageModel, batch: Batch, rngs: Rngs = None
    ) -> tuple[TokenValues, Sequence[Auxiliary]]:
        """Return the objective's values as [rows, tokens].

        The last chunk is filled up with copies of the first target, on which `per_token` is surely defined.
        """
        labels, batch = jnp.ravel(batch["labels"]), _with_idle_padding(batch)
        has_target, size = labels != NO_TARGET, min(self.chunk_tokens, len(labels))
        [places] = jnp.nonzero(has_target, size=len(labels) + -len(labels) % size, fill_value=len(labels))
        sources = jnp.where(places < len(labels), places, has_target.argmax()).reshape(-1, size)

        teacher = None
        if TEACHER in batch:
            other = batch[TEACHER].graph.merge(batch[TEACHER].tensors)
            taught = batch[TAUGHT] if TAUGHT in batch else head_inputs(other, batch, None)[0]
            teacher = _Head.of(other, trains=False), jnp.reshape(taught, (len(labels), -1))[sources]
        states, auxiliary = head_inputs(model, batch, rngs)
        head = _Head.of(model, trains=self.head_trains)
        targets = _Targets(-(-has_target.sum() // size), labels[sources], head, teacher)
        values = _values(self.objective, head.weights(), states[sources], targets)

        def in_rows(chunks: Array) -> Array:
            flat = jnp.zeros(len(labels), jnp.float32).at[places].set(chunks.ravel(), mode="drop")
            return flat.reshape(batch["labels"].shape)

        metrics = jax.lax.stop_gradient(values.metrics)
        return jax.tree.map(in_rows, TokenValues(values.value, metrics)), auxiliary


def _with_idle_padding(batch: Batch) -> Batch:
    """Make each token after a row's last target a document, or attention would visit all of that padding."""
    if PREFIX_LENGTHS not in batch:
        return batch
    indices = jnp.arange(batch["labels"].shape[1])
    last = jnp.where(batch["labels"] != NO_TARGET, indices, -1).max(1, keepdims=True)
    return {**batch, "segment_ids": jnp.where(indices > last, SHARED - 1 - indices, batch["segment_ids"])}


def head_inputs(model: LanguageModel, batch: Batch, rngs: Rngs) -> tuple[Array, Sequence[Auxiliary]]:
    """Return what the head multiplies, as [rows x tokens, width]."""
    *_, (hidden, _, auxiliary) = model.hidden_states(batch, rngs=rngs)
    return model.head_input(hidden).reshape(-1, hidden.shape[-1]), auxiliary


def _chunk_values(
    objective: Objective, targets: _Targets, index: Any, weights: Array | None, x: Array
) -> tuple[Array, dict[str, Array]]:
    """Return the value and the metrics of the chunk at `index`, whose states are `x`."""
    chunk = Chunk(targets.head.with_weights(weights).logits(x), targets.labels[index])
    if targets.teacher:
        head, states = targets.teacher
        chunk = chunk._replace(teacher_logits=head.logits(states[index]))
    value, metrics = objective.per_token(XP, chunk)
    return jax.tree.map(lambda values: values.astype(jnp.float32), (value, dict(metrics)))


def _map_chunks(function: Callable[[Any], Any], targets: _Targets) -> Any:
    """Stack the function's results for the index of each chunk. Chunks without targets get zeros."""

    def add(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda stack, new: stack.at[index].set(new), results, function(index))

    shapes = jax.eval_shape(function, 0)
    zeros = jax.tree.map(lambda one: jnp.zeros((len(targets.labels), *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, targets.used_chunks, add, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _values(objective: Objective, weights: Array | None, x: Array, targets: _Targets) -> TokenValues:
    """Return the values of states [chunks, size, width]. `weights` are those of the head that train."""
    return TokenValues(
        *_map_chunks(lambda at: _chunk_values(objective, targets, at, weights, x[at]), targets)
    )


def _forward(
    objective: Objective, weights: Array | None, x: Array, targets: _Targets
) -> tuple[TokenValues, Any]:
    """Return the values, and what the backward pass needs in the place of their logits.

    A token's value depends on its own state alone. So under a frozen head its gradient is taken at once, and
    is only scaled later. For a head that trains, the logits are computed again.
    """
    if weights is not None:
        return _values(objective, weights, x, targets), (weights, x, targets)

    def with_slopes(index: Any) -> tuple[TokenValues, Array]:
        of_states = partial(_chunk_values, objective, targets, index, None)
        value, differentiate, metrics = jax.vjp(of_states, x[index], has_aux=True)
        return TokenValues(value, metrics), differentiate(jnp.ones_like(value))[0]

    values, slopes = _map_chunks(with_slopes, targets)
    return values, (None, slopes, None)


def _backward(objective: Objective, kept: Any, grad: TokenValues) -> tuple[Array | None, Array, None]:
    weights, x, targets = kept
    if weights is None:
        return None, x * grad.value[..., None], None

    def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        of_both = partial(_chunk_values, objective, targets, index)
        grad_weights, grad_x = jax.vjp(of_both, weights, x[index], has_aux=True)[1](grad.value[index])
        return sums[0] + grad_weights, sums[1].at[index].set(grad_x)

    zeros = jnp.zeros_like(weights), jnp.zeros_like(x)
    grad_weights, grad_x = jax.lax.fori_loop(0, targets.used_chunks, add, zeros)
    return grad_weights, grad_x, None


_values.defvjp(_forward, _backward)
