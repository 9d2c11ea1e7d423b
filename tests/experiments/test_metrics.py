"""Metrics and their summaries, against scikit-learn and arithmetic."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from studies import QUICK, looms, row_of
from unified_trainer_lightning.experiments.metrics import Scorer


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
    ours = {name: values[1] for name, values in Scorer(y, scores)(weights).items()}
    assert ours == pytest.approx(theirs(y, scores, weights[1]), nan_ok=True)


def test_log_loss_is_of_probabilities_and_a_half_is_class_0():
    chances = np.array([0.1, 0.9, 0.4, 0.1])
    found = Scorer(np.array([0, 1, 1, 0]), np.stack([1 - chances, chances], 1)).plain()
    assert found["loss"] == pytest.approx(0.308, abs=5e-4)
    undefined = Scorer(np.array([0, 0]), np.full((2, 2), 0.5)).plain()
    assert undefined["accuracy"] == 1 and np.isnan([undefined[name] for name in ("auroc", "precision")]).all()


@pytest.mark.parametrize(
    ("target", "classical"), [("cloth", "logistic"), ("is_wide", "svm"), ("price", "linear")]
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
                    [values.mean(), values.sem()], nan_ok=True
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
