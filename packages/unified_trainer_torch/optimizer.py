"""torch's fused optimizers, told on the device whether to skip and what to divide by."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import UpdateDecision
from unified_trainer_torch.muon import MuonWithAdamW


def build_optimizer(
    parameters: Mapping[str, Tensor], recipe: Recipe, layout: TensorLayout
) -> torch.optim.Optimizer:
    """Build the optimizer with its state allocated, so that a checkpoint can be written into it."""
    settings = recipe.optimizer
    groups = [
        {
            "params": [parameters[name] for name in group.names],
            "weight_decay": group.weight_decay,
            "rate_factor": group.rate_factor,
        }
        for group in recipe.groups
    ]
    optimizer: torch.optim.Optimizer
    if settings.name == "adamw":
        optimizer = torch.optim.AdamW(
            groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True
        )
    elif settings.name == "muon":
        optimizer = MuonWithAdamW(groups, recipe, layout)
    else:
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum or 0.0, fused=True)
    for group in recipe.groups:
        for parameter in (parameters[name] for name in group.names):
            state, slots = optimizer.state[parameter], recipe.slots_of(group.optimizer)
            state.update({slot_key(slot): torch.zeros_like(parameter) for slot in slots})
            if group.optimizer == "adamw":
                state["step"] = parameter.new_zeros(())
    return optimizer


def slot_key(group: str) -> str:
    return group.removeprefix("optimizer.")


def prepare_update(
    optimizer: torch.optim.Optimizer, gradients: list[Tensor], learning_rate: float, decision: UpdateDecision
) -> bool:
    """Set up the next `optimizer.step()`. False means that it must not be called."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["rate_factor"]
    if decision.divisor.device.type == "mps":
        # Metal's fused kernels have long ignored the two attributes below, so there the host decides.
        torch._foreach_div_(gradients, decision.divisor)
        return bool(decision.apply)
    # This is how `torch.amp.GradScaler` talks to a fused optimizer.
    vars(optimizer).update(grad_scale=decision.divisor, found_inf=(~decision.apply).float())
    return True
