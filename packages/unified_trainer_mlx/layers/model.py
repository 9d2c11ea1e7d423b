"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, delta_net, expert_specs, rwkv7_specs, specs
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.forward import (
    BatchContext,
    BlockMixin,
    BlockOutput,
    ModelMixin,
    PerLayer,
    add_layers,
    capped,
)
from unified_trainer_mlx.frozen import product
from unified_trainer_mlx.kernels.wkv7 import kernels_for
from unified_trainer_mlx.layers.attention import Attention
from unified_trainer_mlx.layers.base import (
    Dropout,
    Fusable,
    Linear,
    build_embedding,
    build_linear,
    build_norm,
    position_ids,
)
from unified_trainer_mlx.layers.delta_net import DeltaNet
from unified_trainer_mlx.layers.experts import Experts, MixtureOfExperts, ScaledRouter
from unified_trainer_mlx.layers.mlp import MLP, gated
from unified_trainer_mlx.layers.rwkv7 import ChannelMix, TimeMix
from unified_trainer_mlx.layers.scan import unstack
from unified_trainer_mlx.layers.stacked import StackedLinear
from unified_trainer_mlx.loss import RowChange, with_change
from unified_trainer_mlx.packed import matrix_of, pack_layer

BUILDERS: dict[type, Callable[[Any, mx.Dtype], nn.Module]] = {
    specs.Linear: build_linear,
    specs.Embedding: build_embedding,
    specs.Norm: build_norm,
    specs.Attention: Attention,
    specs.MLP: MLP,
    delta_net.DeltaNet: DeltaNet,
    expert_specs.Experts: Experts,
    expert_specs.MixtureOfExperts: MixtureOfExperts,
    expert_specs.ScaledRouter: ScaledRouter,
    rwkv7_specs.TimeMix: TimeMix,
    rwkv7_specs.ChannelMix: ChannelMix,
}
_DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}


def _builder(dtype: mx.Dtype) -> Callable[[specs.Layer], nn.Module]:
    return lambda spec: BUILDERS[type(spec)](spec, dtype)


