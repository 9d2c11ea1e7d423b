"""Optax optimizers with torch's definitions, one for each parameter group."""

from typing import Any

import jax
import optax

from unified_trainer.engine.recipe import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT, ParameterGroup, Recipe
from unified_trainer_jax.layout import Tensors

States = list[tuple[Any, ...]]
"""For each parameter group, the states of its chain of transformations."""

_SLOT_FIELDS = {FIRST_MOMENT: "mu", SECOND_MOMENT: "nu", MOMENTUM: "trace"}


def _transformation(recipe: Recipe, group: ParameterGroup, rate: Any) -> optax.GradientTransformation:
    settings = recipe.optimizer
    decay = optax.add_decayed_weights(group.weight_decay) if group.weight_decay else optax.identity()
    if settings.name == "adamw":
        parts = [optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps), decay]
    else:
        parts = [decay, optax.trace(settings.momentum) if settings.momentum else optax.identity()]
    return optax.chain(*parts, optax.scale_by_learning_rate(rate * group.rate_factor))


def _of(group: ParameterGroup, tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in group.names}


def initial_states(recipe: Recipe, weights: Tensors) -> States:
    return [_transformation(recipe, group, 0.0).init(_of(group, weights)) for group in recipe.groups]


def update(
    recipe: Recipe, weights: Tensors, states: States, gradients: Tensors, rate: jax.Array
) -> tuple[Tensors, States]:
    new_weights: Tensors = {}
    new_states = []
    for group, state in zip(recipe.groups, states, strict=True):
        old = _of(group, weights)
        updates, state = _transformation(recipe, group, rate).update(_of(group, gradients), state, old)
        new_weights |= optax.apply_updates(old, updates)
        new_states.append(state)
    return new_weights, new_states


def slot_holding(states: States, slot: str, name: str) -> Tensors:
    """The dict, inside the states, that holds one parameter's slot."""
    candidates = (getattr(part, _SLOT_FIELDS[slot], {}) for state in states for part in state)
    return next(tensors for tensors in candidates if name in tensors)


def with_count(states: States, updates: int) -> States:
    def recount(part: Any) -> Any:
        return (
            part._replace(count=jax.numpy.int32(updates))
            if isinstance(part, optax.ScaleByAdamState)
            else part
        )

    return [tuple(map(recount, state)) for state in states]
