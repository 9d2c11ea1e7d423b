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
from unified_trainer.engine.protocol import LossOutput, StepResult
from unified_trainer.engine.update_rule import Counters, Scalar
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.fit.learner import Learner, StepOptions, check_instance
from unified_trainer.utils.errors import DataflowError, InputError
from unified_trainer.utils.trees import map_leaves
from unified_trainer.utils.user_code import parameters_of
from unified_trainer_torch.device import DTYPES, check_precision
from unified_trainer_torch.rng import default_generator
from unified_trainer_torch.tensors import ModuleState, as_input, from_numpy, model_tensors
from unified_trainer_torch.trainer.updates import BufferCopies, Sums, gradients_of, select_updater, weights_of


class TorchLearner(Learner):
    """A torch module with its optimizer. The model stays on its device, and batches go there."""

    backend = "torch"
    from_host = staticmethod(from_numpy)

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[..., Any],
        options: StepOptions,
        scheduler: LRScheduler | None = None,
    ) -> None:
        check_instance("model", model, nn.Module, "torch")
        check_instance("optimizer", optimizer, Optimizer, "torch")
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise InputError(
                "`scheduler` does not set the learning rate of this `optimizer`. Build it on the same one."
            )
        self.model, self.optimizer, self.loss = model, optimizer, Loss(loss_fn)
        self.options, self._scheduler = options, scheduler
        if not {*map(id, weights_of(self.optimizer))} & {*map(id, model.parameters())}:
            raise InputError("`optimizer` holds no parameter of `model`. Build it on `model.parameters()`.")
        self._compiled = copy.copy(self.loss)
        known = [parameter.name for parameter in parameters_of(torch.compile) or ()][1:]
        if (compile_options := options.compile_options(known)) is not None:
            self._compiled.function = torch.compile(loss_fn, **compile_options)
        required = [arg.name for arg in parameters_of(optimizer.step) or () if arg.default is arg.empty]
        self._takes_closure = "closure" in required
        self.prepare("fp32")

    def prepare(self, precision: Precision) -> None:
        device = self._first_weight().device
        check_precision(precision, device, "precision")
        dtypes = {weight.dtype for weight in weights_of(self.optimizer)}
        if precision == "fp16" and torch.float16 in dtypes:
            raise InputError("`precision` is fp16, which needs fp32 weights. Call `model.float()` first.")
        self._autocast = None if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
        per_update = None if isinstance(self._scheduler, ReduceLROnPlateau) else self._scheduler
        self.rule = self.options.update_rule(precision)
        updater_class = select_updater(self.optimizer, self._takes_closure)
        self._updater = updater_class(self.optimizer, per_update, self.rule)
        self._find_buffers()

    def _find_buffers(self) -> None:
        """Note where the buffers are that a checkpoint would hold. Walking the model at each step is slow."""
        self._buffers = [
            (layer._buffers, name)
            for layer in self.model.modules()
            for name in layer._buffers.keys() - getattr(layer, "_non_persistent_buffers_set", set())
        ]

    def _first_weight(self) -> Tensor:
        return self.optimizer.param_groups[0]["params"][0]

    def convert(self, batch: Any) -> Any:
        first = self._first_weight()
        device, double = first.device, first.dtype is torch.float64
        return map_leaves(lambda leaf: as_input(leaf, device, double=double), batch)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if not self._first_weight().is_cpu:
            default_generator(self._first_weight().device).manual_seed(seed)

    def random_seed(self) -> int:
        return int(torch.randint(2**31 - 1, (), device="cpu"))

    def accumulate(self, call: Call, expected: float | None, sums: Sums | None) -> tuple[LossOutput, Sums]:
        updater = self._updater
        if sums is None:
            self._clear_gradients()
            self._calls: list[tuple[Call, float | None]] = []
        buffers = BufferCopies(self._buffers) if sums is None else sums.buffers
        output, fraction = self._backward(call, expected)
        if self._takes_closure:
            self._calls.append((call, expected))
        loss = updater.as_scalar(output.mean)
        if expected is None:
            return output, Sums(loss, fraction, buffers)
        if torch.is_tensor(loss):  # A batch without weight adds nothing, not even a NaN.
            loss = torch.where(fraction == 0, 0, loss * fraction)
        else:
            loss = loss * fraction if fraction else 0.0
        if sums:
            loss, fraction = loss + sums.loss, fraction + sums.fraction
        return output, Sums(loss, fraction, buffers)

    def gradients(self, sums: Sums) -> tuple[dict[str, Tensor], Sums]:
        divisor = self.rule.mean_divisor(self._updater.counters, sums.fraction)
        divisor = divisor if torch.is_tensor(divisor) else divisor or math.nan
        for gradient in gradients_of(self.optimizer):
            gradient.div_(divisor)
        weights = self.model.named_parameters()
        named = {name: weight.grad for name, weight in weights if weight.grad is not None}
        return named, sums._replace(loss=sums.loss / divisor, fraction=sums.fraction / divisor)

    def update(self, sums: Sums, gradients: Mapping[str, Tensor] | None = None) -> StepResult:
        if gradients is not None:
            for name, parameter in self.model.named_parameters():
                parameter.grad = gradients.get(name)
        return self._updater.update(sums, self._recompute if self._takes_closure else None)

    def synchronize(self) -> None:
        self._updater.synchronize()

    def learning_rate(self) -> float:
        return float(self._updater.learning_rate or 0)

    def read_counters(self) -> Counters:
        return self._updater.counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        self._updater.write_counters(counters)

    def evaluate(self, call: Call) -> LossOutput:
        with torch.no_grad():
            return self._forward(call)

    def training_loss(self, call: Call) -> LossOutput:
        buffers = BufferCopies(self._buffers)
        output = self._forward(call)
        buffers.restore()
        return output._replace(mean=output.mean.detach())

    def are_weights_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in weights_of(self.optimizer))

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

    def tensor_state(self, **groups: Mapping[str, Any]) -> ModuleState:
        return ModuleState(self.model, None, **groups)

    def optimizer_kind(self) -> list[Any]:
        """Return the classes and each group's parameter names, since torch keeps the state by position."""
        names = {id(tensor): name for name, tensor in model_tensors(self.model).items()}
        groups = [[names.get(id(p)) for p in group["params"]] for group in self.optimizer.param_groups]
        return [*(type(x).__name__ for x in (self.optimizer, self._scheduler) if x), *groups]

    def state_dict(self) -> tuple[Any, dict[str, Any]]:
        optimizer = {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "outside": self._outside_model(),
        }
        return optimizer, {name: x for name, x in self.model.state_dict().items() if not torch.is_tensor(x)}

    def load_state_dict(self, optimizer: Any, extra: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(optimizer["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(optimizer["scheduler"])
        for parameter, value in zip(self._outside_model(), optimizer["outside"], strict=True):
            parameter.detach().copy_(value)
        if extra:
            self.model.load_state_dict(self.model.state_dict() | extra)

    def _outside_model(self) -> list[Tensor]:
        """Return the optimizer's parameters that lie outside the model, such as those of a loss."""
        in_model = {*map(id, self.model.parameters())}
        return [parameter for parameter in weights_of(self.optimizer) if id(parameter) not in in_model]

    def _forward(self, call: Call) -> LossOutput:
        if self._autocast is None:
            return self._compiled(self.model, call)
        with self._autocast:
            return self._compiled(self.model, call)

    def _clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is Optimizer.zero_grad:  # The same, without its profiler's cost
            for parameter in weights_of(self.optimizer):
                parameter.grad = None
        else:
            self.optimizer.zero_grad()

    def _backward(self, call: Call, expected: float | None) -> tuple[LossOutput, Scalar]:
        """Add a batch's gradients, times its fraction and the loss scale. Return its loss and fraction."""
        updater = self._updater
        mean, weight, metrics = self._forward(call)
        if not getattr(mean, "requires_grad", False):
            raise DataflowError("The loss does not depend on any weight that trains. Return it undetached.")
        metrics = {name: _detached(value) for name, value in metrics.items()}
        output = LossOutput(mean.detach(), _detached(weight), metrics)
        weight = updater.as_scalar(output.weight)
        fraction = weight / expected if expected else updater.as_scalar(weight != 0)
        if expected is None and self.rule.growth_interval is None:
            mean.backward()
            return output, fraction
        may_be_zero = torch.is_tensor(output.weight) or not output.weight
        with updater.unless_zero(fraction) if may_be_zero else nullcontext(True) as counts:
            if counts:
                upcast = mean.to(torch.promote_types(mean.dtype, torch.float32))
                (upcast * (fraction * updater.counters.loss_scale)).backward()
        return output, fraction

    def _recompute(self) -> Tensor:
        """Compute the step's loss and gradients again, for an optimizer such as L-BFGS."""
        self._clear_gradients()
        results = [self._backward(call, expected) for call, expected in self._calls]
        total: Any = sum(output.mean * fraction for output, fraction in results if fraction)
        return total / sum(fraction for _, fraction in results)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
