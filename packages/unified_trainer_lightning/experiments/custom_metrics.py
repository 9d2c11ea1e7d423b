"""The metrics that an experiment names: scikit-learn's scorers, and the user's functions."""

import copy
import inspect
import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from unified_trainer.loop.best import direction_of
from unified_trainer.utils.errors import InputError, suggest
from unified_trainer.utils.user_code import import_function
from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.predictions import Scores, one_hot


class CustomMetric:
    """A metric given by a scorer's name, or by `module:function` for a function or a `make_scorer`."""

    def __init__(self, name: str, reference: str, classes: Sequence[str]) -> None:
        self.name, self.reference, self._classes = name, reference, classes
        self.problem: str | None = None
        """The last error that the function raised."""
        if ":" in reference:
            self.function = import_function(reference, "metrics")
        elif reference in get_scorer_names():
            self.function = get_scorer(reference)
        else:
            problem = f"`{reference}` is no scorer of scikit-learn's, and not of the form `module:function`"
            raise InputError(f"{problem}. {suggest(reference, get_scorer_names())}")
        self._is_scorer = isinstance(self.function, type(get_scorer("accuracy")))
        self._parameters = [] if self._is_scorer else list(inspect.signature(self.function).parameters)
        self._labels = _labels(classes)
        if ":" not in reference and (len(classes) == 2 or self._labels.dtype.kind == "U"):
            self._labels = np.arange(len(classes))  # A named scorer takes 1 for the positive class.
        elif self._is_scorer and len(classes) == 2:
            scorer: Any = copy.copy(self.function)
            if "pos_label" in inspect.signature(scorer._score_func).parameters:
                # The scorer learns the positive class, unless it was given one.
                scorer._kwargs = {"pos_label": self._labels[1].item()} | scorer._kwargs
                self.function = scorer

    def __reduce__(self) -> tuple[Any, ...]:
        """Let Lightning's other processes import the function anew, since it may be a lambda."""
        return CustomMetric, (self.name, self.reference, self._classes)

    @cached_property
    def greater_is_better(self) -> bool:
        """The direction. A scorer rises, and a function is best where right predictions put it."""
        if self._is_scorer:
            return True
        classes = len(self._classes)
        y = np.tile(np.arange(classes), 4) if classes else np.arange(1.0, 21)
        first_half, second_half = np.split(y, 2)
        half_wrong = np.concatenate([first_half, np.roll(second_half, 1)])
        guesses: list[NDArray[Any]] = [y, half_wrong]
        if classes:  # A confident model's probabilities
            guesses = [0.9 * one_hot(guess, classes) + 0.1 / classes for guess in guesses]
        right, wrong = (self(y, Scores.from_outputs(guess)) for guess in guesses)
        if right > wrong or right < wrong:
            return right > wrong
        if (direction := direction_of(self.name)) is None:
            raise InputError(
                f"Neither its name nor its values say whether `{self.reference}` is best when highest. To "
                "monitor it, end its name in `_score` or in `_loss`."
            )
        return direction

    def __call__(self, y: NDArray[Any], scores: Scores) -> float:
        """Return the metric, or NaN where the model cannot give it or these rows do not define it."""
        try:
            return self.compute(y, scores)
        except (ValueError, ArithmeticError) as error:
            self.problem = " ".join(str(error).split())
            return math.nan

    def compute(self, y: NDArray[Any], scores: Scores) -> float:
        """Return the metric, and let its errors through."""
        with warnings.catch_warnings(action="ignore"), config_context(skip_parameter_validation=True):
            return float(self._call_scorer(y, scores) if self._is_scorer else self._call_function(y, scores))

    def _call_scorer(self, y: NDArray[Any], scores: Scores) -> Any:
        if not scores.classes:
            return self.function(_Regressor(scores), None, y)
        try:
            return self.function(_Classifier(scores, self._labels), None, self._labels[y])
        except AttributeError as error:
            if scores.probabilities is None and "predict_proba" in str(error):
                return math.nan
            raise

    def _call_function(self, y: NDArray[Any], scores: Scores) -> Any:
        """Call the function. It gets copies, since it may sort or change them in place."""
        if not scores.classes:
            return self.function(y.copy(), scores.predicted.copy())
        wanted = next(iter(self._parameters[1:]), "").lower()
        if "prob" in wanted or "score" in wanted:
            values = scores.probabilities if "prob" in wanted else scores.ranking
            return math.nan if values is None else self.function(y.copy(), _positive_column(values).copy())
        options = {}
        if scores.classes == 2 and "pos_label" in self._parameters:
            options["pos_label"] = self._labels[1].item()
        return self.function(self._labels[y], self._labels[scores.predicted], **options)


def _labels(classes: Sequence[str]) -> NDArray[Any]:
    """Return the classes as pandas would read them: numbers or truth values if all are, and else text."""
    if {name.lower() for name in classes} == {"true", "false"}:
        return np.array([name.lower() == "true" for name in classes])
    for kind in (int, float):
        try:
            numbers = [kind(name) for name in classes]
        except ValueError:
            continue
        if len(set(numbers)) == len(classes):
            return np.array(numbers)
    return np.array(classes)


def _positive_column(values: Floats) -> Floats:
    """Return only the second column of two, as scikit-learn's metrics take it."""
    return values[:, 1] if values.shape[1] == 2 else values


class _Regressor(RegressorMixin, BaseEstimator):
    """A stand-in estimator that shows a scorer the predictions that a model has made already."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores

    def predict(self, _: None) -> NDArray[Any]:
        return self.scores.predicted


class _Classifier(ClassifierMixin, BaseEstimator):
    """A stand-in like `_Regressor`, with the classes in the sorted order that scikit-learn expects."""

    def __init__(self, scores: Scores, labels: NDArray[Any]) -> None:
        self.scores, self.labels = scores, labels
        order = labels.argsort()
        self.classes_ = labels[order]
        if (probabilities := scores.probabilities) is not None:
            self.predict_proba = _constant_method("predict_proba", probabilities[:, order])
        if (decisions := scores.decisions) is not None:
            values = _positive_column(decisions[:, order])
            self.decision_function = _constant_method("decision_function", values)

    def predict(self, _: None) -> NDArray[Any]:
        return self.labels[self.scores.predicted]


def _constant_method(name: str, values: Floats) -> Any:
    """Return a method that gives these values. scikit-learn tells methods apart by their names."""

    def method(_: None) -> Floats:
        return values

    method.__name__ = name
    return method
