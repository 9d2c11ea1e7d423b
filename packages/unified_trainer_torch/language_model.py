"""What the engine needs of a built-in language model."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn


class LanguageModel(nn.Module):
    def stages(self, batch: Mapping[str, Tensor], cache: Sequence[Any] | None = None) -> Iterator[Tensor]:
        """The outputs of the embedding and of each block, then the logits. It advances the cache in place."""
        raise NotImplementedError

    def new_cache(self) -> list[Any]:
        """What each block keeps of earlier tokens, before there are any."""
        raise NotImplementedError

    def forward(self, batch: Mapping[str, Tensor], cache: Sequence[Any] | None = None) -> Tensor:
        return deque(self.stages(batch, cache), maxlen=1).pop()
