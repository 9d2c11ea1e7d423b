"""What an experiment stores, skips and scores again."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from studies import QUICK, looms, row_of
from support import ROOT, run_python
from unified_trainer import InputError
from unified_trainer.report.reading import read_folder
from unified_trainer_lightning import predict, run_experiment

FOREST = {"type": "random_forest", "n_estimators": 3}


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(f"run/fold_index=*/**/{pattern}")}


def test_finished_folds_and_trials_are_skipped(lab):
    lab.one_fold([FOREST | {"search": {"max_depth": [1, 2]}}])
    before, wider = stamps(lab.folder, "estimator.skops"), [FOREST | {"search": {"max_depth": [1, 2, 3]}}]
    rows = lab.run(wider)
    after = stamps(lab.folder, "estimator.skops")
    assert (len(before), len(after)) == (2, 12) and before.items() <= after.items()
    assert rows == lab.run(wider, name="whole")
    files = stamps(lab.folder, "trial_level*")
    assert lab.run(wider) == rows and stamps(lab.folder, "trial_level*") == files


def test_the_cache_follows_the_content(lab):
    table, data = looms().rename(columns={"price": "y"})[["width", "weight", "y"]], {"fold_index": 0}
    first = lab.run(["linear", "dummy"], table, data=data)
    [(cached, stamp)] = stamps(lab.folder, "matrix.npy").items()
    lab.run(["svm"], table, data=data)
    assert stamps(lab.folder, "matrix.npy") == {cached: stamp}
    lab.run([FOREST], table, data=data, trainer={"overwrite_data": True})
    assert stamps(lab.folder, "matrix.npy")[cached] > stamp
    table.loc[np.delete(table.index, lab.predictions("linear").row)[0], "width"] += 5
    assert row_of(lab.run(["linear"], table, data=data), "linear", "mae") != row_of(first, "linear", "mae")
    assert len(stamps(lab.folder, "matrix.npy")) == 2 == len(stamps(lab.folder, "linear/*/*/estimator.skops"))


@pytest.mark.parametrize("mode", ["all", "trial", "none"])
def test_normalization(lab, mode):
    scaler = {} if mode == "none" else {"normalization_type": "MIN_MAX_SCALER"}
    lab.one_fold([{"type": "dummy", "normalization_mode": mode, **scaler}])
    [path] = stamps(lab.folder, "matrix.npy")
    x = looms()[["width", "weight"]].to_numpy()
    train = np.delete(x, lab.predictions("dummy").row, 0)
    expected = {"all": (x - train.min(0)) / np.ptp(train, 0), "trial": x > x[:, ::-1], "none": x}
    assert np.load(path) == pytest.approx(expected[mode].astype(float), abs=1e-6)


def test_saved_models_reproduce_their_predictions_and_are_averaged(lab):
    pipeline = {
        "name": "steps",
        "pipeline": [
            ["best", "sklearn.feature_selection.SelectKBest"],
            ["tree", "sklearn.tree.DecisionTreeClassifier"],
        ],
        "best__k": 1,
    }
    lab.run([QUICK, FOREST, pipeline], data={"n_folds": 3, "features": ["width", "weaver"], "id": "weight"})
    new = lab.folder / "new.csv"
    looms()[["weaver", "weight", "width"]].rename(columns=str.upper).to_csv(
        new, index=False, sep=";", decimal=","
    )
    for model in ("mlp", "random_forest", "steps"):
        each = [predict(lab.folder / "run", new, model=model, fold=fold).prob_wool for fold in range(3)]
        for fold, found in enumerate(each):
            own = lab.predictions(model, fold=fold)
            assert found[own.row].to_numpy() == pytest.approx(own.prob_wool.to_numpy(), abs=1e-6)
        assert predict(lab.folder / "run", new, model=model).prob_wool.to_numpy() == pytest.approx(
            np.mean(each, 0)
        )
    for settings, message in (
        ({}, "several models"),
        ({"model": "mlp", "fold": 3}, "for fold 3"),
        ({"model": "mlp", "output": new}, "another than the data"),
    ):
        with pytest.raises(InputError, match=message):
            predict(lab.folder / "run", new, **settings)
    new.write_text("weaver\nw1\n")
    with pytest.raises(InputError, match="no column `width`"):
        predict(lab.folder / "run", new, model="mlp")


@pytest.mark.parametrize("target", ["cloth", "price"])
def test_each_built_in_estimator_is_stored_and_opened(lab, target):
    pytest.importorskip("xgboost")
    models = [
        "svm",
        "dummy",
        {"type": "xgboost", "n_estimators": 3},
        "linear" if target == "price" else "logistic",
    ]
    lab.one_fold([*models, FOREST], {"target": target})
    for folder in (lab.folder / "run" / "fold_index=0").glob("[!.]*"):
        found = predict(lab.folder / "run", lab.folder / "table.csv", model=folder.name)
        own = lab.predictions(folder.name)
        columns = own.filter(regex="^(prediction|prob_|decision_)")
        pd.testing.assert_frame_equal(
            found.loc[own.row, columns.columns].reset_index(drop=True), columns, check_dtype=False, rtol=1e-5
        )


def test_code_that_a_run_names_needs_trust(lab):
    lab.one_fold(["dummy", {"type": "studies:Probe", "max_epochs": 1}])
    arguments = lab.folder / "run", lab.folder / "table.csv"
    with pytest.raises(InputError, match=r"studies:Probe.*--trust-code"):
        predict(*arguments, model="Probe")
    assert len(predict(*arguments, model="Probe", trust_code=True)) == 96
    path = lab.trial("dummy") / "estimator.skops"
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(b'"sklearn.dummy"', b'"own_code"'))
    with pytest.raises(InputError, match=r"own_code\.DummyClassifier.*--trust-code"):
        predict(*arguments, model="dummy")


def test_a_folder_that_is_in_use_or_not_ours(lab):
    lab.one_fold(["dummy"])
    with (
        FileLock(lab.folder / "run" / "fold_index=0" / ".lock"),
        pytest.raises(InputError, match="Another process"),
    ):
        lab.one_fold(["logistic"])
    (lab.folder / "mine").mkdir()
    (lab.folder / "mine" / "results.md").write_text("My notes")
    with pytest.raises(InputError, match="no experiment wrote"):
        lab.one_fold(["dummy"], name="mine")


def test_the_commands_work_without_wandb(lab):
    (lab.folder / "config.json").write_text(
        json.dumps(lab.config([{"type": "logistic", "search": {"C": [1, 2]}}, "dummy"]))
    )
    code = "import sys; sys.modules['wandb'] = None; from unified_trainer.cli import main; main()"
    done = run_python("-c", code, "experiment", "config.json", "baseline=dummy", cwd=lab.folder)
    assert done.returncode == 0, done.stderr
    mean = row_of(json.loads((lab.folder / "run" / "results.json").read_text()), "logistic", "accuracy")[
        "mean"
    ]
    assert f"{mean:.3f} ±" in done.stdout and "the difference from dummy" in done.stdout
    assert "linen (32)" in done.stderr
    done = run_python(
        "-c", code, "predict", "run", "--data=table.csv", "--model=logistic", "-o", "new.csv", cwd=lab.folder
    )
    assert done.returncode == 0, done.stderr
    assert (pd.read_csv(lab.folder / "new.csv").prediction == looms().cloth).mean() > 0.7


def copy_of(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / fixture, tmp_path / "copy"))
    return json.loads(Path("run/results.json").read_text())


def assert_predicts_as_stored(run):
    files = list(Path(run).glob("fold_index=0/*/seed=42/trial_level_test_results.csv"))
    assert len(files) > 1
    for file in files:
        own = pd.read_csv(file)
        name = "decision_1" if "decision_1" in own else "prediction_prob"
        found = predict(run, "table.csv", model=file.parts[-3])[name][own.row]
        assert found.to_numpy() == pytest.approx(own[name].to_numpy(), rel=1e-5)


@pytest.mark.parametrize("fixture", ["experiment-v1", "experiment-v2"])
def test_a_stored_experiment_opens_whole(lab, tmp_path, monkeypatch, fixture):
    stored, files = copy_of(fixture, tmp_path, monkeypatch), stamps(tmp_path / "copy", "trial.json")
    assert_predicts_as_stored("run")
    rows = run_experiment("config.yaml", "trainer.run_mode=test").rows
    found, expected = (np.array([row["mean"] for row in own], float) for own in (rows, stored))
    assert found == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert stamps(tmp_path / "copy", "trial.json") == files
    assert_predicts_as_stored("run")


def test_a_stored_regression_predicts_in_the_targets_unit(tmp_path, monkeypatch):
    copy_of("experiment-v2", tmp_path, monkeypatch)
    assert_predicts_as_stored("quantity")


def test_the_models_of_format_1_are_kept_but_are_not_current(lab, tmp_path, monkeypatch, caplog):
    stored, files = copy_of("experiment-v1", tmp_path, monkeypatch), stamps(tmp_path / "copy", "trial.json")
    assert "trained with other code" in str(
        run_experiment("config.yaml", "trainer.run_mode=test", "output_dir=scored", "eval_path=run")
    )
    result = run_experiment("config.yaml")
    assert result.rows == run_experiment("config.yaml", "output_dir=fresh").rows and not result.notes
    assert files.items() < stamps(tmp_path / "copy", "trial.json").items()
    assert f"kept in {Path('run/earlier/1')}" in caplog.text
    assert read_folder(Path("run/earlier/1")).results == stored
    assert_predicts_as_stored("run/earlier/1")
    run_experiment("config.yaml")
    assert [path.name for path in Path("run/earlier").iterdir()] == ["1"]


def test_results_that_are_outdated_do_not_outlast_a_failed_run(lab):
    rows = lab.one_fold(["logistic"])
    with pytest.raises(InputError, match="'C' parameter"):
        lab.one_fold([{"type": "logistic", "C": -1}])
    assert not (lab.folder / "run" / "results.json").exists()
    assert json.loads((lab.folder / "run" / "earlier" / "1" / "results.json").read_text()) == rows


def test_debug_mode_deletes_only_what_it_made(lab):
    def debug(model, name):
        config = lab.config([model], name=name, data={"fold_index": 0}, trainer={"run_mode": "debug"})
        return run_experiment(config).output_dir.name

    def files(name):
        return {path: path.read_bytes() for path in (lab.folder / name).rglob("*") if path.is_file()}

    lab.one_fold(["dummy"], name="runs/debug")
    real = files("runs/debug")
    assert [debug("logistic", "runs"), debug("svm", "runs")] == ["debug-2"] * 2
    assert files("runs/debug") == real
    assert not lab.unit("logistic", "runs/debug-2").exists()
    (notes := lab.unit("svm", "runs/debug-2") / "notes.txt").write_text("mine")
    assert debug("dummy", "runs") == "debug-3" and notes.read_text() == "mine"


def test_a_debug_runs_model_never_passes_for_a_trained_one(lab):
    model = QUICK | {"batch_size": 4}
    lab.one_fold([model], trainer={"run_mode": "debug"})
    rows = lab.one_fold([model], name="run/debug")
    assert row_of(rows, "mlp", "loss")["rows"][0] == 24 and len(lab.epochs("mlp", "run/debug")) == 3


def test_rows_without_a_target_move_the_predictions_but_keep_the_models(lab):
    table, data = looms().assign(y=looms().cloth), {"features": "width", "groups": "weaver", "fold_index": 0}
    rows = lab.run(["logistic"], table, data=data)
    places, models = lab.predictions("logistic").row, stamps(lab.folder, "estimator.skops")
    assert lab.run(["logistic"], pd.concat([table[:5].assign(y=None), table]), data=data) == rows
    assert lab.predictions("logistic").row.equals(places + 5)
    assert stamps(lab.folder, "estimator.skops") == models


def test_a_refused_test_run_leaves_the_models_usable(lab):
    lab.one_fold(["logistic"])
    looms(seed=1).to_csv(lab.folder / "table.csv", index=False)
    with pytest.raises(InputError, match="holds no finished model"):
        lab.one_fold(["logistic"], trainer={"run_mode": "test"})
    assert len(predict(lab.folder / "run", lab.folder / "table.csv")) == 96


def test_an_estimators_setting_may_be_infinite(lab):
    lab.one_fold([{"type": "logistic", "search": {"C": [1e-9, float("inf")]}}])
    assert json.loads((lab.unit("logistic") / "result.json").read_text())["point"] == {"C": "Infinity"}
