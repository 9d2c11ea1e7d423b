"""Steps a user's module with their optimizer, in place."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array, LossOutput, StepResult
from unified_trainer.engine.update_rule import Counters, Scalar, UpdateRule
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.fit.learner import Learner, check_instance, check_step_options, rule_for
from unified_trainer.utils.callables import parameters_of
from unified_trainer.utils.errors import DataflowError, InputError, check_choice
from unified_trainer.utils.trees import map_leaves
from unified_trainer_torch.device import DTYPES, check_precision, default_generator
from unified_trainer_torch.tensors import ModuleState, as_input, from_numpy, model_tensors
from unified_trainer_torch.trainer.updates import BufferCopies, Sums, gradients_of, updater_for, weights_of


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
        self.prepare("fp32")

    def prepare(self, precision: Precision) -> None:
        device = self._first().device
        check_precision(precision, device, "precision")
        if precision == "fp16" and any(weight.dtype is torch.float16 for weight in self._parameters()):
            raise InputError("`precision` is fp16, which needs fp32 weights. Call `model.float()` first.")
        self._autocast = None if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
        per_update = None if isinstance(self._scheduler, ReduceLROnPlateau) else self._scheduler
        kind = updater_for(self.optimizer, self._takes_closure)
        self._updater = kind(self.optimizer, per_update, rule_for(self._clip, precision))
        self._find_buffers()

    @property
    def rule(self) -> UpdateRule:
        return self._updater.rule

    def _find_buffers(self) -> None:
        """Note where the buffers are that a checkpoint would hold. Walking the model at each step is slow."""
        self._buffers = [
            (layer._buffers, name)
            for layer in self.model.modules()
            for name in layer._buffers.keys() - getattr(layer, "_non_persistent_buffers_set", set())
        ]

    def _parameters(self) -> list[Tensor]:
        return weights_of(self.optimizer)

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

    def step(self, call: Call) -> tuple[LossOutput, StepResult]:
        outcome, sums = self.accumulate(call, None, None)
        return outcome, self.update(sums)

    def accumulate(self, call: Call, expected: float | None, sums: Sums | None) -> tuple[LossOutput, Sums]:
        updater = self._updater
        if sums is None:
            self._clear_gradients()
            self._calls: list[tuple[Call, float | None]] = []
        buffers = BufferCopies(self._buffers) if sums is None else sums.buffers
        outcome, fraction = self._backward(call, expected)
        if self._takes_closure:
            self._calls.append((call, expected))
        loss = updater.number(outcome.mean)
        if expected is None:
            return outcome, Sums(loss, fraction, buffers)
        loss = (
            torch.where(fraction == 0, 0, loss * fraction)
            if torch.is_tensor(loss)
            else fraction and loss * fraction
        )
        if sums:
            loss, fraction = loss + sums.loss, fraction + sums.fraction
        return outcome, Sums(loss, fraction, buffers)

    def gradients(self, sums: Sums) -> tuple[dict[str, Tensor], Sums]:
        scale = self._updater.counters.loss_scale
        divisor = scale * sums.fraction
        divisor = divisor if torch.is_tensor(divisor) else divisor or math.nan
        for gradient in gradients_of(self.optimizer):
            gradient.div_(divisor)
        named = {
            name: weight.grad for name, weight in self.model.named_parameters() if weight.grad is not None
        }
        return named, sums._replace(loss=sums.loss / divisor, fraction=sums.fraction / divisor)

    def update(self, sums: Sums, gradients: Mapping[str, Tensor] | None = None) -> StepResult:
        for name, parameter in () if gradients is None else self.model.named_parameters():
            parameter.grad = (gradients or {}).get(name)
        return self._updater.update(sums, self._recompute if self._takes_closure else None)

    def settle(self) -> None:
        self._updater.settle()

    def learning_rate(self) -> float:
        return float(self._updater.learning_rate or 0)

    def read_counters(self) -> Counters:
        return self._updater.counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        self._updater.write_counters(counters)

    def evaluate(self, call: Call) -> LossOutput:
        with torch.no_grad():
            return self._outcome(call)

    def try_out(self, call: Call) -> LossOutput:
        buffers = BufferCopies(self._buffers)
        outcome = self._outcome(call)
        buffers.restore()
        return outcome._replace(mean=outcome.mean.detach())

    def are_weights_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self._parameters())

    def check_monitor(self, greater_is_better: bool) -> None:
        mode = "max" if greater_is_better else "min"
        if isinstance(self._scheduler, ReduceLROnPlateau) and self._scheduler.mode != mode:
            raise InputError(
                f"`monitor_mode` is {mode!r}, but the scheduler's `mode` is not. Make them equal."
            )

    def end_epoch(self, monitor_value: float | None) -> None:
        self.optimizer.zero_grad()
        self._find_buffers()
        if monitor_value is not None and isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(monitor_value)

    def holder(self, **groups: Mapping[str, Any]) -> ModuleState:
        return ModuleState(self.model, None, **groups)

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

    def _outcome(self, call: Call) -> LossOutput:
        if self._autocast is None:
            return self._compiled(self.model, call)
        with self._autocast:
            return self._compiled(self.model, call)

    def _clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is Optimizer.zero_grad:  # The same, without its profiler's cost
            for parameter in self._parameters():
                parameter.grad = None
        else:
            self.optimizer.zero_grad()

    def _backward(self, call: Call, expected: float | None) -> tuple[LossOutput, Scalar]:
        """Add a batch's gradients, times its share and the loss scale. Returns its outcome and its share."""
        updater = self._updater
        mean, weight, metrics = self._outcome(call)
        if not getattr(mean, "requires_grad", False):
            raise DataflowError("The loss does not depend on any weight that trains. Return it undetached.")
        metrics = metrics and {name: _detached(value) for name, value in metrics.items()}
        outcome = LossOutput(mean.detach(), _detached(weight), metrics)
        weight = updater.number(outcome.weight)
        fraction = weight / expected if expected else updater.number(weight != 0)
        if expected is None and updater.rule.growth_interval is None:
            mean.backward()
            return outcome, fraction
        may_be_zero = torch.is_tensor(outcome.weight) or not outcome.weight
        with updater.unless_zero(fraction) if may_be_zero else nullcontext(True) as counts:
            if counts:
                wide = mean.to(torch.promote_types(mean.dtype, torch.float32))
                (wide * (fraction * updater.counters.loss_scale)).backward()
        return outcome, fraction

    def _recompute(self) -> Tensor:
        """Compute the step's loss and gradients again, for an optimizer such as L-BFGS."""
        self._clear_gradients()
        parts = [self._backward(call, expected) for call, expected in self._calls]
        total: Any = sum(outcome.mean * fraction for outcome, fraction in parts if fraction)
        return total / sum(fraction for _, fraction in parts)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
