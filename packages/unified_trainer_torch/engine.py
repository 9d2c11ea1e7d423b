"""Trains a torch module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.engine.layout import Layout
from unified_trainer.engine.protocol import (
    BUFFERS,
    EMA,
    WEIGHTS,
    Array,
    Batch,
    Engine,
    Outcome,
    Step,
    StepResult,
)
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import Counters
from unified_trainer.engine.watch import LOSS, watching
from unified_trainer.fit.learner import frozen_layers
from unified_trainer_torch.cpu_matmul import fast_cpu_matmul
from unified_trainer_torch.device import (
    DTYPES,
    best_device,
    check_precision,
    default_generator,
    should_compile,
    to_device,
    to_host,
    true_fp32,
)
from unified_trainer_torch.optimizer import build_optimizer, prepare_update, slot_key
from unified_trainer_torch.tensors import from_numpy, layout_of, model_tensors, to_numpy

LossFunction = Callable[[nn.Module, Any], Outcome]


class TorchEngine(Engine):
    _counters: Counters

    def __init__(
        self, model: nn.Module, loss: LossFunction, recipe: Recipe, layout: Layout | None = None
    ) -> None:
        self.device = best_device()
        check_precision(recipe.precision, self.device)
        self.model = model.to(self.device)
        self._loss = loss
        self._frozen = frozen_layers(model)
        self._recipe = recipe
        tensors = model_tensors(model)
        self._layouts = recipe.layouts(layout or layout_of(tensors))
        self._parameters = {name: tensors[name] for name in self._layouts[WEIGHTS].own}
        self.optimizer = build_optimizer(self._parameters, recipe)
        self._ema = (
            {name: p.detach().clone() for name, p in self._parameters.items()} if recipe.ema_decay else {}
        )
        self.write_counters(recipe.rule.initial_counters())
        if should_compile(recipe.jit_compile, self.device):
            self._compile()

    def _compile(self) -> None:
        self._loss = torch.compile(self._loss)

    def step(self, step: Step) -> StepResult:
        return self.step_with(step, Tensor.backward, self.optimizer.step)

    def step_with(
        self, step: Step, backward: Callable[[Tensor], object], update: Callable[[], object]
    ) -> StepResult:
        """One step, through a driver's own ways to call the backward pass and the optimizer."""
        self._train(dropout=self._recipe.dropout)
        before = self._copy_buffers()
        loss, share, metrics = self._add_up_gradients(step, backward)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients).to(self.device)
        verdict = self._recipe.rule.judge(torch, self._counters, loss=loss, share=share, norm=norm)
        if prepare_update(self.optimizer, gradients, step.learning_rate, verdict):
            update()
        self.optimizer.zero_grad()
        self._counters = verdict.counters
        self._restore_buffers(before, unless=verdict.apply)
        if self._recipe.ema_decay:
            pull = verdict.apply * (1 - self._recipe.ema_decay)
            for name, average in self._ema.items():
                average.lerp_(self._parameters[name].detach(), pull)
        metrics = {name: total / share for name, total in metrics.items()}
        return StepResult(verdict.loss, verdict.grad_norm, verdict.apply, metrics)

    def _add_up_gradients(
        self, step: Step, backward: Callable[[Tensor], object]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns the sums of share x loss, of the shares, and of share x each metric."""
        loss = total_share = zero = torch.zeros((), device=self.device)
        metrics: dict[str, Tensor] = {}
        with true_fp32():
            for batch, seed in zip(step.draw.micro_batches, step.dropout_seeds, strict=True):
                with self._seeded(seed), self._computing():
                    outcome = self._loss(self.model, self._on_device(batch))
                if self._counts(outcome):
                    share = (zero + outcome.weight).detach() / step.draw.weight
                    backward(outcome.mean * (share * self._counters.loss_scale))
                    loss, total_share = loss + outcome.mean.detach() * share, total_share + share
                    for name, value in outcome.metrics.items():
                        metrics[name] = metrics.get(name, zero) + (share * value).detach()
        return loss, total_share, metrics

    def _counts(self, outcome: Outcome) -> bool:
        """Whether to add the batch. One without weight does no harm if its mean is 0."""
        return True

    def evaluate(self, batch: Batch) -> Outcome:
        with self._inferring():
            return self._loss(self.model, self._on_device(batch))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self._trying():
            with self._computing():
                mean = self._loss(self.model, self._on_device(batch)).mean
            gradients = torch.autograd.grad(mean, list(self._parameters.values()), materialize_grads=True)
        own, layout = dict(zip(self._parameters, gradients, strict=True)), self._layouts[WEIGHTS]
        return {name: layout.gather(name, lambda own_name: to_host(own[own_name])) for name in layout.stored}

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._trying(), watching(dict(self.model.named_modules()), self._layouts[WEIGHTS]) as outputs:
            outputs[LOSS] = self._loss(self.model, self._on_device(batch)).mean
        return {name: to_host(output) for name, output in outputs.items()}

    def layouts(self) -> Mapping[str, Layout]:
        return self._layouts

    def get(self, group: str, own_name: str) -> Array:
        return to_numpy(self._tensor(group, own_name))

    def put(self, group: str, own_name: str, value: Array) -> None:
        self._tensor(group, own_name).copy_(from_numpy(value))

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
            return model_tensors(self.model)[name].detach()
        return (
            self._ema[name] if group == EMA else self.optimizer.state[self._parameters[name]][slot_key(group)]
        )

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
        names = self._layouts[BUFFERS].own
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
        if self._recipe.precision != "fp32":
            with torch.autocast(self.device.type, DTYPES[self._recipe.precision]):
                yield
        else:
            with fast_cpu_matmul() if self.device.type == "cpu" else nullcontext():
                yield

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        """Not compiled: each new shape would cost more than it saves."""
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), true_fp32(), self._computing():
            yield
