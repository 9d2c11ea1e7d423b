"""The batches of a fold."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer, seed_everything
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from unified_trainer.data.order import Position
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments.sections import BaseTrainer
from unified_trainer_lightning.experiments.trial import Subset


class Batches:
    """The sampler of this rank's rows in each training batch. `weights` are the loss's class weights."""

    epoch = skip = rank = 0
    ranks = 1

    def __init__(self, train: Subset, trainer: BaseTrainer, size: int, weights: Any = None) -> None:
        self._weights = weights and np.array(weights)
        self._train, self._trainer, self._size = train, trainer, size
        self._order: tuple[int, NDArray[Any]] = (-1, np.empty(0))

    def __len__(self) -> int:
        return -(-(self._trainer.samples_per_epoch or len(self._train)) // self._size)

    def __iter__(self) -> Iterator[list[int]]:
        for index in range(self.skip, len(self)):
            rows = self.rows(index, index + 1)
            yield (rows[self.rank :: self.ranks] if self.rank < len(rows) else rows[:1]).tolist()

    def rows(self, start: int, end: int) -> NDArray[Any]:
        """Return the rows of these batches, over all ranks."""
        if self._order[0] != self.epoch:
            self._order = self.epoch, self._train.epoch_order(self._trainer, self.epoch)
        return self._order[1][start * self._size : end * self._size]

    def correction(self, index: int, per_step: int) -> float:
        """Return the factor that weighs a batch by its rows. Lightning weighs all batches of a step alike."""
        first = index - index % per_step
        local = self.rows(index, index + 1)[self.rank :: self.ranks]
        in_step = self.rows(first, first + per_step)
        if self._weights is None:
            fraction = len(local) / len(in_step)
        else:
            y = self._train.y
            fraction = self._weights[y[local]].sum() / self._weights[y[in_step]].sum()
        return float(fraction * per_step * self.ranks)


@dataclass(frozen=True)
class Fold:
    """The data with which a `LightningDataModule` is built. For new rows, only `test` has any."""

    train: Subset
    val: Subset
    test: Subset
    batch_size: int
    num_workers: int
    _batches: Batches

    def loader(self, dataset: Dataset[Any], *, train: bool = False, **options: Any) -> DataLoader[Any]:
        """Return a loader of a data set with one item a row. For training, it shuffles or samples."""
        workers = self.num_workers
        options = {"num_workers": workers, "persistent_workers": train and workers > 0} | options
        if not train:
            return DataLoader(dataset, self.batch_size, **options)
        if isinstance(dataset, Sized) and len(dataset) != len(self.train):
            problem = f"The training data set has {len(dataset)} items, for {len(self.train)} rows"
            raise InputError(f"{problem}. Give one a row.")
        return DataLoader(dataset, batch_sampler=self._batches, **options)


class _Rows(Dataset[Any]):
    def __init__(self, subset: Subset) -> None:
        self._x = subset.x
        self._y = subset.y.astype(np.float32) if subset.y.dtype.kind == "f" else subset.y

    def __len__(self) -> int:
        return len(self._y)

    def __getitems__(self, rows: list[int]) -> list[torch.Tensor]:
        indices = np.array(rows)
        return [torch.from_numpy(self._x[indices]), torch.from_numpy(self._y[indices])]


class TableDataModule(LightningDataModule):
    """Batches of features and targets."""

    def __init__(self, fold: Fold) -> None:
        super().__init__()
        self._fold = fold

    def train_dataloader(self) -> DataLoader[Any]:
        return self._fold.loader(_Rows(self._fold.train), train=True, collate_fn=list)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._fold.loader(_Rows(self._fold.val), collate_fn=list)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._fold.loader(_Rows(self._fold.test), collate_fn=list)


class Resumable:
    """A training loader whose epochs follow from the seed, and whose first may start part-way."""

    def __init__(
        self, loader: Iterable[Any], batches: Batches, trainer: Trainer, config: BaseTrainer, start: Position
    ) -> None:
        self._loader, self._batches, self._trainer = loader, batches, trainer
        self._seed, self._start = config.seed, start
        self.is_ours = getattr(loader, "batch_sampler", None) is batches
        if not self.is_ours and (config.sample_m_per_class or trainer.world_size > 1):
            field = "sample_m_per_class" if config.sample_m_per_class else "devices"
            problem = "needs a training loader from `fold.loader(dataset, train=True)`. Return one."
            raise config.refuse(field, problem)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]  # Lightning takes a `TypeError` for no length.

    def __iter__(self) -> Iterator[Any]:
        trainer, batches, epoch = self._trainer, self._batches, self._trainer.current_epoch
        seed_everything(derive_seed(self._seed, "epoch", epoch) >> 32, workers=True, verbose=False)
        skip = self._start.row if epoch == self._start.epoch else 0
        batches.epoch, batches.skip = epoch, skip
        batches.rank, batches.ranks = trainer.global_rank, trainer.world_size
        items = iter(self._loader)
        for index in itertools.count(skip if self.is_ours else 0):
            torch.default_generator.manual_seed(derive_seed(self._seed, "batch", epoch, index, batches.rank))
            try:
                item = next(items)
            except StopIteration:
                return
            if index >= skip:
                yield item
