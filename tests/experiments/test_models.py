"""The built-in models, against scikit-learn pipelines that are written out here."""

import json
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, RobustScaler, StandardScaler, label_binarize
from sklearn.svm import SVC, SVR
from sklearn.utils.class_weight import compute_sample_weight

from studies import QUICK, looms, row_of
from unified_trainer_lightning import predict

TREES = [
    {"type": name, "n_estimators": 4}
    for name in ("random_forest", "xgboost")
    if name != "xgboost" or find_spec(name)
]


def uneven(task, rows=150):
    """A table whose first class has 62% of the rows, or whose quantity is near 4,000 ± 3,000."""
    random = np.random.RandomState(1)
    x = random.normal(size=(rows, 3))
    signal = x[:, 0] - 0.5 * x[:, 1] + random.normal(size=rows) * (0.1 if task == "regression" else 0.7)
    bounds = np.quantile(signal, [0.62] if task == "binary" else [0.62, 0.85])
    y = 4000 + 2700 * signal if task == "regression" else np.digitize(signal, bounds)
    return (
        pd.DataFrame(x * [1, 100, 0.01], columns=list("abc")).round(6).assign(y=y, part=np.arange(rows) % 3)
    )


def estimators(task):
    trees = {"n_estimators": 4, "random_state": 42}
    if task == "regression":
        found = {"linear": LinearRegression(), "svm": SVR(), "random_forest": RandomForestRegressor(**trees)}
    else:
        found = {
            "logistic": LogisticRegression(max_iter=1000),
            "svm": SVC(),
            "random_forest": RandomForestClassifier(**trees),
        }
    if find_spec("xgboost"):
        from xgboost import XGBClassifier, XGBRegressor

        found["xgboost"] = (XGBRegressor if task == "regression" else XGBClassifier)(**trees)
    if task != "regression":
        return found | {"dummy": DummyClassifier()}
    scaler = make_pipeline(StandardScaler(), FunctionTransformer(np.round, kw_args={"decimals": 7}))
    return {
        name: TransformedTargetRegressor(model, transformer=scaler, check_inverse=False)
        for name, model in found.items()
    } | {"dummy": DummyRegressor()}


def class_scores(pipeline, x, y):
    said, has_chances = pipeline.predict(x), hasattr(pipeline, "predict_proba")
    ranking = pipeline.predict_proba(x) if has_chances else pipeline.decision_function(x)
    is_binary = y.nunique() == 2
    positive = ranking[:, 1] if is_binary and has_chances else ranking
    return {
        "accuracy": metrics.accuracy_score(y, said),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, said),
        "f1": metrics.f1_score(y, said, average="binary" if is_binary else "macro"),
        "auroc": metrics.roc_auc_score(label_binarize(y, classes=sorted(set(y))), positive),
        "loss": metrics.log_loss(y, ranking) if has_chances else np.nan,
    }


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_scores_are_those_of_a_scikit_learn_pipeline(lab, task):
    table, first = uneven(task), "linear" if task == "regression" else "logistic"
    rows = lab.run([first, "svm", "dummy", *TREES], table, data={"fold_column": "part"})
    x, y = table[list("abc")], table.y
    for name, estimator in estimators(task).items():
        for fold in range(3):
            train, test = table.part == (fold + 2) % 3, table.part == (fold + 1) % 3
            pipeline, weights = make_pipeline(RobustScaler(), estimator), {}
            if task != "regression" and name != "dummy":
                weights[f"{pipeline.steps[-1][0]}__sample_weight"] = compute_sample_weight(
                    "balanced", y[train]
                )
            said = pipeline.fit(x[train], y[train], **weights).predict(x[test])
            if task == "regression":
                expected = {
                    "rmse": metrics.root_mean_squared_error(y[test], said),
                    "mae": metrics.mean_absolute_error(y[test], said),
                    "r2": metrics.r2_score(y[test], said),
                }
            else:
                expected = class_scores(pipeline, x[test], y[test])
            found = np.array([row_of(rows, name, metric)["values"][fold] for metric in expected], float)
            # Our features are float32, and the solvers stop within 1e-3 or 1e-4 of their optimum.
            assert found == pytest.approx(list(expected.values()), rel=1e-3, nan_ok=True), (name, fold)
    if task == "regression":
        assert row_of(rows, "svm", "r2")["mean"] > 0.8
    else:
        assert row_of(rows, "dummy", "accuracy")["mean"] == pytest.approx(0.62)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_targets_unit_changes_no_score(lab, seed):
    """Units from 1e-25 to 1e25, with zeros up to 1e7 deviations away, as in a time since 1970."""
    random, table = np.random.RandomState(seed), looms(seed=seed)[["width", "weight"]]
    y = table.width**2 / 4 + table.weight + random.normal(size=len(table))
    data = {"fold_index": 0, "fold_column": "part", "task": "regression"}

    def scores(factor, offset):
        own = table.assign(y=(y + offset * y.std()) * factor, part=table.index % 3)
        rows = lab.run(["linear", "svm", "dummy", QUICK, *TREES], own, data=data)
        powers = {"r2": 0, "rmse": 1, "mae": 1, "loss": 2}
        return {
            (row["model"], row["split"], row["metric"]): row["mean"] / factor ** powers[row["metric"]]
            for row in rows
        }

    expected = pytest.approx(scores(1, 0), rel=1e-5, abs=1e-6)
    for low, high in ((-25, -5), (5, 25)):
        assert scores(10 ** random.uniform(low, high), 10 ** random.uniform(0, 7)) == expected


