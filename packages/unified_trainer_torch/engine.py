"""Trains a torch module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from unified_trainer.engine.protocol import EMA, WEIGHTS, Array, Batch, Engine, Step, StepResult
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import Counters
from unified_trainer_torch.cpu_matmul import fast_cpu_matmul
from unified_trainer_torch.device import (
    DTYPES,
    best_device,
    check_precision,
    should_compile,
    to_device,
    to_host,
    true_fp32,
)
from unified_trainer_torch.optimizer import build_optimizer, prepare_update, slot_key

LossFunction = Callable[[nn.Module, Mapping[str, Tensor]], tuple[Tensor, Tensor]]
"""Gives a batch's mean loss and its weight."""


class TorchEngine(Engine):
    _counters: Counters

    def __init__(self, model: nn.Module, loss: LossFunction, recipe: Recipe) -> None:
        self.device = best_device()
        check_precision(recipe.precision, self.device)
        self.model = model.to(self.device)
        self._loss = loss
        self._recipe = recipe
        self._parameters = dict(model.named_parameters())
        self.optimizer = build_optimizer(self._parameters, recipe)
        self._ema = (
            {name: p.detach().clone() for name, p in self._parameters.items()} if recipe.ema_decay else {}
        )
        self.write_counters(recipe.rule.initial_counters())
        if should_compile(recipe.jit_compile, self.device):
            # Blocks that are alike share one compiled program, which is much quicker to build.
            for part in getattr(model, "blocks", [model]):
                part.compile(dynamic=False)

    def step(self, step: Step) -> StepResult:
        return self.step_with(step, Tensor.backward, self.optimizer.step)

    def step_with(
        self, step: Step, backward: Callable[[Tensor], object], update: Callable[[], object]
    ) -> StepResult:
        """One step, through a driver's own ways to call the backward pass and the optimizer."""
        self.model.train()
        loss = total_share = torch.zeros((), device=self.device)
        with true_fp32():
            for batch, seed in zip(step.draw.micro_batches, step.dropout_seeds, strict=True):
                with self._seeded(seed), self._computing():
                    mean, weight = self._loss(self.model, self._on_device(batch))
                share = weight / step.draw.weight
                backward(mean * (share * self._counters.loss_scale))
                loss, total_share = loss + mean.detach() * share, total_share + share
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        verdict = self._recipe.rule.judge(torch, self._counters, loss=loss, share=total_share, norm=norm)
        if prepare_update(self.optimizer, gradients, step.learning_rate, verdict):
            update()
        self.optimizer.zero_grad()
        self._counters = verdict.counters
        if self._recipe.ema_decay:
            pull = verdict.apply * (1 - self._recipe.ema_decay)
            for name, average in self._ema.items():
                average.lerp_(self._parameters[name].detach(), pull)
        return StepResult(verdict.loss, verdict.grad_norm)

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self._inferring():
            return self._loss(self.model, self._on_device(batch))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        self.model.eval()
        with true_fp32():
            with self._computing():
                mean, _ = self._loss(self.model, self._on_device(batch))
            gradients = torch.autograd.grad(mean, list(self._parameters.values()), materialize_grads=True)
        return dict(zip(self._parameters, map(to_host, gradients), strict=True))

    def read(self, group: str, name: str) -> Array:
        return to_host(self._tensor(group, name))

    def write(self, group: str, name: str, value: Array) -> None:
        self._tensor(group, name).copy_(torch.from_numpy(value))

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
        return (
            self._ema[name] if group == EMA else self.optimizer.state[self._parameters[name]][slot_key(group)]
        )

    def _on_device(self, batch: Batch) -> dict[str, Tensor]:
        return {name: to_device(array, self.device) for name, array in batch.items()}

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Dropout draws from the device's global generator, which is put back as it was."""
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        else:
            generator = (
                torch.mps._get_default_mps_generator()
                if self.device.type == "mps"
                else torch.default_generator
            )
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
