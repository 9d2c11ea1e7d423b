"""Optax for the engine, which keeps an optimizer's state as named groups of arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.protocol import OPTIMIZER
from unified_trainer.engine.recipe import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT, ParameterGroup, Recipe
from unified_trainer_jax.model_graph import ModelGraph
from unified_trainer_jax.tensors import Tensors, at_least_fp32, copied, zeros_like

Groups = dict[str, Tensors]


class UpdateContext(NamedTuple):
    """The values on which an update may depend besides the gradients."""

    learning_rate: jax.Array
    updates: jax.Array
    """The updates so far."""
    loss: jax.Array
    loss_at: Callable[[Tensors], jax.Array] | None
    """Gives the loss of the same batch with other weights, if the step has only one batch."""


class Optimizer(Protocol):
    def init(self, weights: Tensors, mesh: Mesh | None) -> Groups: ...

    def update(
        self, gradients: Tensors, weights: Tensors, old: Groups, context: UpdateContext
    ) -> tuple[Tensors, Groups]:
        """Return the new weights and the new state."""


class RecipeOptimizer(Optimizer):
    """A config's optimizer, with torch's definitions and one chain for each parameter group."""

    def __init__(self, recipe: Recipe, layout: TensorLayout) -> None:
        self._recipe, self._layout = recipe, layout

    def init(self, weights: Tensors, mesh: Mesh | None) -> Groups:
        recipe = self._recipe
        slots = {slot: {name: weights[name] for name in recipe.names_in(slot)} for slot in recipe.slots}
        return zeros_like(slots, mesh and jax.tree.map(lambda slot: slot.sharding, slots)) if slots else {}

    def update(
        self, gradients: Tensors, weights: Tensors, old: Groups, context: UpdateContext
    ) -> tuple[Tensors, Groups]:
        new_weights: Tensors = {}
        new: Groups = {slot: {} for slot in self._recipe.slots}
        for group in self._recipe.groups:
            chain, params = self._chain(group, context.learning_rate), _in_group(group, weights)
            slots = {slot: _in_group(group, old[slot]) for slot in self._recipe.slots_of(group.optimizer)}
            state = tuple(
                _with_slots(part, slots, context.updates) for part in jax.eval_shape(chain.init, params)
            )
            updates, state = chain.update(_in_group(group, gradients), state, params)
            new_weights |= optax.apply_updates(params, updates)
            for slot in slots:
                new[slot] |= next(
                    getattr(part, _FIELDS[slot]) for part in state if hasattr(part, _FIELDS[slot])
                )
        return new_weights, new

    def _chain(self, group: ParameterGroup, learning_rate: jax.Array) -> optax.GradientTransformation:
        settings = self._recipe.optimizer
        decay = optax.add_decayed_weights(group.weight_decay) if group.weight_decay else optax.identity()
        if group.optimizer == "adamw":
            steps = [optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps), decay]
        elif group.optimizer == "muon":
            steps = [optax.GradientTransformation(optax.trace(0).init, self._orthogonalise), decay]
        else:
            steps = [decay, optax.trace(settings.momentum) if settings.momentum else optax.identity()]
        return optax.chain(*steps, optax.scale_by_learning_rate(learning_rate * group.rate_factor))

    def _orthogonalise(
        self, gradients: Any, state: Any, weights: Any = None
    ) -> tuple[Tensors, optax.TraceState]:
        directions, momenta = {}, {}
        muon, layout = self._recipe.muon(jnp), self._layout.subset(gradients)
        for name, direction, momentum in muon.directions(layout, gradients.get, state.trace):
            directions[name], momenta[name] = direction, momentum
        return directions, optax.TraceState(momenta)


_FIELDS = {FIRST_MOMENT: "mu", SECOND_MOMENT: "nu", MOMENTUM: "trace"}


def _in_group(group: ParameterGroup, tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in group.names}


def _with_slots(part: Any, slots: Groups, updates: jax.Array) -> Any:
    if isinstance(part, optax.ScaleByAdamState):
        return optax.ScaleByAdamState(updates, slots[FIRST_MOMENT], slots[SECOND_MOMENT])
    return optax.TraceState(slots[MOMENTUM]) if isinstance(part, optax.TraceState) else part


class UserOptimizer(Optimizer):
    """A user's Optax optimizer. It sees the weights in the model's structure, and in at least fp32."""

    _treedef: Any

    def __init__(self, transformation: optax.GradientTransformation, graph: ModelGraph) -> None:
        self._transformation = optax.with_extra_args_support(transformation)
        self._graph = graph

    def init(self, weights: Tensors, mesh: Mesh | None) -> Groups:
        def init(weights: Tensors) -> Any:
            return jax.tree.map(jnp.asarray, self._transformation.init(self._upcast(weights)))

        # Only outside `jit` do zeros take over the weights' shardings.
        state, self._treedef = jax.tree.flatten_with_path(init(weights) if mesh else jax.jit(init)(weights))
        self._names = [jax.tree_util.keystr(keys, simple=True, separator=".") or "state" for keys, _ in state]
        return {OPTIMIZER: copied(dict(zip(self._names, (value for _, value in state), strict=True)), mesh)}

    def update(
        self, gradients: Tensors, weights: Tensors, old: Groups, context: UpdateContext
    ) -> tuple[Tensors, Groups]:
        graph, before, loss_at = self._graph, self._upcast(weights), context.loss_at
        tree = graph.as_tree(gradients)
        # Line searches and plateau schedules take these, and other optimizers ignore them.
        extras = {"value": context.loss, "grad": tree}
        if loss_at:
            extras["value_fn"] = lambda weights: loss_at(graph.from_tree(weights))
        state = self._treedef.unflatten([old[OPTIMIZER][name] for name in self._names])
        updates, state = self._transformation.update(tree, state, before, **extras)
        flat = dict(zip(self._names, self._treedef.flatten_up_to(state), strict=True))
        return graph.from_tree(optax.apply_updates(before, updates)), {OPTIMIZER: flat}

    def _upcast(self, weights: Tensors) -> Any:
        return self._graph.as_tree(
            {name: value.astype(at_least_fp32(value.dtype)) for name, value in weights.items()}
        )
