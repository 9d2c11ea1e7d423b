"""What the engine needs of a built-in language model."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from unified_trainer_torch.frozen import FrozenEmbedding, project


def _call(block: nn.Module, *arguments: Any) -> Any:
    """`torch.compile` cannot trace `operator.call`."""
    return block(*arguments)


class LanguageModel(nn.Module):
    run_block: Callable[..., Any] = staticmethod(_call)
    """The engine may put activation checkpointing here."""
    is_compiled = False
    """Its blocks then want the same shapes each time."""

    def states(self, batch: Mapping[str, Tensor], cache: Sequence[Any] | None = None) -> Iterator[Tensor]:
        """The outputs of the embedding and of each block. It advances the cache in place."""
        raise NotImplementedError

    def ends(self) -> tuple[nn.Module, nn.Module]:
        """The last norm, and the layer whose matrix then gives the logits."""
        raise NotImplementedError

    def new_cache(self) -> list[Any]:
        """What each block keeps of earlier tokens, before there are any."""
        raise NotImplementedError

    def last_state(self, batch: Mapping[str, Tensor], cache: Sequence[Any] | None = None) -> Tensor:
        return deque(self.states(batch, cache), maxlen=1).pop()

    def logits_of(self, state: Tensor) -> Tensor:
        norm, head = self.ends()
        is_embedding = isinstance(head, nn.Embedding | FrozenEmbedding)
        return project(norm(state), head) if is_embedding else head(norm(state))

    def forward(self, batch: Mapping[str, Tensor], cache: Sequence[Any] | None = None) -> Tensor:
        return self.logits_of(self.last_state(batch, cache))