class Block(BlockMixin, nn.Module):
    gated = staticmethod(gated)

    def __init__(self, spec: specs.Block, dropout: float, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, _builder(dtype), *spec.layers())
        self.dropout = Dropout(dropout)
        if spec.output_scale_name:
            self[spec.output_scale_name] = mx.ones(1)
            self.freeze(recurse=False)

    def __call__(self, x: mx.array, carry: Any, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        return self.run(x, carry, inputs, cache, self.dropout)


class LanguageModel(ModelMixin, nn.Module, Fusable):
    """A model whose linear layers compute in `dtype`, while the residual stream stays in fp32."""

    _unstack = staticmethod(unstack)

    def __init__(self, spec: specs.Architecture, dtype: mx.Dtype, *, checkpoints_blocks: bool) -> None:
        super().__init__()
        self.spec, self.dtype, self.checkpoints_blocks = spec, dtype, checkpoints_blocks
        if spec.body_name:
            self[spec.body_name] = nn.Module()
        body = self.body()
        add_layers(body, _builder(dtype), *spec.input_layers())
        body[spec.blocks_name] = [Block(block, spec.dropout, dtype) for block in spec.blocks]
        add_layers(body, _builder(dtype), spec.final_norm)
        add_layers(self, _builder(dtype), spec.head)
        self.dropout = Dropout(spec.dropout)

    def head_change(self) -> RowChange | None:
        """Return how the rows that train differ from those of a frozen head."""
        _, head = self.norm_and_head()
        if "token_rows" not in head:
            return None
        ids = mx.array(head.token_ids)
        return RowChange(ids, head.token_rows - matrix_of(head)[ids].astype(mx.float32))

    def to_logits(self, hidden: mx.array) -> mx.array:
        x, (_, head) = self.head_input(hidden).astype(self.dtype), self.norm_and_head()
        rows, multiply = x.flatten(0, -2), vars(head).get("multiply")
        logits = multiply(rows) if multiply else product(rows, matrix_of(head))
        logits = with_change(logits, rows, self.head_change())
        return capped(mx, logits.reshape(*x.shape[:-1], -1), self.spec.logit_cap)

    def _look_up(self, embedding: nn.Module, ids: mx.array) -> mx.array:
        rows = matrix_of(embedding)[ids].astype(mx.float32)
        if "token_rows" not in embedding:
            return rows
        is_token = mx.equal(ids[..., None], mx.array(embedding.token_ids))
        return mx.where(is_token.any(-1, keepdims=True), embedding.token_rows[is_token.argmax(-1)], rows)

    def _embed(self, context: BatchContext) -> mx.array:
        _, positions, norm = self.embeddings()
        x = self.token_embeddings(context.input_ids, self.spec.embedding)
        if positions is not None:
            x = x + self._look_up(positions, position_ids(context))
        return self.dropout(x if norm is None else norm(x))

    def _run_block(
        self, block: Block, x: mx.array, carry: Any, inputs: PerLayer, cache: PerLayer
    ) -> BlockOutput:
        """Run a block with dropout keys of its own, so that a second pass repeats its masks."""
        if not (self.training or self.checkpoints_blocks):
            return block(x, carry, inputs, cache)
        dropouts = [layer for layer in block.modules() if isinstance(layer, Dropout) and layer.is_active]
        keys: Any = mx.random.randint(0, 2**31 - 1, (len(dropouts), 2)).astype(mx.uint32) if dropouts else []

        def run(x: mx.array, carry: Any = None) -> BlockOutput:
            # Iterating over the keys would split them, on which `mx.compile` fails under a checkpoint.
            for index, dropout in enumerate(dropouts):
                dropout.set_key(keys[index])
            return block(x, carry, inputs, cache)

        if not self.checkpoints_blocks:
            return run(x, carry)
        parameters = block.parameters()

        def run_with(trained: dict[str, Any], *arrays: Any) -> dict[str, Any]:
            # By the second pass, the engine has taken its tensors back, the frozen ones too.
            block.update(parameters).update(trained)
            return {name: value for name, value in run(*arrays)._asdict().items() if value is not None}

        arrays = [x] if carry is None else [x, carry]
        return BlockOutput(**mx.checkpoint(run_with)(block.trainable_parameters(), *arrays))


def build_model(config: ModelConfig, recipe: Recipe) -> LanguageModel:
    """Build the model. MLX is lazy, so its own initial values are never computed."""
    dtype = _DTYPES[recipe.precision]
    model = LanguageModel(config.architecture(), dtype, checkpoints_blocks=recipe.activation_checkpointing)
    if plan := config.adapter_plan(recipe.packed):
        _freeze(model, plan, _DTYPES.get(config.frozen_dtype, mx.float32))
    if isinstance(mixer := model.spec.blocks[0].mixer, rwkv7_specs.TimeMix):
        kernels = kernels_for(recipe, mixer.head_size)
        for layer in model.modules():
            if isinstance(layer, Fusable):
                layer.kernels = kernels
    return model


def _freeze(model: LanguageModel, plan: AdapterPlan, dtype: mx.Dtype) -> None:
    for name, layer in model.freeze().named_modules():
        layer.unfreeze(recurse=False, keys=[key for key in layer if f"{name}.{key}" in plan.whole])
        if f"{name}.weight" in plan.whole:
            continue
        if isinstance(layer, Linear | StackedLinear | nn.Embedding):
            layer.weight = layer.weight.astype(dtype)
        if isinstance(layer, Linear | StackedLinear):
            layer.is_frozen = True
        if name in plan.layers:
            layer.add_adapter(plan.layers[name])
        if format := plan.packed.get(f"{name}.weight"):
            pack_layer(layer, format)
        if name in plan.rows:  # As NumPy, the ids are no parameter.
            layer.token_ids = np.array(plan.rows[name], np.int32)
            layer.token_rows = mx.zeros(plan.rows_shape(name))
