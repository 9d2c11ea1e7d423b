"""The engine for a model of Transformers, which is used as it is, whatever its layers."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle
from transformers.modeling_layers import GradientCheckpointingLayer

from unified_trainer.engine.protocol import BUFFERS, NO_TARGET, Array, Batch, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import chunk_size, unpacked, with_targets
from unified_trainer.jobs.memory.refusals import bytes_to_train, check_pretrained_fits
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TransformersConfig
from unified_trainer.models.forward import Auxiliary
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.device import DTYPES, best_device, to_host
from unified_trainer_torch.frozen import freeze
from unified_trainer_torch.layers.dispatch import best_kernel
from unified_trainer_torch.loss import (
    CrossEntropy,
    chunked_loss,
    compile_cross_entropy,
    cross_entropy_in_place,
)
from unified_trainer_torch.objective import HeadInputs, LanguageModelEngine
from unified_trainer_torch.tensors import as_input
from unified_trainer_torch.transformers_model.attention import adapt_attention
from unified_trainer_torch.transformers_model.decoder import TransformersDecoder
from unified_trainer_torch.transformers_model.layers import outline_of, plan_for
from unified_trainer_torch.transformers_model.loading import load
from unified_trainer_torch.transformers_model.quantizing import matrices_to_pack, quantized, with_packed

_LOSS_FIELDS = ("labels", "target_indices", "targets")
_USUAL_HEAD_SIZE = 64


class TransformersEngine(LanguageModelEngine):
    """Trains a model of Transformers. A hook takes the head's input, so that logits come in chunks."""

    model: Any
    has_unused_weights = True

    def __init__(
        self,
        config: TransformersConfig,
        saved: SavedModel,
        recipe_for: Callable[[Iterable[Parameter]], Recipe],
    ) -> None:
        dtype = DTYPES[config.frozen_dtype] if config.lora else torch.float32
        self._path = saved.path
        self._formula: CrossEntropy = cross_entropy_in_place
        model = self._load(config, saved, recipe_for([]), dtype)
        if (head := model.get_output_embeddings()) is None:
            raise InputError(f"{saved.path} does not say which layer is its head. Name another model.")
        self._head_name = next(name for name, layer in model.named_modules() if layer is head)
        self._blocks = _blocks_of(model)
        self.outline = outline_of(model)
        plan = plan_for(model, config.lora) if config.lora else None
        if plan and config.quantization:
            plan = with_packed(plan, model, saved, config.quantization)
        self.adapter_plan, dense = plan, matrices_to_pack(model, plan) if plan else {}
        self._place(model, dense.keys())
        if plan:
            freeze(model, plan, dtype)
        weights = model.named_parameters()
        known = {one.name: one for one in plan.parameters()} if plan else {}
        trained = {name: Parameter(name, tuple(p.shape)) for name, p in weights if p.requires_grad}
        recipe = recipe_for([known.get(name, parameter) for name, parameter in trained.items()])
        super().__init__(model.eval(), self._loss, recipe)
        if plan and dense:
            for name, packed in quantized(dense, plan, saved):
                self.put(BUFFERS, name, packed.rows)
        if config.lora:  # The base's statistics are not saved, so they must not move.
            self._frozen = [layer for layer in model.modules() if isinstance(layer, _NormBase)]
        if recipe.activation_checkpointing:
            self._checkpoint_blocks()
        adapt_attention(model, best_kernel(self.device, DTYPES[recipe.precision], _USUAL_HEAD_SIZE))
        self._chunk_tokens = chunk_size(config.vocab_size, recipe.precision, on_cpu=self.device.type == "cpu")
        self._head_is_last: bool | None = None
        self._aux_loss_coef = _aux_loss_coef(model)

    def _load(self, config: TransformersConfig, saved: SavedModel, recipe: Recipe, dtype: torch.dtype) -> Any:
        """Load the model. One to be quantized stays as it is stored, so that its files are only mapped."""
        _check_memory(config, saved, recipe, dtype)
        return load(saved, config, DTYPES[saved.stored_in] if config.quantization else dtype)

    def _place(self, model: Any, to_pack: Collection[str]) -> None:
        """Move the loaded model to where it is given its adapters, but for the matrices to be packed."""
        layers = (model.get_submodule(name.removesuffix(".weight")) for name in to_pack)
        left = {layer: layer._parameters.pop("weight") for layer in layers}
        model.to(best_device())
        for layer, weight in left.items():
            layer.weight = weight

    @property
    def _head(self) -> Any:
        return self.model.get_submodule(self._head_name)

    def _compile(self) -> None:
        for block in self._blocks:
            block.forward = torch.compile(block.forward)
        self._formula = compile_cross_entropy()

    def _checkpoint_blocks(self) -> None:
        model, options = self.model, self._checkpointing()
        if not (model.supports_gradient_checkpointing and (self._blocks or self._recipe.dropout)):
            raise InputError(
                f"`training.activation_checkpointing` is true, but {self._path} lacks it. Remove it."
            )
        # The library's own would lie inside what is compiled, and is off in evaluation mode.
        if self._blocks and (self._is_compiled or not self._recipe.dropout):
            for block in self._blocks:
                block.forward = partial(checkpoint, block.forward, **options)
            return
        # Transformers 5.21 has only the second name, which later versions deprecate.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)(options)
        model.disable_input_require_grads()  # With it, the backward pass would cross frozen blocks.

    def _model_inputs(self, batch: Batch) -> Any:
        """Give each document a row of its own, which isolates documents in a model of any kind."""
        if self._head_is_last is None:
            self._inspect_model()
        passes = (_with_mask(rows) if self._aux_loss_coef else rows for rows in self._unpacked_passes(batch))
        return [{name: as_input(x, self.device) for name, x in with_targets(rows).items()} for rows in passes]

    def _objective_inputs(self, batch: Batch) -> Any:
        """Label each target with its number, by which `_head_inputs` puts them back in order."""
        has_target = batch["labels"] != NO_TARGET
        numbers = np.where(has_target, has_target.cumsum().reshape(has_target.shape) - 1, NO_TARGET)
        rows = {name: batch[name] for name in ("input_ids", "segment_ids") if name in batch}
        return self._model_inputs(rows | {"labels": numbers.astype(np.int32)})

    def _unpacked_passes(self, batch: Batch) -> list[Batch]:
        """Return the rows of each pass through the model."""
        return unpacked(batch, on_cpu=self.device.type == "cpu")

    def _run_passes(self, batches: list[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the states that have a target, their labels, and the experts' balancing loss."""
        states: list[Tensor] = []
        aux_losses: list[Tensor] = []

        def keep(positions: Tensor, x: Tensor) -> Tensor:
            """Keep the hidden states that have a target, and give the head only one token of each row."""
            states.append(x.flatten(0, -2)[positions])
            return x[..., :1, :]

        for rows in batches:
            inputs = {name: tensor for name, tensor in rows.items() if name not in _LOSS_FIELDS}
            with self._replace_head_input(partial(keep, rows["target_indices"])):
                output = self.model(**inputs, use_cache=False)
            if self._aux_loss_coef and self.model.training and output.get("aux_loss") is not None:
                count = (rows["targets"] != NO_TARGET).sum()  # A pass that only keeps ranks in step has none.
                aux_losses.append(self._aux_loss_coef * output.aux_loss * count)
        targets = torch.cat([rows["targets"] for rows in batches])
        if not aux_losses:
            return torch.cat(states), targets, None
        total = (targets != NO_TARGET).sum().clamp(min=1)
        return torch.cat(states), targets, torch.stack(aux_losses).sum() / total

    def _head_inputs(self, inputs: list[Mapping[str, Tensor]]) -> HeadInputs:
        states, numbers, aux_loss = self._run_passes(inputs)
        order = numbers.where(numbers != NO_TARGET, len(numbers)).argsort()
        is_balanced = aux_loss is not None and self._objective.is_token_mean
        return HeadInputs(states[order], [Auxiliary(aux_loss)] if is_balanced else ())

    def _to_logits(self, states: Tensor) -> Tensor:
        return self._head(states) if self._head_is_last else self._logits_from_states(states)

    def _head_weights(self) -> list[Tensor]:
        return list(self._head.parameters())

    def _next_token_loss(self, inputs: list[Mapping[str, Tensor]]) -> LossOutput:
        states, targets, aux_loss = self._run_passes(inputs)
        head = self._to_logits, self._head_weights()
        mean, count, _ = chunked_loss(states, targets, *head, self._chunk_tokens, self._formula)
        if torch.is_grad_enabled() and not mean.requires_grad:  # Text alone, if only an image tower trains
            mean.requires_grad_()
        return LossOutput(mean if aux_loss is None else mean + aux_loss, count)

    def _logits_from_states(self, states: Tensor) -> Tensor:
        """Apply the head and whatever follows it, such as capping, at the cost of one more token."""
        with self._replace_head_input(lambda _: states[None]):
            token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
            return self.model(input_ids=token, use_cache=False).logits[0]

    def _replace_head_input(self, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        return self._head.register_forward_pre_hook(lambda _, arguments: change(arguments[0]))

    def _inspect_model(self) -> None:
        was_training = {layer: layer.training for layer in self.model.modules()}
        with self._inference(), torch.autocast(self.device.type, enabled=False):
            self._probe(torch.float32)
        for layer, training in was_training.items():
            layer.training = training

    def _probe(self, dtype: torch.dtype) -> None:
        """Check that the loaded model is causal, and find out whether its head's output is the logits."""
        ids = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]], device=self.device)
        first, second = self.model(input_ids=ids, use_cache=False).logits[:, :2]
        if (first - second).abs().max() > max(1e-4, 4 * torch.finfo(dtype).eps) * first.abs().max():
            raise InputError(
                f"{self._path} looks at later tokens, so it is no causal language model. Name one."
            )
        large = torch.linspace(-100, 100, self._head.in_features, device=self.device)[None]
        logits = self._logits_from_states(large.expand(2, -1))
        if len(logits) != 2:
            raise InputError(f"{self._path} computes its logits without its head. Name another model.")
        self._head_is_last = torch.equal(logits, self._head(large.expand(2, -1)[None])[0])

    def logits(self, input_ids: Array) -> Array:
        model = partial(self.model, input_ids=as_input(input_ids, self.device), use_cache=False)
        with self._inference():
            return to_host(self._with_whole_weights(lambda: model().logits))

    def decoder(self, rows: int) -> TransformersDecoder:
        dtype = DTYPES[self._recipe.precision]
        return TransformersDecoder(self.model, self._head, self.infer, rows, self.device, dtype)


