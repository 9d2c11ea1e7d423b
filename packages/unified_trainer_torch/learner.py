"""Steps a user's module with their optimizer, in place."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from unified_trainer.dataflow.callables import parameters_of
from unified_trainer.dataflow.loss import Call, Loss
from unified_trainer.dataflow.trees import map_leaves
from unified_trainer.engine.protocol import Array, Outcome
from unified_trainer.errors import DataflowError, InputError, check_choice
from unified_trainer.fit.learner import Learner, check_instance, check_step_options
from unified_trainer_torch.device import default_generator
from unified_trainer_torch.tensors import ModuleHolder, as_input, from_numpy, model_tensors


class TorchLearner(Learner):
    """The model stays on its device, and batches go there."""

    backend = "torch"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[..., Any],
        clip_grad_norm: float | None,
        compile: bool | Mapping[str, Any],
        sync: str,
        scheduler: LRScheduler | None,
    ) -> None:
        check_instance("model", model, nn.Module, "torch")
        check_instance("optimizer", optimizer, Optimizer, "torch")
        check_step_options(clip_grad_norm, compile, sync)
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise InputError(
                "`scheduler` does not set the rate of this `optimizer`. Build it on the same one."
            )
        self.model, self.optimizer, self.loss = model, optimizer, Loss(loss_fn)
        self._clip, self._scheduler = clip_grad_norm, scheduler
        if not {*map(id, self._parameters())} & {*map(id, model.parameters())}:
            raise InputError("`optimizer` holds no parameter of `model`. Build it on `model.parameters()`.")
        self._compiled = copy.copy(self.loss)
        if compile is not False:
            options = {} if compile is True else dict(compile)
            for key in options:
                check_choice(
                    "key of `compile`", key, [one.name for one in parameters_of(torch.compile) or ()][1:]
                )
            self._compiled.function = torch.compile(loss_fn, **options)
        self._takes_closure = any(
            one.default is one.empty and one.name == "closure" for one in parameters_of(optimizer.step) or ()
        )
        self._again: Call | None = None

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _first(self) -> Tensor:
        return self.optimizer.param_groups[0]["params"][0]

    def convert(self, batch: Any) -> Any:
        first = self._first()
        device, double = first.device, first.dtype is torch.float64
        return map_leaves(lambda leaf: as_input(leaf, device, double=double), batch)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if not self._first().is_cpu:
            default_generator(self._first().device).manual_seed(seed)

    def draw_seed(self) -> int:
        return int(torch.randint(2**31 - 1, (), device="cpu"))

    def step(self, call: Call) -> tuple[Outcome, Tensor | None]:
        outcome = self._backward(call)
        return outcome, self._update(outcome)

    def gradients(self, call: Call) -> tuple[Outcome, dict[str, Tensor]]:
        outcome = self._backward(call)
        return outcome, {
            name: one.grad for name, one in self.model.named_parameters() if one.grad is not None
        }

    def update(self, outcome: Outcome, gradients: Mapping[str, Tensor]) -> Tensor | None:
        for name, parameter in self.model.named_parameters():
            parameter.grad = gradients.get(name)
        return self._update(outcome)

    def evaluate(self, call: Call) -> Outcome:
        with torch.no_grad():
            return self._outcome(call)

    def check_monitor(self, mode: str) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau) and self._scheduler.mode != mode:
            raise InputError(
                f"`monitor_mode` is {mode!r}, but the scheduler's `mode` is not. Make them equal."
            )

    def end_epoch(self, monitor_value: float) -> None:
        self.optimizer.zero_grad()
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(monitor_value)

    def holder(self, **groups: Mapping[str, Any]) -> ModuleHolder:
        return ModuleHolder(self.model, None, **groups)

    def from_host(self, array: Array) -> Tensor:
        return from_numpy(array)

    def optimizer_kind(self) -> list[Any]:
        """torch keeps the state by position, so the parameters must come in the same order."""
        names = {id(tensor): name for name, tensor in model_tensors(self.model).items()}
        groups = [[names.get(id(one)) for one in group["params"]] for group in self.optimizer.param_groups]
        return [*(type(one).__name__ for one in (self.optimizer, self._scheduler) if one), *groups]

    def optimizer_state(self) -> Any:
        """With the parameters that lie outside the model, such as those of a loss."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "outside": self._outside(),
        }

    def load_optimizer_state(self, state: Any) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        for parameter, value in zip(self._outside(), state["outside"], strict=True):
            parameter.detach().copy_(value)

    def extra_state(self) -> dict[str, Any]:
        return {name: one for name, one in self.model.state_dict().items() if not isinstance(one, Tensor)}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            self.model.load_state_dict(self.model.state_dict() | state)

    def _outside(self) -> list[Tensor]:
        own = {*map(id, self.model.parameters())}
        return [parameter for parameter in self._parameters() if id(parameter) not in own]

    def _outcome(self, call: Call) -> Outcome:
        return self._compiled(self.model, call)

    def _backward(self, call: Call) -> Outcome:
        if type(self.optimizer).zero_grad is Optimizer.zero_grad:  # The same, without its profiler's cost
            for parameter in self._parameters():
                parameter.grad = None
        else:
            self.optimizer.zero_grad()
        mean, weight, metrics = self._outcome(call)
        if not getattr(mean, "requires_grad", False):
            raise DataflowError("The loss does not depend on any weight that trains. Return it undetached.")
        mean.backward()
        self._again = call if self._takes_closure else None
        metrics = metrics and {name: _detached(value) for name, value in metrics.items()}
        return Outcome(mean.detach(), _detached(weight), metrics)

    def _update(self, outcome: Outcome) -> Tensor | None:
        norm = self._clipped()
        if outcome.weight == 0:  # Only a weight from the loss makes the host wait.
            return norm
        if call := self._again:
            self.optimizer.step(lambda: (self._backward(call).mean, self._clipped())[0])
        else:
            self.optimizer.step()
        if self._scheduler and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()
        return norm

    def _clipped(self) -> Tensor | None:
        if self._clip is None:
            return None
        gradients = [one.grad for one in self._parameters() if one.grad is not None]
        if {(type(one), one.is_cpu) for one in gradients} != {(Tensor, True)}:
            return nn.utils.clip_grad_norm_(self._parameters(), self._clip)
        # The same numbers, without the cost of sorting tensors by device.
        norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(one) for one in gradients]))
        if not (factor := self._clip / (norm + 1e-6)) >= 1:
            for gradient in gradients:
                gradient.mul_(factor)
        return norm


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
