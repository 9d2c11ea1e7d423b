"""The engine for a model of Transformers, which is used as it is, whatever its layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import chunk_size, unpacked, with_targets
from unified_trainer.jobs.memory import bytes_to_train, check_pretrained_fits
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TransformersConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.device import DTYPES, best_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.frozen import freeze
from unified_trainer_torch.loss import chunked_loss
from unified_trainer_torch.tensors import as_input
from unified_trainer_torch.transformers_model.layers import adapted_layers
from unified_trainer_torch.transformers_model.loading import load

_OURS = ("labels", "places", "targets")
_CACHES = ("cache", "past_key_values", "cache_params")
"""A model takes its cache under the name that its output gives it, which differs by version and kind."""


class TransformersEngine(TorchEngine, LanguageEngine):
    model: Any
    has_unused_weights = True

    def __init__(
        self,
        config: TransformersConfig,
        saved: SavedModel,
        recipe_for: Callable[[Iterable[Parameter]], Recipe],
    ) -> None:
        dtype = DTYPES[config.frozen_dtype] if config.lora else torch.float32
        _check_room(saved, recipe_for([]), dtype if config.lora else None)
        model = load(saved, config.trust_code, dtype)
        if (head := model.get_output_embeddings()) is None:
            raise InputError(f"{saved.path} does not say which layer is its head. Name another model.")
        self._head_name = next(name for name, layer in model.named_modules() if layer is head)
        if config.lora:
            adapted = adapted_layers(model, config.lora)
            freeze(model.to(best_device()), config.lora, adapted, dtype)
        trained = [
            Parameter(name, tuple(one.shape)) for name, one in model.named_parameters() if one.requires_grad
        ]
        super().__init__(model.eval(), self._next_token_loss, recipe := recipe_for(trained))
        if config.lora:  # The base's statistics are not saved, so they must not move.
            self._frozen = [one for one in model.modules() if isinstance(one, nn.modules.batchnorm._NormBase)]
        if recipe.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"`training.activation_checkpointing` is true, but {saved.path} lacks it. Remove it."
                )
            # Older versions have only the second name.
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable(self._checkpointing())
            model.disable_input_require_grads()  # With it, the backward pass would cross frozen blocks.
        self._size = chunk_size(config.vocab_size, recipe.precision, on_cpu=self.device.type == "cpu")
        self._path = saved.path
        self._head_is_last: bool | None = None
        self._balance = _balance_factor(model)

    @property
    def _head(self) -> Any:
        return self.model.get_submodule(self._head_name)

    def _compile(self) -> None:
        for layer in self.model.modules():
            if type(layer).__name__ in (self.model._no_split_modules or ()):
                layer.compile()

    def _on_device(self, batch: Batch) -> Any:
        """No document shares a row with another, which isolates them in a model of any kind."""
        if self._head_is_last is None:
            self._probe()
        parts = [_with_mask(part) if self._balance else part for part in unpacked(batch)]
        return [
            {name: as_input(one, self.device) for name, one in with_targets(part).items()} for part in parts
        ]

    def _next_token_loss(self, model: Any, parts: list[Mapping[str, Tensor]]) -> LossOutput:
        states: list[Tensor] = []
        balance: list[Tensor] = []

        def keep(places: Tensor, x: Tensor) -> Tensor:
            """The head gets only one token of each row."""
            states.append(x.flatten(0, -2)[places])
            return x[..., :1, :]

        for part in parts:
            inputs = {name: one for name, one in part.items() if name not in _OURS}
            with self._feeding_head(partial(keep, part["places"])):
                output = model(**inputs, use_cache=False)
            if self._balance and model.training and output.get("aux_loss") is not None:
                balance.append(self._balance * output.aux_loss * len(part["places"]))
        head = self._head if self._head_is_last else self._finish
        targets = torch.cat([one["targets"] for one in parts])
        mean, count, _ = chunked_loss(
            torch.cat(states), targets, head, list(self._head.parameters()), self._size
        )
        return LossOutput(mean + sum(balance) / len(targets), count)

    def _finish(self, states: Tensor) -> Tensor:
        """The head and whatever the model does after it, such as capping, at the cost of one more token."""
        with self._feeding_head(lambda _: states[None]):
            token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
            return self.model(input_ids=token, use_cache=False).logits[0]

    @contextmanager
    def _feeding_head(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self._head.register_forward_pre_hook(lambda _, arguments: change(arguments[0])):
            yield

    def _probe(self) -> None:
        """Whether the model is causal, and whether its head's output is the logits. It needs its weights."""
        was_training = {layer: layer.training for layer in self.model.modules()}
        with self._inferring(), torch.autocast(self.device.type, enabled=False):
            ids = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]], device=self.device)
            one, other = self.model(input_ids=ids, use_cache=False).logits[:, :2]
            if (one - other).abs().max() > 1e-4 * one.abs().max():
                raise InputError(
                    f"{self._path} looks at later tokens, so it is no causal language model. Name one."
                )
            large = torch.linspace(-100, 100, self._head.in_features, device=self.device)[None]
            if len(logits := self._finish(large.expand(2, -1))) != 2:
                raise InputError(f"{self._path} computes its logits without its head. Name another model.")
            self._head_is_last = torch.equal(logits, self._head(large.expand(2, -1)[None])[0])
        for layer, training in was_training.items():
            layer.training = training

    @cached_property
    def _cache_takes_several(self) -> bool:
        """Mamba's state goes on by only one token at a time."""
        ids = torch.arange(1, 7, device=self.device)[None]
        with self._inferring():
            whole = self.model(input_ids=ids, use_cache=False).logits[:, 3:]
            past = _cache_of(self.model(input_ids=ids[:, :3], use_cache=True))
            try:
                rest = self.model(input_ids=ids[:, 3:], use_cache=True, **past).logits
            except (RuntimeError, ValueError):
                return False
        return rest.shape == whole.shape and bool((rest - whole).abs().max() <= 1e-4 * whole.abs().max())

    def logits(self, input_ids: Array, cache: Any = None) -> tuple[Array, Any]:
        """A model without a cache gets all the tokens again."""
        (tokens, past), count = cache or (input_ids[:, :0], {}), input_ids.shape[1]
        tokens = np.concatenate([tokens, input_ids], 1)
        if past and count > 1 and not self._cache_takes_several:
            past = {}
        with self._inferring(), self._feeding_head(lambda x: x[..., -count:, :]):
            ids = as_input(input_ids if past else tokens, self.device)
            output = self.model(input_ids=ids, use_cache=True, **past)
        return to_host(output.logits[:, -count:]), (tokens, _cache_of(output))


def _cache_of(output: Mapping[str, Any]) -> dict[str, Any]:
    return next(({name: output[name]} for name in _CACHES if output.get(name) is not None), {})


def _check_room(saved: SavedModel, recipe: Recipe, frozen: torch.dtype | None) -> None:
    trains_here = recipe.slots and best_device().type == "cpu"
    each = frozen.itemsize if frozen else bytes_to_train(recipe.optimizer.name) if trains_here else 4
    check_pretrained_fits(each * sum(math.prod(spec.shape) for spec in saved.own_specs().values()))


def _balance_factor(model: Any) -> float:
    """Of the loss that spreads the tokens over the experts, if the model's config asks for that."""
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(one, name) for one in (model, text) for name in names if hasattr(one, name)), 0.0)


def _with_mask(batch: Batch) -> Batch:
    """So that padding does not count as an expert's load."""
    targets_ahead = (batch["labels"] != NO_TARGET)[:, ::-1].cumsum(1)[:, ::-1]
    mask = (targets_ahead > 0) | (np.arange(targets_ahead.shape[1]) == 0)
    return {"attention_mask": mask.astype(np.int64), **batch}
