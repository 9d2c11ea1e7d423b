"""The order of the training rows in an epoch. It follows from the seed and the epoch alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import shuffled_rows
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments.dataset import Indices
from unified_trainer_lightning.experiments.sections import BaseTrainer


def check_sampling(trainer: BaseTrainer, classes: int) -> None:
    if not classes:
        raise trainer.refuse("sample_m_per_class", "needs classes, but the task is a regression. Remove it.")
    least = trainer.m_per_class * classes
    if (trainer.samples_per_epoch or 0) < least:
        raise trainer.refuse("samples_per_epoch", f"is below one round of all classes. Give {least} or more.")


def epoch_order(y: NDArray[Any], trainer: BaseTrainer, epoch: int) -> Indices:
    """Return all rows, shuffled. Sampling takes rounds of m rows of each class, so that rare ones repeat."""
    if not trainer.sample_m_per_class:
        return shuffled_rows(np.arange(len(y)), len(y), trainer.seed, epoch)
    assert trainer.samples_per_epoch is not None
    classes, m = np.unique(y), trainer.m_per_class
    rounds = -(-trainer.samples_per_epoch // (m * len(classes)))
    samples = np.empty((rounds, len(classes), m), np.intp)
    for index, label in enumerate(classes):
        rows = np.flatnonzero(y == label)
        seed = derive_seed(trainer.seed, "class", index)
        shuffled = shuffled_rows(np.arange(rounds * m) % len(rows), len(rows), seed, epoch)
        samples[:, index] = rows[shuffled].reshape(-1, m)
    count = rounds * len(classes)
    keys = shuffled_rows(np.arange(count), count, derive_seed(trainer.seed, "classes"), epoch)
    order = keys.reshape(rounds, -1).argsort(1)
    return np.take_along_axis(samples, order[..., None], 1).ravel()[: trainer.samples_per_epoch]


def class_weights(y: NDArray[Any], classes: int) -> NDArray[np.float64]:
    """Return the inverse of each class's frequency."""
    return len(y) / np.bincount(y, minlength=classes)
