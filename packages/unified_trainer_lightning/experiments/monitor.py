"""Loads the metrics that a config names, and finds the one that picks epochs and trials."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from unified_trainer.loop.best import Best, direction_of
from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer_lightning.experiments import log
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.fingerprint import Fingerprints
from unified_trainer_lightning.experiments.folds import ALL, FoldIndices
from unified_trainer_lightning.experiments.metrics import (
    CLASSIFICATION,
    REGRESSION,
    WeightedMetrics,
    rows_by_regime,
)
from unified_trainer_lightning.experiments.predictions import Scores, one_hot
from unified_trainer_lightning.experiments.sections import TrainerDL

_FALLBACK = "balanced_accuracy"


def initial_best(monitor: str, custom: Sequence[CustomMetric]) -> Best:
    """Return the start of a search for the best value of `<metric>/val_<regime>`."""
    name = monitor.partition("/")[0]
    directions = (metric.greater_is_better for metric in custom if metric.name == name)
    return Best.of(monitor, next(directions, direction_of(name)))


class MetricSelection:
    """The custom metrics, and the `monitor`: the key of the metric that picks epochs and trials."""

    def __init__(self, config: ExperimentConfig, dataset: TabularData, code: Fingerprints) -> None:
        self._dataset = dataset
        self._built_in = CLASSIFICATION if dataset.classes else REGRESSION
        trainer = config.trainer if isinstance(config.trainer, TrainerDL) else TrainerDL()
        self._is_monitor_given = bool(trainer.monitor)
        best_score = "balanced_accuracy" if dataset.classes else "rmse"
        default = "loss" if trainer.optimize_for_loss else best_score
        reference, _, rows = (trainer.monitor or default).partition("/")
        self._name = _metric_name(reference)
        self.monitor = f"{self._name}/{rows or f'val_{ALL}'}"
        references = dict.fromkeys(config.metrics, "`metrics`")
        if reference and reference not in map(_metric_name, references):
            references.setdefault(reference, "`trainer.monitor`")
        self.custom = self._load(references)
        self._monitored = [metric for metric in self.custom if metric.name == self._name]
        self.monitor_code = "".join(code.digest(metric.function) for metric in self._monitored)
        """A digest of the monitor's code, if that is the user's."""

    def _load(self, references: Mapping[str, str]) -> list[CustomMetric]:
        """Return the metrics that are not built in. Each reference comes with the field that holds it."""
        metrics: dict[str, CustomMetric] = {}
        for reference, field in references.items():
            if reference in (*CLASSIFICATION, *REGRESSION):
                check_choice(field, reference, self._built_in)
                continue
            if (name := _metric_name(reference)) in metrics:
                raise InputError(f"{field} has two metrics called `{name}`. Rename one of them.")
            try:
                metrics[name] = CustomMetric(name, reference, self._dataset.classes)
            except InputError as error:
                raise InputError(f"In {field}, {error}") from None
        return list(metrics.values())

    def check(self, folds: Sequence[FoldIndices]) -> None:
        """Try each metric on made-up scores, and find the monitor, so that none fails after the training."""
        for metric in self.custom:
            try:
                metric.compute(*_fake_predictions(self._dataset, ["probabilities"]))
            except ArithmeticError:
                continue  # The real predictions may still define it.
            except (ValueError, TypeError, AttributeError, IndexError) as error:
                problem = f"The metric `{metric.reference}` fails on a {self._dataset.task}"
                fix = "Name one for this task. A function takes `(y_true, y_pred)` and returns one number."
                raise InputError(f"{problem}: {str(error).rstrip('.')}. {fix}") from None
        names = [*self._built_in, *(metric.name for metric in self.custom)]
        for fold in folds:
            regimes = rows_by_regime(fold.regimes[fold.val])
            keys = [f"{name}/val_{regime}" for regime in regimes for name in names]
            check_choice("`trainer.monitor`", self.monitor, keys)
        for metric in self._monitored:
            direction = "highest" if metric.greater_is_better else "lowest"
            log.info("The %s `%s` counts as the best.", direction, metric.name)

    def monitor_for_model(self, label: str, outputs: Sequence[Collection[str]]) -> str:
        """Return the monitor of a model whose trials each give these `outputs` beside their predictions."""
        dataset = self._dataset
        lacking = {tuple(kinds) for kinds in outputs if dataset.classes and "probabilities" not in kinds}
        probes = (WeightedMetrics(*_fake_predictions(dataset, kinds), self.custom) for kinds in lacking)
        if not any(math.isnan(probe.unweighted()[self._name]) for probe in probes):
            return self.monitor
        if len(outputs) > 1:
            if self._is_monitor_given:
                raise InputError(
                    f"`trainer.monitor` is `{self._name}`, which `{label}` cannot give, as it has no "
                    "probabilities. Monitor another metric, or remove its `search`."
                )
            log.warning("`%s` gives no probabilities, so `%s` chooses among its trials.", label, _FALLBACK)
        return f"{_FALLBACK}/val_{ALL}"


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
