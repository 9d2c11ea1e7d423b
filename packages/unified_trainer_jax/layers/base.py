"""What the engine needs of a built-in language model, and the layers that all of them use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from unified_trainer.models.lora import LoraConfig
from unified_trainer_jax.distributed import gathered
from unified_trainer_jax.frozen import frozen_product


class Linear(nnx.Linear):
    """Multiplies plain matrices. XLA transposes whole activations for the gradient of a batched product."""

    is_frozen = False
    scale: float | None = None

    def adapt(self, lora: LoraConfig) -> None:
        options: dict[str, Any] = {"use_bias": False, "dtype": self.dtype, "rngs": nnx.Rngs(0)}
        self.scale, self.lora_dropout = lora.scale, nnx.Dropout(lora.dropout)
        self.lora_A = nnx.Linear(self.in_features, lora.rank, **options)
        self.lora_B = nnx.Linear(lora.rank, self.out_features, **options)

    def __call__(self, inputs: Array, rngs: Any = None) -> Array:
        x = inputs.reshape(-1, self.in_features)
        if not self.is_frozen:
            return super().__call__(x).reshape(*inputs.shape[:-1], -1)
        y = frozen_product(x.astype(self.dtype), self.kernel[...])
        if self.scale:
            y += self.lora_B(self.lora_A(drop(self.lora_dropout, x, rngs)) * self.scale)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return y.reshape(*inputs.shape[:-1], -1)


class Embed(nnx.Embed):
    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        """In fp32, however the table is kept."""
        return super().__call__(inputs).astype(jnp.float32)


def drop(dropout: nnx.Dropout, x: Array, rngs: nnx.Rngs | None) -> Array:
    return dropout(x, deterministic=rngs is None, rngs=rngs)


def _keeps(operation: Any, *inputs: Any, **settings: Any) -> bool:
    """Only results of products are kept for the backward pass, since anything else may be a whole matrix."""
    return operation.name == "dot_general"


class LanguageModel(nnx.Module):
    dtype: Any
    """What its linear layers compute in."""
    checkpoints_blocks = False
    gathers_blocks = False
    """Whether they are sharded. The backward pass then gathers each again, so none stays whole."""

    def states(
        self, batch: Mapping[str, Any], cache: Sequence[Any] | None = None, rngs: nnx.Rngs | None = None
    ) -> Iterator[Array]:
        """The outputs of the embedding and of each block. It advances the cache in place."""
        raise NotImplementedError

    def ends(self) -> tuple[Callable[[Array], Array], nnx.Linear | nnx.Embed]:
        """The last norm, and the layer whose matrix then gives the logits."""
        raise NotImplementedError

    def new_cache(self) -> list[Any]:
        """What each block keeps of earlier tokens, before there are any."""
        raise NotImplementedError

    def run_block(self, block: Any, inputs: tuple[Any, ...], cache: Any, rngs: nnx.Rngs | None) -> Any:
        """Each block draws from a key of its own, so that a second pass repeats its masks."""

        def run(inputs: tuple[Any, ...], key: Array | None) -> Any:
            whole = block
            if self.gathers_blocks:
                graph, state = nnx.split(block)
                whole = nnx.merge(graph, nnx.map_state(lambda _, one: gathered(one), state))
            return whole(*inputs, cache, None if key is None else nnx.Rngs(key))

        key = None if rngs is None else rngs()
        if self.checkpoints_blocks and cache is None:
            return jax.checkpoint(run)(inputs, key)
        return (jax.checkpoint(run, policy=_keeps) if self.gathers_blocks else run)(inputs, key)

    def head_matrix(self) -> Array:
        """As [ids, width]."""
        head = self.ends()[1]
        return head.embedding[...] if isinstance(head, nnx.Embed) else head.kernel[...].T

    def logits_of(self, state: Array) -> Array:
        x = self.ends()[0](state).reshape(-1, state.shape[-1]).astype(self.dtype)
        return (x @ self.head_matrix().astype(self.dtype).T).reshape(*state.shape[:-1], -1)
