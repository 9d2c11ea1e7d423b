"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.models import ModelConfig, delta_net, expert_specs, rwkv7_specs, specs
from unified_trainer.models.forward import (
    BatchContext,
    BlockMixin,
    BlockOutput,
    ModelCache,
    ModelMixin,
    PerLayer,
    add_layers,
    capped,
)
from unified_trainer.models.packed import PackedFormat
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.frozen import FrozenEmbedding, freeze, project
from unified_trainer_torch.layers.attention import Attention
from unified_trainer_torch.layers.base import build_embedding, build_linear, build_norm, position_ids
from unified_trainer_torch.layers.delta_net import DeltaNet
from unified_trainer_torch.layers.elementwise import gated
from unified_trainer_torch.layers.experts import Experts, MixtureOfExperts, ScaledRouter
from unified_trainer_torch.layers.mlp import MLP
from unified_trainer_torch.layers.rwkv7 import ChannelMix, TimeMix

BUILDERS: dict[type, Callable[[Any], nn.Module]] = {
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


def _build(spec: specs.Layer) -> nn.Module:
    return BUILDERS[type(spec)](spec)


class Block(BlockMixin, nn.Module):
    gated = staticmethod(gated)

    def __init__(self, spec: specs.Block, dropout: float) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, _build, *spec.layers())
        self.dropout = nn.Dropout(dropout)
        if spec.output_scale_name:
            self.register_buffer(spec.output_scale_name, torch.ones(1))

    def forward(self, x: Tensor, carry: Any, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        return self.run(x, carry, inputs, cache, self.dropout)


class LanguageModel(ModelMixin, nn.Module):
    checkpoint: Callable[..., BlockOutput] | None = None
    """Runs each block, if the engine uses activation checkpointing."""
    _unstack = staticmethod(torch.unbind)

    def __init__(self, spec: specs.Architecture) -> None:
        super().__init__()
        self.spec = spec
        if spec.body_name:
            self.add_module(spec.body_name, nn.Module())
        body = self.body()
        add_layers(body, _build, *spec.input_layers())
        body.add_module(spec.blocks_name, nn.ModuleList(Block(block, spec.dropout) for block in spec.blocks))
        add_layers(body, _build, spec.final_norm)
        add_layers(self, _build, spec.head)
        self.dropout = nn.Dropout(spec.dropout)

    def last_output(self, batch: Mapping[str, Tensor], cache: ModelCache | None = None) -> BlockOutput:
        return deque(self.hidden_states(batch, cache), maxlen=1).pop()

    def to_logits(self, hidden: Tensor, project: Callable[[Tensor, Any], Tensor] = project) -> Tensor:
        x, (_, head) = self.head_input(hidden), self.norm_and_head()
        is_tied = isinstance(head, nn.Embedding | FrozenEmbedding)
        return capped(torch, project(x, head) if is_tied else head(x), self.spec.logit_cap)

    def forward(self, batch: Mapping[str, Tensor], cache: ModelCache | None = None) -> Tensor:
        return self.to_logits(self.last_output(batch, cache).hidden)

    def _look_up(self, embedding: nn.Module, ids: Tensor) -> Tensor:
        return embedding(ids)

    def _embed(self, context: BatchContext) -> Tensor:
        _, positions, norm = self.embeddings()
        x = self.token_embeddings(context.input_ids, self.spec.embedding)
        if positions is not None:
            x = x + positions(context.once(position_ids))
        return self.dropout(x if norm is None else norm(x))

    def _run_block(self, block: Block, *arguments: Any) -> BlockOutput:
        return self.checkpoint(block, *arguments) if self.checkpoint else block(*arguments)


def build_model(config: ModelConfig, packed: Mapping[str, PackedFormat] = {}) -> LanguageModel:
    """Build the model on the meta device, so that nothing is allocated yet."""
    with torch.device("meta"):
        model = LanguageModel(config.architecture())
        if plan := config.adapter_plan(packed):
            freeze(model, plan, DTYPES.get(config.frozen_dtype, torch.float32))
    return model
