"""Which metrics an experiment reports, and which of them chooses epochs and trials."""

import logging
import math
from collections.abc import Collection, Sequence

import numpy as np

from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.folds import ALL, Split
from unified_trainer_lightning.experiments.metrics import CLASSIFICATION, REGRESSION, Scorer, rows_by_regime
from unified_trainer_lightning.experiments.own_metrics import OwnMetric
from unified_trainer_lightning.experiments.scores import Scores, one_hot
from unified_trainer_lightning.experiments.study import Study
from unified_trainer_lightning.experiments.trainers import BaseTrainer, TrainerDL

log = logging.getLogger("unified_trainer.experiments")

_WITHOUT_A_LOSS = f"balanced_accuracy/val_{ALL}"


def own_metrics_of(config: ExperimentConfig, study: Study) -> list[OwnMetric]:
    """Return those of `metrics` and of the monitor that are not built in."""
    references = dict.fromkeys(config.metrics, "`metrics`")
    if (monitor := _reference(config.trainer)) and monitor not in map(_name, references):
        references.setdefault(monitor, "`trainer.monitor`")
    found: dict[str, OwnMetric] = {}
    for reference, field in references.items():
        built_in = CLASSIFICATION if study.classes else REGRESSION
        if reference in (*CLASSIFICATION, *REGRESSION):
            check_choice(field, reference, built_in)
            continue
        if (name := _name(reference)) in found:
            raise InputError(f"{field} has two metrics called `{name}`. Rename one of them.")
        try:
            found[name] = OwnMetric(name, reference, study.classes)
        except InputError as error:
            raise InputError(f"In {field}, {error}") from None
    return list(found.values())


def check_metrics(own: Sequence[OwnMetric], study: Study) -> None:
    """Try each on made-up scores, so that none fails after the training."""
    for metric in own:
        try:
            metric.compute(*_made_up(study, ["probabilities"]))
        except ArithmeticError:
            continue  # The real predictions may still define it.
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"The metric `{metric.reference}` fails on a {study.task}: {str(error).rstrip('.')}. Name "
                "one for this task. A function takes `(y_true, y_pred)` and returns one number."
            ) from None


def monitor_of(trainer: BaseTrainer, *, is_regression: bool) -> str:
    """Return the key of the metric that picks epochs and trials."""
    if not isinstance(trainer, TrainerDL) or (trainer.optimize_for_loss and not trainer.monitor):
        return f"loss/val_{ALL}"
    reference, _, rows = (trainer.monitor or ("rmse" if is_regression else "balanced_accuracy")).partition(
        "/"
    )
    return f"{_name(reference)}/{rows or f'val_{ALL}'}"


def check_monitor(monitor: str, study: Study, splits: Sequence[Split], own: Sequence[OwnMetric]) -> None:
    names = [*(CLASSIFICATION if study.classes else REGRESSION), *(metric.name for metric in own)]
    for split in splits:
        regimes = rows_by_regime(split.regimes[split.val])
        check_choice("`trainer.monitor`", monitor, [f"{name}/val_{one}" for one in regimes for name in names])
    for metric in own:
        if monitor.startswith(f"{metric.name}/"):
            log.info(
                "The %s `%s` counts as the best.",
                "highest" if metric.greater_is_better else "lowest",
                metric.name,
            )


def monitor_for(
    label: str,
    outputs: Sequence[Collection[str]],
    trainer: BaseTrainer,
    study: Study,
    own: Sequence[OwnMetric],
) -> str:
    """Return the monitor of a model whose trials each give these `outputs` beside their predictions."""
    monitor = monitor_of(trainer, is_regression=not study.classes)
    name = monitor.partition("/")[0]
    lacking = {tuple(kinds) for kinds in outputs if study.classes and "probabilities" not in kinds}
    if not any(math.isnan(Scorer(*_made_up(study, kinds), own).plain()[name]) for kinds in lacking):
        return monitor
    if len(outputs) > 1:
        if _reference(trainer):
            raise InputError(
                f"`trainer.monitor` is `{name}`, which `{label}` cannot give, as it has no probabilities. "
                "Monitor another metric, or remove its `search`."
            )
        log.warning("`%s` gives no probabilities, so `balanced_accuracy` chooses among its trials.", label)
    return _WITHOUT_A_LOSS


def _reference(trainer: BaseTrainer) -> str:
    """Return the metric that `trainer.monitor` names, or an empty text."""
    return (trainer.monitor or "").partition("/")[0] if isinstance(trainer, TrainerDL) else ""


def _name(reference: str) -> str:
    """Return a metric's name in the results. A function keeps its module if it is named like one of ours."""
    name = reference.rpartition(":")[2]
    return reference if name in (*CLASSIFICATION, *REGRESSION) else name


def _made_up(study: Study, outputs: Collection[str]) -> tuple[np.ndarray, Scores]:
    """Return some targets, and scores for them that are right in about half of the rows."""
    if not (count := len(study.classes)):
        y = study.y[:: math.ceil(len(study.y) / 100)]
        return y, Scores((y + np.roll(y, 1)) / 2)
    y = np.tile(np.arange(count), 3)
    predictions = one_hot((y + (np.arange(len(y)) >= 2 * count)) % count, count)
    values = (predictions + 1) / (count + 1)
    return y, Scores(predictions, **dict.fromkeys(outputs, values))
