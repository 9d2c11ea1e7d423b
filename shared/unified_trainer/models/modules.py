"""The part of a backend's block and model that touches no array: layers by name, and the block loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unified_trainer.models.forward import Array, BatchContext, BlockOutput, ModelCache, PerLayer
from unified_trainer.models.specs import Architecture, Block, Layer


def add_layers(parent: object, build: Callable[[Any], object], *layers: Layer | None) -> None:
    """Give a module a child for each spec, under the spec's name."""
    for spec in filter(None, layers):
        setattr(parent, spec.name, build(spec))


class BlockMixin:
    spec: Block

    def sublayers(self) -> list[Any]:
        """Return the mixer's norm, the mixer, the feed-forward layer's norm, and that layer."""
        spec = self.spec
        return [getattr(self, layer.name) for layer in (spec.mixer_norm, spec.mixer, spec.ffn_norm, spec.ffn)]


class ModelMixin:
    """A backend's model adds `_embed` and `_run_block`, which get the `options` of `hidden_states`."""

    spec: Architecture
    _embed: Callable[..., Array]
    _run_block: Callable[..., BlockOutput]

    def body(self) -> Any:
        """Return the module that holds all but the head."""
        return getattr(self, self.spec.body_name) if self.spec.body_name else self

    def block_list(self) -> list[Any]:
        return list(getattr(self.body(), self.spec.blocks_name))

    def embeddings(self) -> tuple[Any, Any, Any]:
        """Return the embedding of tokens, that of positions, and their norm. The last two may be None."""
        body, positions, norm = self.body(), self.spec.position_embedding, self.spec.blocks[0].embedding_norm
        return (
            getattr(body, self.spec.embedding.name),
            getattr(body, positions.name) if positions else None,
            getattr(self.block_list()[0], norm.name) if norm else None,
        )

    def norm_and_head(self) -> tuple[Any, Any]:
        """Return the last norm, and the linear layer or tied embedding whose matrix then gives the logits."""
        head = getattr(self, self.spec.head.name) if self.spec.head else self.embeddings()[0]
        return getattr(self.body(), self.spec.final_norm.name), head

    def new_cache(self) -> ModelCache:
        """Return an empty cache. Each call that is given it goes on from it, and advances it in place."""
        layers = (block.sublayers() for block in self.block_list())
        return ModelCache([PerLayer(mixer.new_cache(), ffn.new_cache()) for _, mixer, _, ffn in layers])

    def hidden_states(
        self, batch: Mapping[str, Array], cache: ModelCache | None = None, **options: Any
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block, with the auxiliary loss so far."""
        context = BatchContext(batch, cache)
        output = BlockOutput(self._embed(context, **options))
        yield output
        for index, block in enumerate(self.block_list()):
            _, mixer, _, ffn = block.sublayers()
            caches = cache.blocks[index] if cache else PerLayer()
            inputs = PerLayer(mixer.prepare(context, caches.mixer), ffn.prepare(context, caches.ffn))
            aux_loss = output.aux_loss
            output = self._run_block(block, output.hidden, output.carry, inputs, caches, **options)
            if aux_loss is not None:
                output = output._replace(
                    aux_loss=aux_loss if output.aux_loss is None else aux_loss + output.aux_loss
                )
            yield output
