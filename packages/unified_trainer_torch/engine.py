"""Trains a torch module."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unified_trainer.engine.activations import LOSS, record_outputs
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.protocol import (
    BUFFERS,
    EMA,
    WEIGHTS,
    Array,
    Batch,
    Engine,
    LossOutput,
    Step,
    StepResult,
)
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import Counters
from unified_trainer.utils.modes import frozen_layers
from unified_trainer.utils.signals import signals_blocked
from unified_trainer_torch.cpu_matmul import fast_cpu_matmul
from unified_trainer_torch.device import (
    DTYPES,
    best_device,
    check_precision,
    default_generator,
    keep_compiled_programs,
    should_compile,
    to_device,
    to_host,
    true_fp32,
)
from unified_trainer_torch.distributed import mean_over_ranks
from unified_trainer_torch.driver import DDP_OPTIONS, Driver, LossFunction, Objective, Sums
from unified_trainer_torch.frozen import FrozenLayer
from unified_trainer_torch.optimizer import build_optimizer, prepare_update, slot_key
from unified_trainer_torch.tensors import from_numpy, layout_of, model_tensors, to_numpy


class TorchEngine(Engine):
    _counters: Counters
    _has_buckets = _is_built_in = False
    has_unused_weights = False
    """A weight that a batch does not use then gets zeros, so that it decays as on the other backends."""

    def __init__(
        self, model: nn.Module, loss: LossFunction, recipe: Recipe, layout: TensorLayout | None = None
    ) -> None:
        self.device = best_device()
        check_precision(recipe.precision, self.device)
        self.model, self.objective, self.assignment = model, Objective(model, loss), recipe.assignment
        self._is_replicated = recipe.assignment.devices > 1 and not recipe.assignment.sharded
        self._frozen = frozen_layers(model)
        self._recipe = recipe
        tensors = self._place()
        self._layouts = recipe.layouts(layout or layout_of(tensors))
        frozen = {f"{name}.weight" for name, one in model.named_modules() if isinstance(one, FrozenLayer)}
        self._changing = {name for name, _ in model.named_buffers()} & self._layouts[
            BUFFERS
        ].native.keys() - frozen
        self._parameters = {name: self._own_part(tensors[name]) for name in self._layouts[WEIGHTS].native}
        self.optimizer = build_optimizer(self._parameters, recipe, self._layouts[WEIGHTS])
        self._ema = (
            {name: p.detach().clone() for name, p in self._parameters.items()} if recipe.ema_decay else {}
        )
        self.write_counters(recipe.rule.initial_counters())
        is_compiled = should_compile(recipe.jit_compile, self.device)
        self._sparing_compilers = signals_blocked if is_compiled else nullcontext
        if is_compiled:
            keep_compiled_programs()
            self._compile()

    def _place(self) -> dict[str, Tensor]:
        """Puts the model on the device, and returns its tensors."""
        return model_tensors(self.model.to(self.device))

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor

    def _compile(self) -> None:
        self.objective.loss = torch.compile(self.objective.loss)

    @cached_property
    def _driver(self) -> Driver:
        if not self._is_replicated:
            return Driver(self.objective, Tensor.backward, self.optimizer.step)
        wrapped = DistributedDataParallel(self.objective, **DDP_OPTIONS)
        return Driver(wrapped, Tensor.backward, self.optimizer.step, wrapped.no_sync)

    def step(self, step: Step) -> StepResult:
        return self.step_with(step, self._driver)

    def step_with(self, step: Step, driver: Driver) -> StepResult:
        self._train(dropout=self._recipe.dropout)
        before = self._copy_buffers()
        add_up = self._add_up_with_others if self._is_replicated else self._add_up_gradients
        with self._sparing_compilers():
            (loss, fraction, metrics), gradients, norm = self._total(add_up(step, driver))
        decision = self._recipe.rule.clip_and_check(
            torch, self._counters, loss=loss, fraction=fraction, norm=norm
        )
        if prepare_update(self.optimizer, gradients, step.learning_rate, decision):
            driver.update()
        self.optimizer.zero_grad()
        self._counters = decision.counters
        self._restore_buffers(before, unless=decision.apply)
        if self._recipe.ema_decay:
            pull = decision.apply * (1 - self._recipe.ema_decay)
            for name, average in self._ema.items():
                average.lerp_(self._parameters[name].detach(), pull)
        metrics = {name: total / fraction for name, total in metrics.items()}
        return StepResult(decision.loss, decision.grad_norm, decision.apply, metrics)

    def _add_up_with_others(self, step: Step, driver: Driver) -> Sums:
        if not self._has_buckets:
            # DDP regroups its buckets after its first pass. Were that a step, it would round otherwise in a
            # continued run than in an unbroken one.
            driver.reduce()
            self.optimizer.zero_grad()
            self._has_buckets = True
        if not self.has_unused_weights:
            return self._add_up_gradients(step, driver)
        with driver.no_sync():  # DDP would wait for a gradient that never comes.
            sums = self._add_up_gradients(step, driver._replace(no_sync=nullcontext))
        driver.reduce()
        return sums

    def _add_up_gradients(self, step: Step, driver: Driver) -> Sums:
        loss = total_fraction = zero = torch.zeros((), device=self.device)
        metrics: dict[str, Tensor] = {}
        batches = step.batch.micro_batches
        for index, (batch, seed) in enumerate(zip(batches, step.dropout_seeds, strict=True), 1):
            with true_fp32(), nullcontext() if index == len(batches) else driver.no_sync():
                with self._seeded(seed), self._computing():
                    outcome = driver.forward(self._on_device(batch))
                if self._counts(outcome):
                    fraction = (zero + outcome.weight).detach() / step.batch.weight
                    driver.backward(outcome.mean * (fraction * self._counters.loss_scale))
                    loss, total_fraction = loss + outcome.mean.detach() * fraction, total_fraction + fraction
                    for name, value in outcome.metrics.items():
                        metrics[name] = metrics.get(name, zero) + (fraction * value).detach()
        return Sums(loss, total_fraction, metrics)

    def _counts(self, outcome: LossOutput) -> bool:
        """Whether to add the batch. One without weight does no harm if its mean is 0."""
        return True

    def _total(self, sums: Sums) -> tuple[Sums, list[Tensor], Tensor]:
        """Over all processes, with the gradients and their norm. The update divides by the share, so means
        serve as sums."""
        for weight in self._parameters.values() if self.has_unused_weights else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        if self.assignment.devices > 1:
            loss, fraction = mean_over_ranks(sums.loss, sums.fraction)
            sums = Sums(loss, fraction, sums.metrics)
        return sums, gradients, nn.utils.get_total_norm(gradients).to(self.device)

    def evaluate(self, batch: Batch) -> LossOutput:
        outcome = self._evaluate_here(batch)
        if (devices := self.assignment.devices) == 1:
            return outcome
        total, weight = mean_over_ranks(outcome.mean * outcome.weight * devices, outcome.weight * devices)
        return LossOutput(total / weight.clamp(min=1), weight.round())

    def _evaluate_here(self, batch: Batch) -> LossOutput:
        with self._inferring(), self._sparing_compilers():
            return self.objective(self._on_device(batch))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self._trying():
            with self._computing():
                mean = self.objective(self._on_device(batch)).mean
            gradients = torch.autograd.grad(mean, list(self._parameters.values()), materialize_grads=True)
        own, layout = dict(zip(self._parameters, gradients, strict=True)), self._layouts[WEIGHTS]
        return {
            name: layout.gather(name, lambda native_name: to_host(own[native_name])) for name in layout.stored
        }

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with (
            self._trying(),
            record_outputs(dict(self.model.named_modules()), self._layouts[WEIGHTS]) as outputs,
        ):
            outputs[LOSS] = self.objective(self._on_device(batch)).mean
        return {name: to_host(output) for name, output in outputs.items()}

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return to_numpy(self._tensor(group, native_name))

    def put(self, group: str, native_name: str, value: Array) -> None:
        self._tensor(group, native_name).copy_(from_numpy(value))

    def read_counters(self) -> Counters:
        return self._counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        self._counters = Counters(*(torch.tensor(value, device=self.device) for value in counters))
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(counters.updates)

    def _tensor(self, group: str, name: str) -> Tensor:
        if group == WEIGHTS:
            return self._parameters[name].detach()
        if group == BUFFERS:
            return self._buffer(name)
        return (
            self._ema[name] if group == EMA else self.optimizer.state[self._parameters[name]][slot_key(group)]
        )

    def _buffer(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        with suppress(AttributeError, KeyError):  # A base has too many tensors to list them for each.
            return self.model.get_submodule(path).state_dict()[leaf]
        return model_tensors(self.model)[name].detach()

    def _on_device(self, batch: Batch) -> Any:
        return {name: to_device(array, self.device) for name, array in batch.items()}

    def _train(self, *, dropout: bool) -> None:
        self.model.train(dropout)
        for layer in () if dropout else self.model.modules():
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.train()
        for layer in self._frozen:
            layer.training = False

    def _buffers(self) -> dict[str, Tensor]:
        """Looked up each time, since moving a model to a device replaces them."""
        names = self._changing
        return {name: buffer for name, buffer in self.model.named_buffers() if name in names} if names else {}

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self._buffers().items()}

    def _restore_buffers(self, before: Mapping[str, Tensor], unless: Tensor | None = None) -> None:
        for name, buffer in self._buffers().items():
            buffer.detach().copy_(
                before[name] if unless is None else torch.where(unless, buffer, before[name])
            )

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """As in a step without dropout, but the buffers stay as they are."""
        self._train(dropout=False)
        before = self._copy_buffers()
        with torch.compiler.set_stance("force_eager"), true_fp32():
            yield
        self._restore_buffers(before)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Dropout draws from the device's global generator, which is put back as it was."""
        generator = default_generator(self.device)
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._fast() if self._recipe.precision == "fp32" else self._autocast():
            yield

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, DTYPES[self._recipe.precision])

    def _fast(self) -> AbstractContextManager[object]:
        return (
            fast_cpu_matmul(built_in=self._is_built_in)
            if (self.device.type, self._recipe.precision) == ("cpu", "fp32")
            else nullcontext()
        )

    def _checkpointing(self) -> dict[str, Any]:
        """Options for `torch.utils.checkpoint`. The second pass must take the products of the first."""
        return {"use_reentrant": False, "context_fn": lambda: (nullcontext(), self._fast())}

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        """Not compiled: each new shape would cost more than it saves."""
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), true_fp32(), self._computing():
            yield
