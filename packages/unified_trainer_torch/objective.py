"""Computes an `Objective` on a language model, one chunk of logits at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer.engine.long_rows import TAUGHT, at_tokens
from unified_trainer.engine.objective import (
    TOKEN_WEIGHTS,
    Chunk,
    Namespace,
    Objective,
    TokenValues,
    is_for_objective,
)
from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.targets import with_aux_loss
from unified_trainer.models.chunk_state import STATE
from unified_trainer.models.forward import Auxiliary
from unified_trainer_torch.device import to_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.log_probs import log_softmax, take

XP = Namespace(torch, stop_gradient=Tensor.detach, log_softmax=log_softmax, take=take)


class HeadInputs(NamedTuple):
    states: Tensor
    """What the head multiplies, as [targets, width], row by row. Further tokens may follow."""
    auxiliary: Sequence[Auxiliary] = ()


class ObjectiveInputs:
    """A batch for an objective, on the device. It is a plain class, so DDP and FSDP2 leave it alone."""

    def __init__(
        self, for_model: Any, fields: dict[str, Tensor], places: Tensor, teacher: Tensor | None
    ) -> None:
        self.for_model, self.fields = for_model, fields
        self.places = places
        """The flat index of each target. A batch without any has one of another token."""
        self.teacher_states = teacher


class LanguageModelEngine(TorchEngine, LanguageEngine):
    """What the engines for built-in models and for those of Transformers share."""

    _chunk_tokens: int
    _objective: Objective
    _teacher: "LanguageModelEngine | None" = None

    def _model_inputs(self, batch: Batch) -> Any:
        """Return what `_next_token_loss` takes, on the device."""
        raise NotImplementedError

    def _objective_inputs(self, batch: Batch) -> Any:
        """Return what `_head_inputs` takes."""
        return self._model_inputs(batch)

    def _head_inputs(self, inputs: Any) -> HeadInputs:
        raise NotImplementedError

    def _to_logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def _head_weights(self) -> list[Tensor]:
        raise NotImplementedError

    def _next_token_loss(self, inputs: Any) -> LossOutput:
        raise NotImplementedError

    def use_objective(self, objective: Objective, teacher: LanguageEngine | None = None) -> None:
        self._objective, self._teacher = objective, cast("LanguageModelEngine | None", teacher)

    def token_values(self, batch: Batch) -> Array:
        with self._inference():
            inputs = self._on_device(batch)
            values = self._with_whole_weights(lambda: self._token_values(inputs)[0])
        return to_host(values.value)

    def _on_device(self, batch: Batch) -> Any:
        if not is_for_objective(batch):
            return self._model_inputs(batch)
        indices = np.flatnonzero(batch["labels"] != NO_TARGET)
        places = to_device(indices if len(indices) else np.zeros(1, np.int64), self.device)
        teacher = None
        if TAUGHT in batch:
            teacher = to_device(batch[TAUGHT], self.device).flatten(0, 1)[places]
        elif self._teacher:
            teacher = self._teacher._frozen_states(batch)
        return ObjectiveInputs(self._objective_inputs(batch), self._arrays_on_device(batch), places, teacher)

    def _arrays_on_device(self, batch: Batch) -> dict[str, Tensor]:
        return super()._on_device({name: x for name, x in batch.items() if name not in (STATE, TAUGHT)})

    def _is_over_documents(self, batch: Batch) -> bool:
        """Return whether the loss of a batch is a mean over its documents' targets."""
        return not is_for_objective(batch) or self._objective.is_token_mean

    def _frozen_states(self, batch: Batch) -> Tensor:
        with self._inference():
            rows = {name: array for name, array in batch.items() if name != TOKEN_WEIGHTS}
            return self._head_inputs(self._objective_inputs(rows)).states

    def _states_by_token(self, batch: Batch) -> Array:
        """Return the field `TAUGHT` for a student that computes its rows in chunks."""
        return at_tokens(to_host(self._frozen_states(batch)), batch)

    def _loss(self, model: Any, inputs: Any) -> LossOutput:
        if not isinstance(inputs, ObjectiveInputs):
            return self._next_token_loss(inputs)
        values, auxiliary = self._token_values(inputs)
        with torch.autocast(self.device.type, enabled=False):
            mean, weight, metrics = self._objective.loss(XP, values, inputs.fields)
        return with_aux_loss(torch, LossOutput(mean, weight, metrics), auxiliary, Tensor.detach)

    def _token_values(self, inputs: ObjectiveInputs) -> tuple[TokenValues, Sequence[Auxiliary]]:
        """Return the objective's values as [rows, tokens]."""
        states, auxiliary = self._head_inputs(inputs.for_model)
        all_labels, places = inputs.fields["labels"], inputs.places
        labels = all_labels.flatten()[places].long()
        columns = [states, labels.clamp(min=0), *filter(torch.is_tensor, [inputs.teacher_states])]
        trains_head = torch.is_grad_enabled() and self._trained_head_weights()
        map_chunks = self._map_twice if trains_head else self._map_once
        value, metrics = map_chunks(*(x[: len(places)] for x in columns))

        def in_rows(values: Tensor) -> Tensor:
            values = values.float().where(labels != NO_TARGET, 0)
            return values.new_zeros(all_labels.numel()).index_copy(0, places, values).view_as(all_labels)

        return TokenValues(in_rows(value), {name: in_rows(x) for name, x in metrics.items()}), auxiliary

    def _chunk_values(self, states: Tensor, labels: Tensor, taught: Tensor | None = None) -> TokenValues:
        chunk = Chunk(self._to_logits(states).float(), labels)
        if self._teacher and taught is not None:
            with torch.no_grad():
                chunk = chunk._replace(teacher_logits=self._teacher._to_logits(taught).float())
        with torch.autocast(self.device.type, enabled=False):
            value, metrics = self._objective.per_token(XP, chunk)
        return TokenValues(value, {name: values.detach() for name, values in metrics.items()})

    def _map_twice(self, states: Tensor, *columns: Tensor) -> TokenValues:
        """Return all targets' values under a head that trains. Their gradient needs the logits again."""
        with torch.no_grad():
            value, metrics = self._map_once(states, *columns)

        def gradients(grad: Tensor) -> list[Tensor]:
            totals = [torch.empty_like(states), *map(torch.zeros_like, self._trained_head_weights())]
            for span in self._chunks(states):
                own = states[span].detach().requires_grad_()
                with torch.enable_grad(), self._in_precision():
                    found = self._chunk_values(own, *(x[span] for x in columns)).value
                parts = torch.autograd.grad(found, [own, *self._trained_head_weights()], grad[span])
                totals[0][span] = parts[0]
                torch._foreach_add_(totals[1:], parts[1:])
                del found, parts
            return totals

        return TokenValues(
            _WithGradients.apply(gradients, value, states, *self._trained_head_weights()), metrics
        )

    def _trained_head_weights(self) -> list[Tensor]:
        return [weight for weight in self._head_weights() if weight.requires_grad]

    def _chunks(self, states: Tensor) -> list[slice]:
        return [
            slice(start, start + self._chunk_tokens) for start in range(0, len(states), self._chunk_tokens)
        ]

    def _map_once(self, states: Tensor, *columns: Tensor) -> TokenValues:
        """Return all targets' values under a head that gets no gradient.

        A token's value depends on its own state alone, so its gradient is taken at once, and only scaled
        later. Results go into whole arrays: small ones would break up the room that a chunk leaves in a heap.
        """
        training = torch.is_grad_enabled()
        value = states.new_empty(len(states), dtype=torch.float32)
        metrics: dict[str, Tensor] = defaultdict(lambda: torch.empty_like(value))
        gradient = torch.empty_like(states) if training else None
        for span in self._chunks(states):
            own = states[span].detach().requires_grad_(training)
            found = self._chunk_values(own, *(x[span] for x in columns))
            value[span] = found.value.detach()
            for name, values in found.metrics.items():
                metrics[name][span] = values
            if gradient is not None:
                with torch.autocast(self.device.type, enabled=False):
                    [gradient[span]] = torch.autograd.grad(found.value.sum(), own)
            del found
        if gradient is None:
            return TokenValues(value, metrics)
        linear = (states.float() * gradient).sum(-1)
        return TokenValues(value + (linear - linear.detach()), metrics)


class _WithGradients(torch.autograd.Function):
    """Passes a value on, and calls a function for the gradients of the tensors that it was computed from."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[Tensor], list[Tensor]], value: Tensor, *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # It holds the hidden states.
        return None, None, *gradients(grad)
