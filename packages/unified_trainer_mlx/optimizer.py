"""MLX's optimizers with torch's definitions, one for each parameter group."""

import mlx.core as mx
import mlx.optimizers as optim

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.recipe import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT, ParameterGroup, Recipe
from unified_trainer_mlx.tensors import Tensors

_SLOT_KEYS = {FIRST_MOMENT: "m", SECOND_MOMENT: "v", MOMENTUM: "v"}


def _optimizer(recipe: Recipe, group: ParameterGroup) -> optim.Optimizer:
    settings = recipe.optimizer
    if group.optimizer == "sgd":
        return optim.SGD(0.0, settings.momentum or 0.0, group.weight_decay)
    betas = [settings.beta1, settings.beta2]
    return optim.AdamW(0.0, betas, settings.eps, group.weight_decay, bias_correction=True)  # Off by default.


def update(
    recipe: Recipe,
    layout: TensorLayout,
    weights: Tensors,
    slots: dict[str, Tensors],
    gradients: Tensors,
    lr: mx.array,
    updates: mx.array,
) -> tuple[Tensors, dict[str, Tensors]]:
    """Return new weights and slots. The optimizers are made anew each time, so nothing is captured."""
    new_weights: Tensors = {}
    new_slots: dict[str, Tensors] = {slot: {} for slot in slots}
    for group in recipe.groups:
        if group.optimizer == "muon":
            muon_layout, step = layout.subset(group.names), lr * group.rate_factor
            for name, direction, momentum in recipe.muon(mx).directions(
                muon_layout, gradients.get, slots[MOMENTUM]
            ):
                new_weights[name] = weights[name] * (1 - step * group.weight_decay) - step * direction
                new_slots[MOMENTUM][name] = momentum
            continue
        optimizer, group_slots = _optimizer(recipe, group), recipe.slots_of(group.optimizer)
        optimizer.state.update(step=updates, learning_rate=lr * group.rate_factor)
        for name in group.names:
            optimizer.state[name] = {_SLOT_KEYS[slot]: slots[slot][name] for slot in group_slots}
        new_weights |= optimizer.apply_gradients({name: gradients[name] for name in group.names}, weights)
        for slot in group_slots:
            new_slots[slot] |= {name: optimizer.state[name][_SLOT_KEYS[slot]] for name in group.names}
    return new_weights, new_slots