def test_a_neural_models_training_loss_is_logged_in_the_targets_unit(lab):
    lab.one_fold([QUICK | {"learning_rate": 1e-30}], {"target": "price"})
    last = lab.epochs("mlp")[-1]
    assert 0.5 < last["loss/train"] / last["loss/val_all"] < 2 and last["loss/train"] > 1e5


def test_a_loss_for_counts_sees_the_counts(lab):
    forest = {"type": "random_forest", "n_estimators": 4, "criterion": "poisson"}
    assert row_of(lab.one_fold([forest], {"target": "price"}), "random_forest", "r2")["mean"] > 0.7


def test_what_a_model_cannot_give_is_null_everywhere(lab, caplog):
    svm = {"type": "svm", "search": {"gamma": [1e3, 0.3, 1e4]}}
    votes = {"type": "studies.Votes", "name": "votes"}
    rows = lab.run(
        [svm, votes, "logistic"], uneven("binary"), data={"fold_column": "part"}, baseline="logistic"
    )
    for model, metric in (("svm", "loss"), ("votes", "loss"), ("votes", "auroc")):
        row = row_of(rows, model, metric)
        assert [row["mean"], *row["values"], *(row["difference"][end] for end in ("low", "high"))] == [
            None
        ] * 6
        assert (
            json.loads((lab.trial(model) / "trial.json").read_text())["metrics"][f"{metric}/val_all"] is None
        )
    lead = row_of(rows, "svm", "auroc")["difference"]
    assert lead["low"] < 0 < lead["high"]
    assert json.loads((lab.unit("svm") / "result.json").read_text())["point"] == {"gamma": 0.3}
    assert "`balanced_accuracy` chooses" in caplog.text and "undefined" not in caplog.text
    found = predict(lab.folder / "run", lab.folder / "table.csv", model="svm")
    for frame in (found, lab.predictions("svm"), lab.predictions("votes")):
        assert frame[["prediction_prob", "prob_0", "prob_1"]].isna().all(axis=None)
    assert ((found.decision_1 > 0) == (found.prediction == "1")).all()


def test_an_estimators_own_threshold_decides_its_class(lab):
    wary = {"type": f"{__name__}.Wary"}
    lab.one_fold([wary], {"target": "is_wide"})
    own = lab.predictions("Wary")
    assert own.prob_1.between(0.5, 0.8).any() and own.prediction.equals((own.prob_1 >= 0.8).astype(int))


class Wary(FixedThresholdClassifier):
    def __init__(self):
        super().__init__(LogisticRegression(), threshold=0.8)
