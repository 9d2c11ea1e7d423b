"""Metrics and their summaries, against scikit-learn and arithmetic."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from studies import QUICK, looms, row_of
from unified_trainer import InputError
from unified_trainer_lightning import run_experiment
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.metrics import WeightedMetrics
from unified_trainer_lightning.experiments.predictions import Scores


def theirs(y, scores, weights=None):
    own = {"sample_weight": weights}
    if scores.ndim == 1:
        squares = metrics.mean_squared_error(y, scores, **own)
        errors = {"mae": metrics.mean_absolute_error(y, scores, **own), "rmse": squares**0.5}
        return errors | {"loss": squares, "r2": metrics.r2_score(y, scores, **own)}
    is_binary = scores.shape[1] == 2
    said = (scores[:, 1] > 0.5).astype(int) if is_binary else scores.argmax(1)
    average = {"average": "binary" if is_binary else "macro", "zero_division": np.nan if is_binary else 0}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(y, said, **average, **own)
    return {
        "accuracy": metrics.accuracy_score(y, said, **own),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, said, **own),
        "auroc": metrics.roc_auc_score(y, scores[:, 1] if is_binary else scores, multi_class="ovr", **own),
        "loss": metrics.log_loss(y, scores, **own),
        **{"precision": precision, "recall": recall, "f1": f1},
    }


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([0, 2, 3, 5]))
def test_weighted_metrics_with_ties(seed, classes):
    random = np.random.RandomState(seed)
    y, scores = random.normal(size=(2, 20))
    if classes:
        y, counts = np.arange(20) % classes, random.randint(3, size=(20, classes)) + np.eye(classes)[0]
        scores = counts / counts.sum(1, keepdims=True)
    weights = random.randint(1, 4, size=(2, 20)).astype(float)
    ours = {
        name: values[1] for name, values in WeightedMetrics(y, Scores.from_outputs(scores))(weights).items()
    }
    assert ours == pytest.approx(theirs(y, scores, weights[1]), nan_ok=True)


def test_log_loss_is_of_probabilities_and_a_half_is_class_0():
    chances = np.array([0.1, 0.9, 0.4, 0.1])
    found = WeightedMetrics(
        np.array([0, 1, 1, 0]), Scores.from_outputs(np.stack([1 - chances, chances], 1))
    ).unweighted()
    assert found["loss"] == pytest.approx(0.308, abs=5e-4)
    undefined = WeightedMetrics(np.array([0, 0]), Scores.from_outputs(np.full((2, 2), 0.5))).unweighted()
    assert undefined["accuracy"] == 1 and np.isnan([undefined[name] for name in ("auroc", "precision")]).all()


@pytest.mark.parametrize(
    ("target", "classical"), [("cloth", "logistic"), ("is_wide", "logistic"), ("price", "linear")]
)
def test_results_are_those_of_the_predictions_files(lab, target, classical):
    rows = lab.run([QUICK, classical], data={"target": target, "groups": "weaver", "n_folds": 3})
    assert json.loads((lab.folder / "run" / "results.json").read_text()) == rows
    for model in ("mlp", classical):
        files = [lab.predictions(model, fold=fold) for fold in range(3)]
        for split in ("val", "test"):
            parts, expected = [file[file.eval_type == split] for file in files], []
            assert sorted(pd.concat(parts).row) == list(range(96))
            for part in parts:
                assert part.label.tolist() == looms()[target][part.row].tolist()
                chances = part.filter(regex="^prob_").to_numpy()
                y = np.searchsorted(sorted(set(looms()[target])), part.label)
                expected.append(
                    theirs(y, chances) if chances.size else theirs(part.label, part.prediction_prob)
                )
            for metric, values in pd.DataFrame(expected).items():
                row = row_of(rows, model, metric, split)
                assert np.array(row["values"], float) == pytest.approx(values.to_numpy(), nan_ok=True)
                assert np.array([row["mean"], row["stderr"]], float) == pytest.approx(
                    [values.mean(skipna=False), values.sem(skipna=False)], nan_ok=True
                )
            assert row["rows"] == list(map(len, parts))
            assert row["groups"] == {"weaver": [part.weaver.nunique() for part in parts]}
    if target == "price":
        assert row_of(rows, "linear", "rmse")["mean"] < 0.1
        assert all({"rmse/val_all", "r2/val_all"} <= row.keys() for row in lab.epochs("mlp"))


def test_the_interval_of_a_difference_draws_whole_groups(lab):
    """Twenty copies of each row tell nothing new, unless they are taken for rows of their own."""
    table = looms(48).assign(y=lambda own: own.cloth, group=np.arange(48), fold=np.arange(48) // 16)
    data, widths = {"features": ["width"], "fold_column": "fold"}, []
    for name, copies, groups in (("once", 1, []), ("grouped", 20, ["group"]), ("rows", 20, [])):
        own = {"name": name, "data": data | {"groups": groups}, "baseline": "dummy"}
        rows = lab.run(["logistic", "dummy"], pd.concat([table] * copies), **own)
        ours, dummy = (row_of(rows, model, "accuracy") for model in ("logistic", "dummy"))
        difference = ours["difference"]
        assert difference["low"] < difference["mean"] == pytest.approx(ours["mean"] - dummy["mean"])
        assert "difference" not in dummy
        widths.append(difference["high"] - difference["low"])
        if name == "once":
            files = [
                pd.concat(lab.predictions(model, name, fold) for fold in range(3))
                for model in ("logistic", "dummy")
            ]
            right = [(file.label == file.prediction)[file.eval_type == "test"].astype(int) for file in files]
            assert widths[0] == pytest.approx(2 * 1.96 * (right[0] - right[1]).sem(), rel=0.2)
    assert widths[1:] == pytest.approx([widths[0], widths[0] / 20**0.5], rel=0.3)


def test_seeds_repeat_the_models_on_fixed_folds(lab):
    forest = {"type": "random_forest", "n_estimators": 3}
    rows = lab.one_fold([forest], seeds=[1, 2])
    first, second = (
        lab.predictions("random_forest", seed=seed).query("eval_type == 'test'") for seed in (1, 2)
    )
    assert first.row.tolist() == second.row.tolist() and not first.prob_silk.equals(second.prob_silk)
    mean = np.mean([(one.label == one.prediction).mean() for one in (first, second)])
    row = row_of(rows, "random_forest", "accuracy")
    assert (row["values"], row["missing_folds"], row["seeds"]) == (
        [pytest.approx(mean), None, None, None],
        [1, 2, 3],
        2,
    )
    lab.one_fold([forest], {"split_seed": 7}, seeds=[1], name="other")
    assert lab.predictions("random_forest", "other", seed=1).row.tolist()[-24:] != first.row.tolist()


def test_no_mean_over_other_folds_stands_in_a_comparison(lab):
    whole = lab.run(["logistic", "dummy"], data={"n_folds": 3}, baseline="dummy")
    shutil.rmtree(lab.unit("logistic", fold=2))
    result = run_experiment(
        lab.config(["logistic", "dummy"], data={"n_folds": 3, "fold_index": 0}, baseline="dummy")
    )
    row, before = (row_of(rows, "logistic", "accuracy") for rows in (result.rows, whole))
    assert row["values"] == [*before["values"][:2], None] and row["missing_folds"] == [2]
    assert [row["mean"], row["stderr"], row["difference"]["mean"], row["difference"]["low"]] == [None] * 4
    assert row_of(result.rows, "dummy", "accuracy") == row_of(whole, "dummy", "accuracy")
    own, shared = str(result).split("only the folds that all models have")
    assert f"{np.mean(before['values'][:2]):.3f} ±" in shared and "`logistic` lacks the folds 2" in shared
    assert "±" not in next(line for line in own.splitlines() if line.startswith("logistic"))


def test_a_metric_that_only_one_model_lacks_in_a_fold_has_no_mean_for_it(lab):
    """Only with part 2 in training are most rows positive, so in the other folds `dummy` has no precision."""
    y = np.array([0, 0, 1] * 8 + [0, 1, 1] * 4)
    table = pd.DataFrame({"x": y + np.arange(36) % 5 / 10, "y": y, "part": np.arange(36) // 12})
    rows = lab.run(["logistic", "dummy"], table, data={"fold_column": "part"})
    dummy = row_of(rows, "dummy", "precision")
    assert (dummy["values"], dummy["mean"]) == ([pytest.approx(1 / 3), None, None], None)
    assert row_of(rows, "logistic", "precision")["mean"] == 1


def missed_wool(y_true, y_pred):
    return ((y_true == "wool") & (y_pred != "wool")).sum()


def worst_error(y_true, y_pred):
    return abs(y_true - y_pred).max()


def hits(y_true, y_pred):
    return (y_true == y_pred).mean()


def error_rate(y_true, y_pred):
    return (y_true != y_pred).mean()


def undefined(y_true, y_pred):
    return 1 / (len(y_true) - 24)


wool_f2 = metrics.make_scorer(metrics.fbeta_score, beta=2, labels=["wool"], average="macro")


def test_own_metrics_of_classes(lab):
    names = [
        "matthews_corrcoef",
        "neg_log_loss",
        "roc_auc_ovo",
        f"{__name__}:wool_f2",
        missed_wool,
        "accuracy",
    ]
    rows = lab.one_fold(["logistic", "svm"], metrics=names)
    for model in ("svm", "logistic"):
        own = lab.predictions(model).query("eval_type == 'test'")
        chances = own.filter(regex="^prob_")
        expected = {
            "matthews_corrcoef": metrics.matthews_corrcoef(own.label, own.prediction),
            "wool_f2": metrics.fbeta_score(own.label == "wool", own.prediction == "wool", beta=2),
            "missed_wool": missed_wool(own.label, own.prediction),
            "neg_log_loss": None,
            "roc_auc_ovo": None,
        }
        if model == "logistic":
            expected["neg_log_loss"] = -metrics.log_loss(own.label, chances)
            expected["roc_auc_ovo"] = metrics.roc_auc_score(own.label, chances, multi_class="ovo")
        assert {name: row_of(rows, model, name)["mean"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_own_metrics_of_two_classes_know_the_positive_one(lab, positive):
    table = looms()[["width"]].assign(y=np.array(["no", "yes"])[looms().is_wide])
    names = ["average_precision", "jaccard", "sklearn.metrics:roc_auc_score", "sklearn.metrics:recall_score"]
    data = {"fold_index": 0, "positive": positive}
    rows = lab.run(
        ["logistic", "svm"], table, data=data, metrics=[*names, "sklearn.metrics:brier_score_loss"]
    )
    for model, column in (("logistic", "prob"), ("svm", "decision")):
        own = lab.predictions(model).query("eval_type == 'test'")
        true, said, ranking = own.label == positive, own.prediction == positive, own[f"{column}_{positive}"]
        expected = {
            "average_precision": metrics.average_precision_score(true, ranking),
            "jaccard": metrics.jaccard_score(true, said),
            "roc_auc_score": metrics.roc_auc_score(true, ranking),
            "recall_score": metrics.recall_score(true, said),
            "brier_score_loss": metrics.brier_score_loss(true, ranking) if model == "logistic" else None,
        }
        assert {name: row_of(rows, model, name)["mean"] for name in expected} == pytest.approx(expected)


def area(y_true, y_pred_proba):
    return metrics.roc_auc_score(y_true, y_pred_proba)


def alarms(y_true, y_pred):
    return np.mean(y_pred[y_true == 0] == 1)


def level(y_true, y_pred):
    return np.mean(y_true)


found = metrics.make_scorer(metrics.recall_score)


def test_own_metrics_get_what_they_ask_for_and_agree_on_the_positive_class(lab):
    data = {"target": "is_wide", "positive": 0}
    rows = lab.one_fold(["logistic"], data, metrics=[area, f"{__name__}:found"])
    own, built_in = (
        [row_of(rows, "logistic", name)["mean"] for name in names]
        for names in (("area", "found"), ("auroc", "recall"))
    )
    assert own == pytest.approx(built_in)


def test_a_functions_values_give_its_direction():
    assert not CustomMetric("alarms", f"{__name__}:alarms", ["0", "1"]).greater_is_better
    assert CustomMetric("area", f"{__name__}:area", ["no", "yes"]).greater_is_better
    assert not CustomMetric("mean_pinball", "sklearn.metrics:mean_pinball_loss", []).greater_is_better
    with pytest.raises(InputError, match="end its name in `_score` or in `_loss`"):
        _ = CustomMetric("level", f"{__name__}:level", []).greater_is_better


def test_an_own_metric_has_the_interval_of_its_built_in_twin(lab, caplog):
    rows = lab.run(
        ["logistic", "dummy"], data={"groups": "weaver", "n_folds": 3}, metrics=[hits], baseline="dummy"
    )
    ours, theirs = (row_of(rows, "logistic", name)["difference"] for name in ("hits", "accuracy"))
    width = theirs["high"] - theirs["low"]
    assert ours == pytest.approx(theirs, abs=0.15 * width) and ours["mean"] == pytest.approx(theirs["mean"])
    assert (
        row_of(lab.one_fold(["dummy"], name="other", metrics=[undefined]), "dummy", "undefined")["mean"]
        is None
    )
    assert "`undefined` said: division by zero" in caplog.text


@pytest.mark.parametrize(
    "monitor", ["neg_median_absolute_error", "explained_variance", f"{__name__}:worst_error"]
)
def test_an_own_metric_chooses_among_trials_that_are_not_trained_again(lab, monitor):
    ridge = {"type": "sklearn.linear_model.Ridge", "search": {"alpha": [1e3, 1e-3, 30]}}
    for trainer in ({}, {"monitor": monitor}):
        lab.one_fold([ridge], {"target": "price"}, trainer=trainer)
        assert json.loads((lab.unit("Ridge") / "result.json").read_text())["point"] == {"alpha": 1e-3}
    assert len(list(lab.unit("Ridge").glob("trial-*"))) == 3


@pytest.mark.parametrize(("monitor", "epochs"), [(error_rate, 4), ("jaccard", 4), ("neg_log_loss", 3)])
def test_an_own_metric_stops_a_neural_model(lab, monitor, epochs):
    """The first line has the lowest loss, but calls all rows positive. Only the second is right."""
    script = [[2.0, 2.1], [0.01, 0.0], *[[-1.0, 0.0]] * 9]
    model = {"type": "Scripted", "script": script, "early_stopping_patience": 2}
    table = pd.DataFrame({"x": [-1, 1] * 20, "y": [0, 1] * 20})
    rows = lab.run([model], table, data={"fold_index": 0}, trainer={"monitor": monitor})
    assert len(lab.epochs("Scripted")) == epochs
    assert row_of(rows, "Scripted", "accuracy")["mean"] == (1 if epochs == 4 else 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["f1_macr"]}, "In `metrics`.*Did you mean `f1_macro`"),
        ({"metrics": ["rmse"]}, "Unknown `metrics` 'rmse'"),
        ({"metrics": ["jaccard"]}, "`jaccard` fails on a multiclass"),
        ({"metrics": ["sklearn.metrics:confusion_matrix"]}, "returns one number"),
        ({"metrics": ["nowhere:cost"]}, "cannot be imported"),
        ({"trainer": {"monitor": "neg_log_loss"}}, "which `svm` cannot give"),
        ({"trainer": {"monitor": "f1", "optimize_for_loss": True}}, "both set"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_anything_trains(lab, settings, message):
    with pytest.raises(InputError, match=message):
        lab.run([{"type": "svm", "search": {"C": [1, 2]}}], **settings)
    assert not (lab.folder / "run").exists()
