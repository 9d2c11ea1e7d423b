"""scikit-learn's estimators, and any that follow its interface."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from unified_trainer.utils.errors import InputError, install_command, suggest
from unified_trainer.utils.user_code import import_function
from unified_trainer_lightning.experiments.predictions import Scores, one_hot
from unified_trainer_lightning.experiments.relations import (
    Relations,
    find_relations,
    restore_relations,
)
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.sections import CLASSICAL, ModelML
from unified_trainer_lightning.experiments.stored import ESTIMATOR, RELATIONS, load_fitted, save_fitted
from unified_trainer_lightning.experiments.trial import FitInputs, FitResult, Predictor, Subset, TargetScale

_DEFAULTS = {"logistic": {"max_iter": 1000}}
"""The settings in which a built-in model differs from its library's."""
_PREDICTS_ARGMAX = ("RandomForestClassifier", "XGBClassifier")
"""Estimators whose `predict` would only walk all trees a second time."""
_SCALE_FREE_LOSSES = ("squared_error", "absolute_error", "friedman_mse")
_SCALE_FREE_OBJECTIVES = ("reg:squarederror", "reg:absoluteerror", "reg:quantileerror")


def check(trial: Trial, classes: int, datamodule: str | None) -> list[str]:
    """Refuse what cannot work, and return any warnings."""
    pipeline = _build_pipeline(trial, classes)
    if not _wants_weights(trial, classes, pipeline):
        return []
    if not has_fit_parameter(pipeline[-1], "sample_weight"):
        return ["takes no sample weights, so its classes are not weighted"]
    for name in ("class_weight", "scale_pos_weight"):
        if pipeline[-1].get_params().get(name):
            return [f"has `{name}` and `use_class_weighted_loss`, which both weigh classes. Turn one off"]
    return []


def user_code(trial: Trial, datamodule: str | None) -> list[Any]:
    """Return the classes that the config names, and those settings that are objects."""
    model = trial.model
    assert isinstance(model, ModelML)
    paths = [] if model.type in CLASSICAL else [path for _, path in model.pipeline] or [model.type]
    objects = [value for value in model.params.values() if not isinstance(value, str | int | float | None)]
    with _as_input_error(model.label):
        return [*map(_estimator_class, paths), *objects]


def output_kinds(trial: Trial, classes: int) -> list[str]:
    """Return which field of `Scores` the model fills beside its predictions, if any."""
    return _outputs(_build_pipeline(trial, classes), classes)


def fit(inputs: FitInputs) -> FitResult:
    model, trainer = inputs.trial.model, inputs.trial.trainer
    train, classes = inputs.train, inputs.classes
    pipeline = _build_pipeline(inputs.trial, classes)
    rows = train.epoch_order(trainer, 0) if trainer.sample_m_per_class else slice(None)
    weights = {}
    if _wants_weights(inputs.trial, classes, pipeline) and has_fit_parameter(pipeline[-1], "sample_weight"):
        balanced = train.class_weights(classes) / classes
        weights = {f"{pipeline.steps[-1][0]}__sample_weight": balanced[train.y[rows]]}
    scale = TargetScale()
    if not classes and _standardises(inputs.trial):
        scale = TargetScale.fit(train.y)
        train = scale.standardise(train)
    x: Any = train.x[rows]
    relations = None
    if model.type == "linear":  # In float32, it takes the rounding errors of collinear columns for signal.
        x = x.astype(float)
        relations = find_relations(x)
        save_fitted(inputs.folder / RELATIONS, relations)
    with _as_input_error(model.label):
        pipeline.fit(x, train.y[rows], **weights)
        predictor = partial(_predict, pipeline, classes, scale, relations)
        scores = predictor(inputs.val) if len(inputs.val) else None
        save_fitted(inputs.folder / ESTIMATOR, pipeline)
    metrics = inputs.val_metrics(scores) if scores else {}
    inputs.logs.write_metrics(inputs.folder, metrics)
    return FitResult(predictor, metrics, {"target": scale, "has_relations": relations is not None})


def load(folder: Path, record: Mapping[str, Any], classes: int, *, trust_code: bool) -> Predictor:
    pipeline = load_fitted(folder / ESTIMATOR, trust_code=trust_code)
    relations = load_fitted(folder / RELATIONS, trust_code=False) if record.get("has_relations") else None
    return partial(_predict, pipeline, classes, TargetScale(*record.get("target", ())), relations)


