"""Applies the core's update rule to a user's optimizer, or leaves everything as it was before the step."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from unified_trainer.engine.protocol import StepResult
from unified_trainer.engine.update_rule import FLOATS, Counters, Scalar, UpdateDecision, UpdateRule
from unified_trainer.utils.trees import map_leaves

_HALF = (torch.float16, torch.bfloat16)


class BufferCopies:
    """A model's buffers as they were before a step. A layer may change one in place, or assign another."""

    def __init__(self, slots: Iterable[tuple[dict[str, Any], str]]) -> None:
        self._copies = [
            (owner, name, buffer.detach().clone())
            for owner, name in slots
            if (buffer := owner.get(name)) is not None and not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        for owner, name, before in self._copies:
            if _same_spec(owner[name], before):
                owner[name].detach().copy_(before)
            else:
                owner[name] = before

    def restore_unless(self, apply: Tensor) -> None:
        pairs = ((owner[name], before) for owner, name, before in self._copies)
        _keep_unless(apply, [(now, before) for now, before in pairs if _same_spec(now, before)])


def _same_spec(now: Tensor | None, old: Tensor) -> bool:
    return now is not None and (now.shape, now.dtype, now.device) == (old.shape, old.dtype, old.device)


class Sums(NamedTuple):
    """A step's totals over its batches so far. The gradients add up in the parameters themselves."""

    loss: Scalar
    fraction: Scalar
    buffers: BufferCopies


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [gradient for parameter in weights_of(optimizer) if (gradient := parameter.grad) is not None]


def total_norm(gradients: list[Tensor]) -> Tensor:
    """Return the L2 norm of all gradients. It is computed in fp32 at least, where fp16 would overflow."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
    kinds = {(type(grad), grad.is_cpu, grad.dtype) for grad in values}
    if kinds == {(Tensor, True, torch.float32)}:
        # The same number as below, without the cost of sorting tensors by device.
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
    norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in values if grad.dtype in _HALF]
    norm = nn.utils.get_total_norm([*norms, *(grad for grad in values if grad.dtype not in _HALF)])
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # That of a sharded model


class Updater:
    """Runs the rule on the host, which costs nothing on a CPU. `scheduler` advances with each update."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None, rule: UpdateRule) -> None:
        self._optimizer, self._scheduler, self.rule = optimizer, scheduler, rule
        self.learning_rate: Scalar = 0.0
        """The learning rate of the latest step."""
        self.write_counters(rule.initial_counters())

    def write_counters(self, counters: Counters) -> None:
        self.counters = counters

    def as_scalar(self, value: Scalar) -> Scalar:
        """Return a loss or a weight in the form in which this updater computes with it."""
        return float(value)

    @contextmanager
    def unless_zero(self, fraction: Scalar) -> Iterator[bool]:
        """Yield whether to run a backward pass. A fraction of zero must add nothing, not even NaN."""
        yield bool(fraction)

    def update(self, sums: Sums, recompute: Callable[[], Tensor] | None = None) -> StepResult:
        """Average, clip and apply the gradients. `recompute` is for an optimizer that takes a closure."""
        decision = self._prepare_gradients(sums)
        self.counters, self.learning_rate = decision.counters, self._optimizer.param_groups[0].get("lr", 0.0)
        if not decision.apply:
            sums.buffers.restore()
        elif recompute:
            self._optimizer.step(partial(self._closure, recompute, sums))
        else:
            self._optimizer.step()
        if decision.apply and self._scheduler:
            self._scheduler.step()
        return StepResult(decision.loss, decision.grad_norm, decision.apply)

    def synchronize(self) -> None:
        """Bring the optimizer and the scheduler up to date with the latest step."""

    def _closure(self, recompute: Callable[[], Tensor], sums: Sums) -> Any:
        loss = recompute()
        self._prepare_gradients(sums)
        return loss

    def _prepare_gradients(self, sums: Sums) -> UpdateDecision:
        gradients = gradients_of(self._optimizer)
        norm = self.as_scalar(total_norm(gradients))
        decision = self.rule.clip_and_check(
            FLOATS, self.counters, loss=sums.loss, fraction=sums.fraction or math.nan, norm=norm
        )
        if decision.apply and decision.divisor != 1 and gradients:
            torch._foreach_div_(gradients, float(decision.divisor))
        return decision


class _PendingStep(NamedTuple):
    applied: Tensor
    """The decision as a host tensor, which is valid once `event` has happened."""
    event: Any
    state: dict[Tensor, Any]
    """The optimizer's state as it has to be if the step was skipped."""


class DeviceUpdater(Updater):
    """Runs the rule on a GPU, so that the host runs ahead of it.

    The GPU itself keeps its tensors from a step that is not finite. What lies on the host, such as the
    scheduler, is put right just before the next update, when the GPU has the next backward pass to work on.
    """

    _pending: _PendingStep | None = None

    def write_counters(self, counters: Counters) -> None:
        self._device = weights_of(self._optimizer)[0].device
        self.counters = Counters(*(torch.tensor(value, device=self._device) for value in counters))

    def as_scalar(self, value: Scalar) -> Tensor:
        if isinstance(value, Tensor) and value.device == self._device:
            return value.float()
        return torch.full((), float(value), device=self._device)

    @contextmanager
    def unless_zero(self, fraction: Scalar) -> Iterator[bool]:
        def masked(gradient: Tensor) -> Tensor:
            return gradient * (fraction != 0) if gradient.is_sparse else gradient.where(fraction != 0, 0)

        trained = (parameter for parameter in weights_of(self._optimizer) if parameter.requires_grad)
        hooks = [parameter.register_hook(masked) for parameter in trained]
        try:
            yield True
        finally:
            for hook in hooks:
                hook.remove()

    def update(self, sums: Sums, recompute: Callable[[], Tensor] | None = None) -> StepResult:
        self.synchronize()
        optimizer, gradients = self._optimizer, gradients_of(self._optimizer)
        norm = self.as_scalar(total_norm(gradients))
        decision = self.rule.clip_and_check(
            torch, self.counters, loss=sums.loss, fraction=sums.fraction, norm=norm
        )
        self.counters, self.learning_rate = decision.counters, optimizer.param_groups[0].get("lr", 0.0)
        step = self._step_fused if self._fuse(gradients) else self._step_revertibly
        state = step(decision, gradients)
        sums.buffers.restore_unless(decision.apply)
        applied = decision.apply.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(self._device).record_event() if decision.apply.is_cuda else None
        self._pending = _PendingStep(applied, event, state)
        return StepResult(decision.loss, decision.grad_norm, decision.apply)

    def synchronize(self) -> None:
        step, self._pending = self._pending, None
        if step is None:
            return
        if step.event:
            step.event.synchronize()
        if not step.applied:
            self._optimizer.state.clear()
            self._optimizer.state.update(step.state)
        elif self._scheduler:
            self._scheduler.step()

    def _fuse(self, gradients: list[Tensor]) -> bool:
        """Choose a stock optimizer's fused kernel, which can skip a step, unless its user has chosen."""
        optimizer = self._optimizer
        if type(optimizer) not in (Adam, AdamW, SGD):
            return False
        is_plain = all(not gradient.is_sparse and gradient.is_floating_point() for gradient in gradients)
        for group in optimizer.param_groups:
            if is_plain and group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
                for state in filter(None, map(optimizer.state.get, group["params"])):
                    if "step" in state:
                        state["step"] = state["step"].to(self._device, torch.float32)
        return all(group["fused"] for group in optimizer.param_groups)

    def _step_fused(self, decision: UpdateDecision, gradients: list[Tensor]) -> dict[Tensor, Any]:
        optimizer = self._optimizer
        before = {parameter: dict(state) for parameter, state in optimizer.state.items()}
        # This is how `torch.amp.GradScaler` talks to a fused optimizer.
        vars(optimizer).update(grad_scale=decision.divisor, found_inf=(~decision.apply).float())
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        return before

    def _step_revertibly(self, decision: UpdateDecision, gradients: list[Tensor]) -> dict[Tensor, Any]:
        """Step any optimizer, and take the step back from copies unless it is to apply."""
        optimizer = self._optimizer
        trained = (weight for weight in weights_of(optimizer) if weight.grad is not None)
        copies = [(weight, weight.detach().clone()) for weight in trained]

        def remember(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim and value.device == self._device:
                copies.append((value, value.clone()))
                return value
            return value.clone() if isinstance(value, Tensor) else value

        before = map_leaves(remember, optimizer.state)
        for gradient in gradients:
            gradient.div_(decision.divisor)
            if not gradient.is_sparse:  # An optimizer that factors matrices would raise on NaN.
                gradient.masked_fill_(~decision.apply, 0)
        optimizer.step()
        _keep_unless(decision.apply, copies)
        return before


def _keep_unless(apply: Tensor, copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in copies:
        torch.where(apply.to(tensor.device), tensor.detach(), before, out=tensor.detach())


def select_updater(optimizer: Optimizer, takes_closure: bool) -> type[Updater]:
    """Return the device's updater for a plain model on one CUDA device, and else the host's."""
    kinds = {(type(parameter), parameter.device) for parameter in weights_of(optimizer)}
    kind, device = kinds.pop()
    is_on_one_gpu = not kinds and kind is nn.Parameter and device.type == "cuda"
    return DeviceUpdater if is_on_one_gpu and not takes_closure else Updater