def _blocks_of(model: Any) -> list[Any]:
    """Return the blocks that a model names, or else the layers that Transformers would checkpoint."""
    named = [layer for layer in model.modules() if type(layer).__name__ in (model._no_split_modules or ())]
    return named or [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def _check_memory(config: TransformersConfig, saved: SavedModel, recipe: Recipe, frozen: torch.dtype) -> None:
    trains_here = recipe.slots and best_device().type == "cpu"
    in_fp32 = bytes_to_train(recipe.optimizer.name) if trains_here else 4
    itemsize = frozen.itemsize if config.lora else in_fp32
    shapes = {name: spec.shape for name, spec in saved.stored_specs().items()}
    sizes = {name: itemsize * math.prod(shape) for name, shape in shapes.items()}
    for name, format in config.likely_packed(shapes, saved.stored_in).items():
        sizes[name] = math.prod(format.packed_shape(shapes[name]))
    check_pretrained_fits(sum(sizes.values()))


def _aux_loss_coef(model: Any) -> float:
    """Return the factor of the experts' load-balancing loss, or 0 unless the model's config asks for it."""
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(x, name) for x in (model, text) for name in names if hasattr(x, name)), 0.0)


def _with_mask(batch: Batch) -> Batch:
    """Add an attention mask, so that padding does not count as an expert's load."""
    targets_ahead = (batch["labels"] != NO_TARGET)[:, ::-1].cumsum(1)[:, ::-1]
    mask = (targets_ahead > 0) | (np.arange(targets_ahead.shape[1]) == 0)
    return {"attention_mask": mask.astype(np.int64), **batch}
