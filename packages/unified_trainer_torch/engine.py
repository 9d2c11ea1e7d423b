"""Trains a torch module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unified_trainer.engine.activations import LOSS, record_outputs
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.long_rows import Pass, whole_passes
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
from unified_trainer.models.chunk_state import STATE, ChunkState
from unified_trainer.utils.modes import frozen_layers
from unified_trainer.utils.signals import signals_blocked
from unified_trainer.utils.trees import map_leaves
from unified_trainer_torch.cpu_matmul import fast_cpu_matmul
from unified_trainer_torch.device import (
    DTYPES,
    best_device,
    check_precision,
    keep_compiled_programs,
    should_compile,
    to_device,
    to_host,
    true_fp32,
)
from unified_trainer_torch.distributed import mean_over_ranks
from unified_trainer_torch.driver import DDP_OPTIONS, Driver, LossFunction, LossModule, Sums, weighted
from unified_trainer_torch.frozen import FrozenLayer
from unified_trainer_torch.optimizer import build_optimizer, prepare_update, slot_key
from unified_trainer_torch.rng import checkpoint_options, seeded
from unified_trainer_torch.tensors import from_numpy, layout_of, model_tensors, to_numpy


class TorchEngine(Engine):
    """The torch engine: a module with its loss and a fused optimizer, alone or under DDP."""

    _counters: Counters
    _has_buckets = False
    _is_built_in = False
    has_unused_weights = False
    """If true, a weight that a batch does not use gets zero gradients, so that it decays as elsewhere."""

    def __init__(
        self, model: nn.Module, loss: LossFunction, recipe: Recipe, layout: TensorLayout | None = None
    ) -> None:
        self.device = best_device()
        check_precision(recipe.precision, self.device)
        self.model, self.loss_module = model, LossModule(model, loss)
        self.assignment = recipe.assignment
        self._is_replicated = recipe.assignment.devices > 1 and not recipe.assignment.sharded
        self._frozen = frozen_layers(model)
        self._recipe = recipe
        tensors = self._materialize()
        self._layouts = recipe.layouts(layout or layout_of(tensors))
        frozen = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, FrozenLayer)}
        stored_buffers = self._layouts[BUFFERS].native.keys() - frozen
        self._changing = {name for name, _ in model.named_buffers() if name in stored_buffers}
        self._parameters = {name: self._local_shard(tensors[name]) for name in self._layouts[WEIGHTS].native}
        self.optimizer = build_optimizer(self._parameters, recipe, self._layouts[WEIGHTS])
        averaged = self._parameters if recipe.ema_decay else {}
        self._ema = {name: parameter.detach().clone() for name, parameter in averaged.items()}
        self.write_counters(recipe.rule.initial_counters())
        self._is_compiled = should_compile(recipe.jit_compile, self.device)
        self._defer_signals = signals_blocked if self._is_compiled else nullcontext
        if self._is_compiled:
            keep_compiled_programs()
            if self._is_replicated:  # It would cut a block into a graph for each of DDP's buckets.
                torch._dynamo.config.optimize_ddp = False
            self._compile()

    def _materialize(self) -> dict[str, Tensor]:
        """Put the model on the device, and return its tensors."""
        return model_tensors(self.model.to(self.device))

    def _local_shard(self, tensor: Tensor) -> Tensor:
        return tensor

    def _compile(self) -> None:
        self.loss_module.loss = torch.compile(self.loss_module.loss)

    @cached_property
    def _driver(self) -> Driver:
        if not self._is_replicated:
            return Driver(self.loss_module, Tensor.backward, self.optimizer.step)
        wrapped = DistributedDataParallel(self.loss_module, **DDP_OPTIONS)
        return Driver(wrapped, Tensor.backward, self.optimizer.step, wrapped.no_sync)

    def step(self, step: Step) -> StepResult:
        return self.step_with(step, self._driver)

    def step_with(self, step: Step, driver: Driver) -> StepResult:
        self._train(dropout=self._recipe.dropout)
        before = self._copy_buffers()
        accumulate = self._accumulate_over_ranks if self._is_replicated else self._accumulate
        with self._defer_signals():
            (loss, fraction, metrics), gradients, norm = self._all_reduce(accumulate(step, driver))
        decision = self._recipe.rule.clip_and_check(
            torch, self._counters, loss=loss, fraction=fraction, norm=norm
        )
        if prepare_update(self.optimizer, gradients, step.learning_rate, decision):
            driver.update()
        self.optimizer.zero_grad()
        self._counters = decision.counters
        self._restore_buffers(before, unless=decision.apply)
        if self._recipe.ema_decay:
            self._update_average(decision.apply * (1 - self._recipe.ema_decay))
        metrics = {name: total / fraction for name, total in metrics.items()}
        return StepResult(decision.loss, decision.grad_norm, decision.apply, metrics)

    @torch.no_grad()
    def _update_average(self, rate: Tensor) -> None:
        averages = list(self._ema.values())
        torch._foreach_lerp_(averages, list(self._parameters.values()), [rate] * len(averages))

    def _accumulate_over_ranks(self, step: Step, driver: Driver) -> Sums:
        if not self._has_buckets:
            # DDP regroups its buckets after its first pass. An empty pass triggers that, so that a resumed
            # run's first step rounds as in an unbroken run.
            driver.reduce()
            self.optimizer.zero_grad()
            self._has_buckets = True
        if not self.has_unused_weights:
            return self._accumulate(step, driver)
        with driver.no_sync():  # DDP would wait for a gradient that never comes.
            sums = self._accumulate(step, driver._replace(no_sync=nullcontext))
        driver.reduce()
        return sums

    def _accumulate(self, step: Step, driver: Driver) -> Sums:
        loss = total_fraction = zero = torch.zeros((), device=self.device)
        metrics: dict[str, Tensor] = {}
        for batch, seed, is_last, state in self._passes(step):
            if state:
                state.before = map_leaves(Tensor.requires_grad_, state.before)
                batch = {**batch, STATE: state}
            with true_fp32(), nullcontext() if is_last else driver.no_sync():
                with seeded(self.device, seed), self._in_precision():
                    output = driver.forward(self._on_device(batch))
                if self._should_accumulate(output):
                    fraction = (zero + output.weight).detach() / step.batch.weight
                    _backward(driver, output.mean * (fraction * self._counters.loss_scale), state)
                    loss, total_fraction = loss + output.mean.detach() * fraction, total_fraction + fraction
                    for name, value in output.metrics.items():
                        metrics[name] = metrics.get(name, zero) + weighted(value, fraction)
        return Sums(loss, total_fraction, metrics)

    def _passes(self, step: Step) -> Iterator[Pass]:
        return whole_passes(step)

    def _should_accumulate(self, output: LossOutput) -> bool:
        """Return whether to run the backward pass. A built-in loss is 0 without targets, so it always may."""
        return True

    def _all_reduce(self, sums: Sums) -> tuple[Sums, list[Tensor], Tensor]:
        """Return the sums over all processes, the gradients, and their norm."""
        if self.has_unused_weights:
            for weight in self._parameters.values():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        if self.assignment.devices > 1:  # The update divides by the fraction, so means serve as sums.
            sums = self._mean_over_ranks(sums)
        return sums, gradients, nn.utils.get_total_norm(gradients).to(self.device)

    def _mean_over_ranks(self, sums: Sums) -> Sums:
        return sums.with_values(mean_over_ranks(*sums.values()))

    def evaluate(self, batch: Batch) -> LossOutput:
        output = self._evaluate_locally(batch)
        if (devices := self.assignment.devices) == 1:
            return output
        weight = output.weight * devices
        metrics = {name: weighted(value, weight) for name, value in output.metrics.items()}
        total, weight, metrics = self._mean_over_ranks(Sums(output.mean * weight, weight, metrics))
        count = weight.clamp(min=1)
        return LossOutput(total / count, weight.round(), {name: x / count for name, x in metrics.items()})

    def _evaluate_locally(self, batch: Batch) -> LossOutput:
        with self._inference(), self._defer_signals():
            return self.loss_module(self._on_device(batch))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        with self._dry_run():
            with self._in_precision():
                mean = self.loss_module(self._on_device(batch)).mean
            gradients = torch.autograd.grad(mean, list(self._parameters.values()), materialize_grads=True)
        by_name, layout = dict(zip(self._parameters, gradients, strict=True)), self._layouts[WEIGHTS]
        return {name: layout.gather(name, lambda native: to_host(by_name[native])) for name in layout.stored}

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with (
            self._dry_run(),
            record_outputs(dict(self.model.named_modules()), self._layouts[WEIGHTS]) as outputs,
        ):
            outputs[LOSS] = self.loss_module(self._on_device(batch)).mean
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
        if group == EMA:
            return self._ema[name]
        return self.optimizer.state[self._parameters[name]][slot_key(group)]

    def _buffer(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        with suppress(AttributeError, KeyError):  # A base has too many tensors to list them for each.
            return self.model.get_submodule(path).state_dict()[leaf]
        return model_tensors(self.model)[name].detach()

    def _on_device(self, batch: Batch) -> Any:
        return {name: to_device(array, self.device) for name, array in batch.items()}

    def _train(self, *, dropout: bool) -> None:
        self.model.train(dropout)
        if not dropout:
            for layer in self.model.modules():
                if isinstance(layer, nn.modules.batchnorm._NormBase):
                    layer.train()
        for layer in self._frozen:
            layer.training = False

    def _buffers(self) -> dict[str, Tensor]:
        """Return the buffers that a step may change. Moving a model replaces them, so they are not kept."""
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
    def _dry_run(self) -> Iterator[None]:
        """Compute as in a step without dropout, and then restore the buffers."""
        self._train(dropout=False)
        before = self._copy_buffers()
        with torch.compiler.set_stance("force_eager"), true_fp32():
            yield
        self._restore_buffers(before)

    @contextmanager
    def _in_precision(self) -> Iterator[None]:
        with self._fast_matmul() if self._recipe.precision == "fp32" else self._autocast():
            yield

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, DTYPES[self._recipe.precision])

    def _fast_matmul(self) -> AbstractContextManager[object]:
        applies = self.device.type == "cpu" and self._recipe.precision == "fp32"
        return fast_cpu_matmul(built_in=self._is_built_in) if applies else nullcontext()

    def _checkpointing(self) -> dict[str, Any]:
        """Return options for `torch.utils.checkpoint`, whose second pass must compute as the first did."""
        if self.device.type != "cpu":
            return checkpoint_options(self.device)
        return {"use_reentrant": False, "context_fn": lambda: (nullcontext(), self._fast_matmul())}

    def infer(self, function: Callable[[], Any]) -> Any:
        """Return the result of a function that runs the model, uncompiled and without gradients.

        The modules keep their modes. A CPU's products stay torch's, since diverting them slows each call.
        """
        precision = nullcontext() if self._recipe.precision == "fp32" else self._autocast()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), true_fp32(), precision:
            return self._with_whole_weights(function)

    def _with_whole_weights(self, function: Callable[[], Any]) -> Any:
        return function()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Compute without gradients and uncompiled: each new shape would cost more than it saves."""
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), true_fp32(), self._in_precision():
            yield


def _backward(driver: Driver, loss: Tensor, state: ChunkState | None) -> None:
    """Differentiate a loss. For a chunk of long rows, also take that of the later chunks through it."""
    if state is None:
        driver.backward(loss)
        return
    driver.backward(loss + state.later_loss())
    state.gradient = map_leaves(lambda x: x.grad, state.before)
