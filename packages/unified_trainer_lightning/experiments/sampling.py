"""The order of the training rows in an epoch. It follows from the seed and the epoch alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import shuffled_rows
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments.study import Rows
from unified_trainer_lightning.experiments.trainers import BaseTrainer


def epoch_order(y: NDArray[Any], trainer: BaseTrainer, epoch: int) -> Rows:
    """All rows, shuffled. With sampling, rounds of m rows of each class, so that rare ones repeat."""
    if not trainer.sample_m_per_class:
        return shuffled_rows(np.arange(len(y)), len(y), trainer.seed, epoch)
    assert trainer.samples_per_epoch is not None
    classes, each = np.unique(y), trainer.m_per_class
    rounds = -(-trainer.samples_per_epoch // (each * len(classes)))
    taken = np.empty((rounds, len(classes), each), np.intp)
    for at, label in enumerate(classes):
        own, seed = np.flatnonzero(y == label), derive_seed(trainer.seed, "class", at)
        taken[:, at] = own[shuffled_rows(np.arange(rounds * each) % len(own), len(own), seed, epoch)].reshape(
            -1, each
        )
    count = rounds * len(classes)
    keys = shuffled_rows(np.arange(count), count, derive_seed(trainer.seed, "classes"), epoch)
    order = keys.reshape(rounds, -1).argsort(1)
    return np.take_along_axis(taken, order[..., None], 1).ravel()[: trainer.samples_per_epoch]


def class_weights(y: NDArray[Any], classes: int) -> NDArray[np.float64]:
    """N / n for each class."""
    return len(y) / np.bincount(y, minlength=classes)
