"""scikit-learn's estimators, and any that follow its interface."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from unified_trainer.engine.port import import_function
from unified_trainer.errors import InputError, install_command, suggest
from unified_trainer_lightning.experiments.metrics import Floats, named_metrics
from unified_trainer_lightning.experiments.model_config import CLASSICAL, ModelML
from unified_trainer_lightning.experiments.sampling import class_weights, epoch_order
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.stored import ESTIMATOR, load_fitted, save_fitted
from unified_trainer_lightning.experiments.task import Fit, Part, Predictor, Task

log = logging.getLogger("unified_trainer.experiments")


def check(trial: Trial, classes: Sequence[str], datamodule: str | None) -> list[str]:
    """Refuses what cannot work, and returns any warnings."""
    pipeline = _build(trial, classes)
    if not (classes and trial.model.use_class_weighted_loss):
        return []
    if not _takes_weights(pipeline):
        return ["takes no sample weights, so its classes are not weighted"]
    settings = pipeline.steps[-1][1].get_params()
    for name in filter(settings.get, ("class_weight", "scale_pos_weight")):
        return [f"has `{name}` and `use_class_weighted_loss`, which both weigh classes. Turn one off"]
    return []


def fit(task: Task) -> Fit:
    model, trainer, train = task.trial.model, task.trial.trainer, task.train
    pipeline, weights = _build(task.trial, task.classes), {}
    rows = epoch_order(train.y, trainer, 0) if trainer.sample_m_per_class else slice(None)
    if task.classes and model.use_class_weighted_loss and _takes_weights(pipeline):
        balanced = class_weights(train.y, len(task.classes)) / len(task.classes)
        weights = {f"{pipeline.steps[-1][0]}__sample_weight": balanced[train.y[rows]]}
    with _naming(model.label):
        pipeline.fit(train.x[rows], train.y[rows], **weights)
        predictor = partial(_scores, pipeline, len(task.classes))
        metrics = named_metrics("val", task.val.y, predictor(task.val), task.regimes) if len(task.val) else {}
        save_fitted(task.folder / ESTIMATOR, pipeline)
    with task.logs.open(task.folder) as logger:
        logger.log({"step": 0, **metrics})
    return Fit(predictor, metrics, {})


def load(folder: Path, record: Mapping[str, Any], classes: Sequence[str], *, trust_code: bool) -> Predictor:
    return partial(_scores, load_fitted(folder / ESTIMATOR, trust_code=trust_code), len(classes))


def _scores(pipeline: Pipeline, classes: int, part: Part) -> Floats:
    if not classes:
        return np.asarray(pipeline.predict(part.x), float).reshape(len(part))
    if not hasattr(pipeline, "predict_proba"):
        return np.eye(classes)[pipeline.predict(part.x).astype(int)]
    scores = np.asarray(pipeline.predict_proba(part.x), float)
    return scores / scores.sum(1, keepdims=True)


def _build(trial: Trial, classes: Sequence[str]) -> Pipeline:
    model = trial.model
    assert isinstance(model, ModelML)
    steps, defaults = model.pipeline or [("model", model.type)], dict[str, Any]()
    if model.type in CLASSICAL:
        classifier, regressor, defaults = CLASSICAL[model.type]
        if (path := classifier if classes else regressor) is None:
            other = "`logistic` is for classes" if classes else "`linear` is for a regression"
            raise InputError(f"The model `{model.type}` does not fit the task: {other}. Or set `data.task`.")
        if model.type == "xgboost" and find_spec("xgboost") is None:
            raise InputError(f"The model `xgboost` is not installed. Run {install_command('xgboost')}.")
        steps = [("model", path)]
    with _naming(model.label):
        pipeline = Pipeline([(name, _estimator(path)) for name, path in steps])
        prefix, known = "" if model.pipeline else "model__", pipeline.get_params()
        for name in model.params:
            if prefix + name not in known:
                own = [one.removeprefix(prefix) for one in known if "__" in one]
                raise InputError(f"`{name}` is none of its settings. {suggest(name, own + model.names())}")
        seeds = {name: trial.trainer.seed for name in known if name.endswith("__random_state")}
        pipeline.set_params(**seeds | {prefix + name: one for name, one in (defaults | model.params).items()})
        needed = "classifier" if classes else "regressor"
        if get_tags(pipeline).estimator_type not in (needed, None) or not hasattr(pipeline, "predict"):
            raise InputError(f"it is no {needed}. Name one, or set `data.task`.")
    return pipeline


def _estimator(path: str) -> Any:
    kind = import_function(":".join(path.rsplit(".", 1)), "type")
    if not (isinstance(kind, type) and hasattr(kind, "fit") and hasattr(kind, "get_params")):
        raise InputError(
            f"{path} is no estimator of scikit-learn's kind. For a module, write `module:Class`."
        )
    return kind()


def _takes_weights(pipeline: Pipeline) -> bool:
    return has_fit_parameter(pipeline.steps[-1][1], "sample_weight")


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """An estimator checks the values of its settings only as it fits."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"In the model `{label}`: {error}") from None
