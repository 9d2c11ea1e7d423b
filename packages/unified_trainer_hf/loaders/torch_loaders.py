"""Puts NumPy batches into a `DataLoader`. Only this module needs torch."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from unified_trainer_hf.loaders.batches import Arrays, ValidationBatches
from unified_trainer_hf.loaders.feed import ResumableBatches


class _BatchDataset(IterableDataset[Arrays]):
    def __init__(self, batches: ResumableBatches) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Arrays]:
        return iter(self.batches)

    @property
    def counts(self) -> Mapping[str, int]:
        return self.batches.counts


class TrainLoader(DataLoader[Arrays]):
    """A `DataLoader` that can be sharded and resumed. Its state is that of the last batch that it gave."""

    dataset: _BatchDataset

    def shard(self, rank: int, world_size: int) -> Self:
        self.dataset.batches.shard(rank, world_size)
        return self

    def state_dict(self) -> dict[str, Any]:
        return self.dataset.batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.batches.load_state_dict(state)


def to_dataloader(batches: ResumableBatches | ValidationBatches) -> DataLoader[Arrays]:
    # With a separate generator, starting an iteration leaves torch's random state alone.
    if isinstance(batches, ResumableBatches):
        return TrainLoader(_BatchDataset(batches), batch_size=None, generator=torch.Generator())
    return DataLoader(batches, batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]
