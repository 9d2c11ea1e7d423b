"""What the engine needs of a built-in language model, and the layers that all of them use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models.lora import LoraConfig
from unified_trainer_mlx.frozen import frozen_product


class Dropout(nn.Module):
    """It can be given its key, since `mx.checkpoint` would draw other masks in its second pass."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def __call__(self, x: mx.array) -> mx.array:
        if not (self.rate and self.training):
            return x
        return x * mx.random.bernoulli(1 - self.rate, x.shape, key=self._next_key()) / (1 - self.rate)

    def draw_from(self, key: mx.array | None) -> None:
        vars(self)["key"] = key  # An attribute would count as a parameter.

    def _next_key(self) -> mx.array | None:
        if (key := vars(self).get("key")) is not None:
            key, following = mx.random.split(key)
            self.draw_from(following)
        return key


class Linear(nn.Linear):
    """Computes in `dtype`, however its weights are kept."""

    is_frozen = False

    def __init__(self, inputs: int, outputs: int, dtype: mx.Dtype, *, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.dtype = dtype

    def adapt(self, lora: LoraConfig) -> None:
        outputs, inputs = self.weight.shape
        self.scale, self.lora_dropout = lora.scale, Dropout(lora.dropout)
        self.lora_A = Linear(inputs, lora.rank, self.dtype, bias=False)
        self.lora_B = Linear(lora.rank, outputs, self.dtype, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(self.dtype)
        y = frozen_product(x, self.weight) if self.is_frozen else x @ self.weight.astype(self.dtype).T
        if "lora_A" in self:
            y = y + self.lora_B(self.lora_A(self.lora_dropout(x)) * self.scale)
        return y + self.bias.astype(self.dtype) if "bias" in self else y


class Embedding(nn.Embedding):
    def __call__(self, x: mx.array) -> mx.array:
        """In fp32, however the table is kept."""
        return super().__call__(x).astype(mx.float32)


class LanguageModel(nn.Module):
    dtype: mx.Dtype
    """What its linear layers compute in."""
    checkpoints_blocks = False

    def states(self, batch: Mapping[str, mx.array], cache: Sequence[Any] | None = None) -> Iterator[mx.array]:
        """The outputs of the embedding and of each block. It advances the cache in place."""
        raise NotImplementedError

    def ends(self) -> tuple[Callable[[mx.array], mx.array], mx.array]:
        """The last norm, and the matrix that then gives the logits."""
        raise NotImplementedError

    def new_cache(self) -> list[Any]:
        """What each block keeps of earlier tokens, before there are any."""
        raise NotImplementedError

    def run_block(self, block: nn.Module, inputs: tuple[Any, ...], *fixed: Any) -> Any:
        """`inputs` may have gradients. Each block draws from a key of its own, so that a second pass repeats
        its masks."""
        layers = [one for one in block.modules() if isinstance(one, Dropout) and one.rate and one.training]
        keys: Any = mx.random.randint(0, 2**31 - 1, (len(layers), 2)).astype(mx.uint32) if layers else []

        def run(*given: mx.array) -> Any:
            # Iterating over the keys would split them, on which `mx.compile` fails under a checkpoint.
            for index, layer in enumerate(layers):
                layer.draw_from(keys[index])
            return block(*given, *inputs[len(given) :], *fixed)

        arrays = [one for one in inputs if one is not None]
        if not self.checkpoints_blocks:
            return run(*arrays)
        lent = block.parameters()

        def run_with(trained: dict[str, Any], *given: mx.array) -> Any:
            """By the second pass, the engine has taken its tensors back, the frozen ones too."""
            block.update(lent).update(trained)
            return run(*given)

        return mx.checkpoint(run_with)(block.trainable_parameters(), *arrays)

    def logits_of(self, state: mx.array) -> mx.array:
        norm, matrix = self.ends()
        return norm(state).astype(self.dtype) @ matrix.astype(self.dtype).T
