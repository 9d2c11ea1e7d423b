"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.models import ModelConfig, rwkv7_specs, specs
from unified_trainer.models.forward import BatchContext, BlockOutput, ModelCache, PerLayer
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.frozen import FrozenEmbedding, freeze, project
from unified_trainer_torch.layers.attention import Attention
from unified_trainer_torch.layers.base import build_embedding, build_linear, build_norm, position_ids
from unified_trainer_torch.layers.mlp import MLP
from unified_trainer_torch.layers.rwkv7 import ChannelMix, TimeMix

BUILDERS: dict[type, Callable[[Any], nn.Module]] = {
    specs.Linear: build_linear,
    specs.Embedding: build_embedding,
    specs.Norm: build_norm,
    specs.Attention: Attention,
    specs.MLP: MLP,
    rwkv7_specs.TimeMix: TimeMix,
    rwkv7_specs.ChannelMix: ChannelMix,
}


def _add_layers(parent: nn.Module, *layers: specs.Layer | None) -> None:
    for spec in filter(None, layers):
        parent.add_module(spec.name, BUILDERS[type(spec)](spec))


class Block(nn.Module):
    def __init__(self, spec: specs.Block, dropout: float) -> None:
        super().__init__()
        self.names = spec.layer_names()
        _add_layers(self, *spec.layers())
        self.dropout = nn.Dropout(dropout)

    def prepare(self, context: BatchContext, cache: PerLayer) -> PerLayer:
        _, mixer, _, ffn = self._layers()
        return PerLayer(mixer.prepare(context, cache.mixer), ffn.prepare(context, cache.ffn))

    def new_cache(self) -> PerLayer:
        _, mixer, _, ffn = self._layers()
        return PerLayer(mixer.new_cache(), ffn.new_cache())

    def forward(self, x: Tensor, carry: Tensor | None, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        mixer_norm, mixer, ffn_norm, ffn = self._layers()
        y, carry = mixer(mixer_norm(x), carry, inputs.mixer, cache.mixer)
        x = x + self.dropout(y)
        y, aux_loss = ffn(ffn_norm(x), inputs.ffn, cache.ffn)
        return BlockOutput(x + self.dropout(y), carry, aux_loss)

    def _layers(self) -> list[Any]:
        return [getattr(self, name) for name in self.names]


def _call(block: nn.Module, *arguments: Any) -> Any:
    return block(*arguments)  # `torch.compile` cannot trace `operator.call`.


class LanguageModel(nn.Module):
    run_block: Callable[..., BlockOutput] = staticmethod(_call)
    """The engine may put activation checkpointing here."""

    def __init__(self, spec: specs.Architecture) -> None:
        super().__init__()
        self.spec = spec
        if spec.body_name:
            self.add_module(spec.body_name, nn.Module())
        body = self._body()
        _add_layers(body, spec.embedding, spec.position_embedding)
        body.add_module(spec.blocks_name, nn.ModuleList(Block(block, spec.dropout) for block in spec.blocks))
        _add_layers(body, spec.final_norm)
        _add_layers(self, spec.head)
        self.dropout = nn.Dropout(spec.dropout)

    def block_list(self) -> list[Block]:
        return list(getattr(self._body(), self.spec.blocks_name))

    def embedding_norm(self) -> nn.Module | None:
        spec = self.spec.blocks[0].embedding_norm
        return getattr(self.block_list()[0], spec.name) if spec else None

    def norm_and_head(self) -> tuple[nn.Module, nn.Module]:
        """Return the last norm, and the layer whose matrix then gives the logits."""
        spec, body = self.spec, self._body()
        head = getattr(self, spec.head.name) if spec.head else getattr(body, spec.embedding.name)
        return getattr(body, spec.final_norm.name), head

    def new_cache(self) -> ModelCache:
        """Return an empty cache. Each call that is given it goes on from it, and advances it in place."""
        return ModelCache([block.new_cache() for block in self.block_list()])

    def hidden_states(
        self, batch: Mapping[str, Tensor], cache: ModelCache | None = None
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block."""
        context = BatchContext(batch, cache)
        output = BlockOutput(self._embed(context))
        yield output
        for index, block in enumerate(self.block_list()):
            block_cache = cache.blocks[index] if cache else PerLayer()
            inputs = block.prepare(context, block_cache)
            output = self.run_block(block, output.hidden, output.carry, inputs, block_cache).after(output)
            yield output

    def last_output(self, batch: Mapping[str, Tensor], cache: ModelCache | None = None) -> BlockOutput:
        return deque(self.hidden_states(batch, cache), maxlen=1).pop()

    def to_logits(self, hidden: Tensor) -> Tensor:
        norm, head = self.norm_and_head()
        is_tied = isinstance(head, nn.Embedding | FrozenEmbedding)
        return project(norm(hidden), head) if is_tied else head(norm(hidden))

    def forward(self, batch: Mapping[str, Tensor], cache: ModelCache | None = None) -> Tensor:
        return self.to_logits(self.last_output(batch, cache).hidden)

    def _body(self) -> nn.Module:
        return getattr(self, self.spec.body_name) if self.spec.body_name else self

    def _embed(self, context: BatchContext) -> Tensor:
        spec, body = self.spec, self._body()
        x = getattr(body, spec.embedding.name)(context.input_ids)
        if spec.position_embedding:
            x = x + getattr(body, spec.position_embedding.name)(context.once(position_ids))
        norm = self.embedding_norm()
        return self.dropout(x if norm is None else norm(x))


def build_model(config: ModelConfig) -> LanguageModel:
    """Build the model on the meta device, so that nothing is allocated yet."""
    with torch.device("meta"):
        model = LanguageModel(config.architecture())
        if config.lora:
            adapted = config.lora.choose(config.linear_layers())
            freeze(model, config.lora, adapted, DTYPES.get(config.frozen_dtype, torch.float32))
    return model
