"""The choices in an experiment's configs. Each is taken by its name or by its value."""

from enum import StrEnum
from typing import Self


class _Choice(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(str(value).upper())


class Precision(_Choice):
    THIRTY_TWO_TRUE = "32-true"
    SIXTEEN_MIXED = "16-mixed"
    BF16_MIXED = "bf16-mixed"
    BF16_TRUE = "bf16-true"


class MatmulPrecisionLevel(_Choice):
    HIGHEST = "highest"
    HIGH = "high"
    MEDIUM = "medium"


class Accelerators(_Choice):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"
    MPS = "mps"


class RunModes(_Choice):
    TRAIN = "train"
    DEBUG = "debug"
    FAST_DEV_RUN = "fast_dev_run"
    TEST = "test"


class ConfigName(_Choice):
    DATA = "data"
    MODEL = "model"
    TRAINER = "trainer"


class TaskTypes(_Choice):
    BINARY_CLASSIFICATION = "binary_classification"
    MULTICLASS_CLASSIFICATION = "multiclass_classification"
    REGRESSION = "regression"
    BINARY = BINARY_CLASSIFICATION
    MULTICLASS = MULTICLASS_CLASSIFICATION


class Scaler(_Choice):
    MIN_MAX_SCALER = "min_max"
    ROBUST_SCALER = "robust"
    STANDARD_SCALER = "standard"


class NormalizationModes(_Choice):
    ALL = "all"
    TRIAL = "trial"
    NONE = "none"


class SetNames(_Choice):
    """The splits, and the regimes of the group columns `subject` and `item`. Others give other names."""

    TRAIN = "train"
    VAL = "val"
    TEST = "test"
    UNSEEN_SUBJECT_SEEN_ITEM = "unseen_subject_seen_item"
    SEEN_SUBJECT_UNSEEN_ITEM = "seen_subject_unseen_item"
    UNSEEN_SUBJECT_UNSEEN_ITEM = "unseen_subject_unseen_item"
