"""One optimizer with groups of Muon and groups of torch's fused AdamW."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.recipe import Recipe
from unified_trainer_torch.cpu_matmul import matmul
from unified_trainer_torch.device import true_fp32


class MuonWithAdamW(torch.optim.Optimizer):
    """Steps each of a recipe's groups with its own optimizer, and skips as a fused optimizer does."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    """What to divide the gradients by, and whether to skip, as a fused optimizer is told."""

    def __init__(self, groups: list[dict[str, Any]], recipe: Recipe, layout: TensorLayout) -> None:
        super().__init__(groups, {})
        self._recipe, self._layout, self._muon = recipe, layout, replace(recipe.muon(torch), matmul=matmul)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure:  # Lightning passes one that does nothing.
            closure()
        for group, planned in zip(self.param_groups, self._recipe.groups, strict=True):
            weights = {
                name: p for name, p in zip(planned.names, group["params"], strict=True) if p.grad is not None
            }
            with true_fp32():
                (self._step_muon if planned.optimizer == "muon" else self._step_adamw)(group, weights)

    def _step_muon(self, group: dict[str, Any], weights: dict[str, Any]) -> None:
        divisor = 1 if self.grad_scale is None else self.grad_scale
        momenta = {name: self.state[weight]["momentum_buffer"] for name, weight in weights.items()}
        for name, direction, momentum in self._muon.directions(
            self._layout.subset(weights), lambda name: weights[name].grad / divisor, momenta
        ):
            moved = direction.mul_(-group["lr"]).add_(
                weights[name], alpha=1 - group["lr"] * group["weight_decay"]
            )
            for old, new in ((weights[name], moved), (momenta[name], momentum)):
                old.copy_(new if self.found_inf is None else old.where(self.found_inf > 0, new))

    def _step_adamw(self, group: dict[str, Any], weights: dict[str, Any]) -> None:
        settings, states = self._recipe.optimizer, [self.state[weight] for weight in weights.values()]
        first, second, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            list(weights.values()),
            [weight.grad for weight in weights.values()],
            first,
            second,
            [],
            steps,
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=settings.eps,
            maximize=False,
        )
