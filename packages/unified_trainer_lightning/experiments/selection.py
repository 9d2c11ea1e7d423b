"""Which metrics an experiment reports, and which of them chooses epochs and trials."""

import logging
import math
from collections.abc import Collection, Sequence

import numpy as np

from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.folds import ALL, FoldIndices
from unified_trainer_lightning.experiments.metrics import (
    CLASSIFICATION,
    REGRESSION,
    WeightedMetrics,
    rows_by_regime,
)
from unified_trainer_lightning.experiments.scores import Scores, one_hot
from unified_trainer_lightning.experiments.trainers import BaseTrainer, TrainerDL

log = logging.getLogger("unified_trainer.experiments")

_FALLBACK_MONITOR = f"balanced_accuracy/val_{ALL}"


def load_custom_metrics(config: ExperimentConfig, dataset: TabularData) -> list[CustomMetric]:
    """Return the metrics in `metrics` and `trainer.monitor` that are not built in."""
    references = dict.fromkeys(config.metrics, "`metrics`")
    monitor = _monitor_reference(config.trainer)
    if monitor and monitor not in map(_metric_name, references):
        references.setdefault(monitor, "`trainer.monitor`")
    metrics: dict[str, CustomMetric] = {}
    for reference, field in references.items():
        built_in = CLASSIFICATION if dataset.classes else REGRESSION
        if reference in (*CLASSIFICATION, *REGRESSION):
            check_choice(field, reference, built_in)
            continue
        if (name := _metric_name(reference)) in metrics:
            raise InputError(f"{field} has two metrics called `{name}`. Rename one of them.")
        try:
            metrics[name] = CustomMetric(name, reference, dataset.classes)
        except InputError as error:
            raise InputError(f"In {field}, {error}") from None
    return list(metrics.values())


def check_metrics(custom: Sequence[CustomMetric], dataset: TabularData) -> None:
    """Try each metric on made-up scores, so that none fails after the training."""
    for metric in custom:
        try:
            metric.compute(*_fake_predictions(dataset, ["probabilities"]))
        except ArithmeticError:
            continue  # The real predictions may still define it.
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"The metric `{metric.reference}` fails on a {dataset.task}: {str(error).rstrip('.')}. Name "
                "one for this task. A function takes `(y_true, y_pred)` and returns one number."
            ) from None


def monitor_key(trainer: BaseTrainer, *, is_regression: bool) -> str:
    """Return the key of the metric that picks epochs and trials."""
    if not isinstance(trainer, TrainerDL) or (trainer.optimize_for_loss and not trainer.monitor):
        return f"loss/val_{ALL}"
    default = "rmse" if is_regression else "balanced_accuracy"
    reference, _, rows = (trainer.monitor or default).partition("/")
    return f"{_metric_name(reference)}/{rows or f'val_{ALL}'}"


def check_monitor(
    monitor: str, dataset: TabularData, folds: Sequence[FoldIndices], custom: Sequence[CustomMetric]
) -> None:
    names = [*(CLASSIFICATION if dataset.classes else REGRESSION), *(metric.name for metric in custom)]
    for fold in folds:
        regimes = rows_by_regime(fold.regimes[fold.val])
        keys = [f"{name}/val_{regime}" for regime in regimes for name in names]
        check_choice("`trainer.monitor`", monitor, keys)
    for metric in custom:
        if monitor.startswith(f"{metric.name}/"):
            direction = "highest" if metric.greater_is_better else "lowest"
            log.info("The %s `%s` counts as the best.", direction, metric.name)


def monitor_for_model(
    label: str,
    outputs: Sequence[Collection[str]],
    trainer: BaseTrainer,
    dataset: TabularData,
    custom: Sequence[CustomMetric],
) -> str:
    """Return the monitor of a model whose trials each give these `outputs` beside their predictions."""
    monitor = monitor_key(trainer, is_regression=not dataset.classes)
    name = monitor.partition("/")[0]
    lacking = {tuple(kinds) for kinds in outputs if dataset.classes and "probabilities" not in kinds}
    probes = (WeightedMetrics(*_fake_predictions(dataset, kinds), custom) for kinds in lacking)
    if not any(math.isnan(probe.unweighted()[name]) for probe in probes):
        return monitor
    if len(outputs) > 1:
        if _monitor_reference(trainer):
            raise InputError(
                f"`trainer.monitor` is `{name}`, which `{label}` cannot give, as it has no probabilities. "
                "Monitor another metric, or remove its `search`."
            )
        log.warning("`%s` gives no probabilities, so `balanced_accuracy` chooses among its trials.", label)
    return _FALLBACK_MONITOR


def _monitor_reference(trainer: BaseTrainer) -> str:
    """Return the metric that `trainer.monitor` names, or an empty text."""
    return (trainer.monitor or "").partition("/")[0] if isinstance(trainer, TrainerDL) else ""


def _metric_name(reference: str) -> str:
    """Return a metric's name in the results. A function keeps its module if it is named like one of ours."""
    name = reference.rpartition(":")[2]
    return reference if name in (*CLASSIFICATION, *REGRESSION) else name


def _fake_predictions(dataset: TabularData, outputs: Collection[str]) -> tuple[np.ndarray, Scores]:
    """Return some targets, and scores for them that are right in about half of the rows."""
    count = len(dataset.classes)
    if not count:
        y = dataset.y[:: math.ceil(len(dataset.y) / 100)]
        return y, Scores((y + np.roll(y, 1)) / 2)
    y = np.tile(np.arange(count), 3)
    predictions = one_hot((y + (np.arange(len(y)) >= 2 * count)) % count, count)
    values = (predictions + 1) / (count + 1)
    return y, Scores(predictions, **dict.fromkeys(outputs, values))
