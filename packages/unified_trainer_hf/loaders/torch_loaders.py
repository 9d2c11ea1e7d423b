"""Puts NumPy batches into a `DataLoader`. Only this module needs torch."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from unified_trainer_hf.loaders.feed import Feed
from unified_trainer_hf.loaders.layouts import Batches
from unified_trainer_hf.loaders.windows import Arrays


class _Stream(IterableDataset[Arrays]):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __iter__(self) -> Iterator[Arrays]:
        return iter(self.feed)

    @property
    def counts(self) -> Mapping[str, int]:
        return self.feed.counts


class TrainLoader(DataLoader[Arrays]):
    """The feed has workers of its own, so its state is in this process, and is that of the last batch."""

    dataset: _Stream

    def shard(self, rank: int, world_size: int) -> Self:
        self.dataset.feed.shard(rank, world_size)
        return self

    def state_dict(self) -> dict[str, Any]:
        return self.dataset.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.feed.load_state_dict(state)


def loader_of(batches: Feed | Batches) -> DataLoader[Arrays]:
    # With a generator of its own, starting an iteration leaves torch's random state alone.
    if isinstance(batches, Feed):
        return TrainLoader(_Stream(batches), batch_size=None, generator=torch.Generator())
    return DataLoader(batches, batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]