def _predict(
    pipeline: Pipeline, classes: int, scale: TargetScale, relations: Relations | None, subset: Subset
) -> Scores:
    if not classes:
        x = restore_relations(subset.x.astype(float), relations) if relations else subset.x
        return Scores(scale.restore(np.asarray(pipeline.predict(x), float).reshape(len(subset))))
    outputs = _outputs(pipeline, classes)
    probabilities = decisions = None
    if "probabilities" in outputs:
        probabilities = np.asarray(pipeline.predict_proba(subset.x), float)
        probabilities = probabilities / probabilities.sum(1, keepdims=True)
        if type(pipeline[-1]).__name__ in _PREDICTS_ARGMAX:
            return Scores.from_outputs(probabilities)
    elif "decisions" in outputs:
        decisions = np.asarray(pipeline.decision_function(subset.x), float).reshape(len(subset), -1)
        if decisions.shape[1] == 1:
            decisions = decisions * [-1, 1]
    predicted = np.asarray(pipeline.predict(subset.x)).reshape(len(subset))
    return Scores(one_hot(predicted, classes), probabilities, decisions)


def _outputs(pipeline: Pipeline, classes: int) -> list[str]:
    if hasattr(pipeline, "predict_proba"):
        return ["probabilities"]
    # A score for each pair of classes ranks no single class.
    is_by_pairs = classes > 2 and getattr(pipeline[-1], "decision_function_shape", "") == "ovo"
    return ["decisions"] if hasattr(pipeline, "decision_function") and not is_by_pairs else []


def _wants_weights(trial: Trial, classes: int, pipeline: Pipeline) -> bool:
    """Return whether to weight the classes. With weights, a dummy would miss the commonest class."""
    is_dummy = isinstance(pipeline[-1], DummyClassifier)
    return bool(classes) and trial.model.use_class_weighted_loss and not is_dummy


def _standardises(trial: Trial) -> bool:
    """Return whether it is a built-in regressor without a setting that needs the target's own values."""
    model, settings = trial.model, trial.model.params
    loss = settings.get("objective") or settings.get("criterion") or "squared_error"
    is_scale_free = loss in _SCALE_FREE_LOSSES + _SCALE_FREE_OBJECTIVES and settings.get("base_score") is None
    return model.type in CLASSICAL and model.type != "dummy" and is_scale_free


def _build_pipeline(trial: Trial, classes: int) -> Pipeline:
    model = trial.model
    assert isinstance(model, ModelML)
    steps = model.pipeline or [("model", model.type)]
    if model.type in CLASSICAL:
        classifier, regressor = CLASSICAL[model.type]
        path = classifier if classes else regressor
        if path is None:
            other = "`logistic` is for classes" if classes else "`linear` is for a regression"
            raise InputError(f"The model `{model.type}` does not fit the task: {other}. Or set `data.task`.")
        if model.type == "xgboost" and find_spec("xgboost") is None:
            raise InputError(f"The model `xgboost` is not installed. Run {install_command('xgboost')}.")
        steps = [("model", path)]
    with _as_input_error(model.label):
        pipeline = Pipeline([(name, _estimator_class(path)()) for name, path in steps])
        prefix = "" if model.pipeline else "model__"
        known = pipeline.get_params()
        for name in model.params:
            if prefix + name not in known:
                params = [key.removeprefix(prefix) for key in known if "__" in key]
                fix = suggest(name, params + model.field_names())
                raise InputError(f"`{name}` is none of its settings. {fix}")
        settings = _DEFAULTS.get(model.type, {}) | model.params
        seeds = {name: trial.trainer.seed for name in known if name.endswith("__random_state")}
        pipeline.set_params(**seeds | {prefix + name: value for name, value in settings.items()})
        needed = "classifier" if classes else "regressor"
        if get_tags(pipeline).estimator_type not in (needed, None) or not hasattr(pipeline, "predict"):
            raise InputError(f"it is no {needed}. Name one, or set `data.task`.")
    return pipeline


def _estimator_class(path: str) -> type:
    cls = import_function(":".join(path.rsplit(".", 1)), "type")
    if not (isinstance(cls, type) and hasattr(cls, "fit") and hasattr(cls, "get_params")):
        fix = "For a module, write `module:Class`."
        raise InputError(f"{path} is no estimator of scikit-learn's kind. {fix}")
    return cls


@contextmanager
def _as_input_error(label: str) -> Iterator[None]:
    """Turn an estimator's errors into `InputError`. It checks the values of its settings only as it fits."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"In the model `{label}`: {error}") from None
