"""Configs from files, dataclasses and Hydra."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from hydra import compose, initialize
from omegaconf import OmegaConf

from studies import looms, row_of
from support import run_python
from unified_trainer import InputError
from unified_trainer_lightning import (
    BaseTrainer,
    Precision,
    SamplingTrainerDL,
    TrainerDL,
    TrainerML,
    register_trainer,
    run_experiment,
)
from unified_trainer_lightning.experiments.config import load_experiment
from unified_trainer_lightning.experiments.search import build_trials

APP = """\
from dataclasses import dataclass
import sys
import hydra
from unified_trainer_lightning import DataConfig, ModelML, TrainerML, run_experiment
from unified_trainer_lightning import register_data, register_model_config, register_trainer

@register_data
@dataclass
class Looms(DataConfig):
    path: str = "table.csv"
    target: str = "cloth"

@register_trainer
@dataclass
class Mine(TrainerML):
    seed: int = 7

@register_model_config
@dataclass
class Ridge(ModelML):
    type: str = "sklearn.linear_model.RidgeClassifier"

@hydra.main(config_path=None, config_name="unified_trainer", version_base="1.3")
def main(config):
    run_experiment(config)

for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    main()
"""


@pytest.mark.slow
def test_a_users_hydra_app_with_overrides_and_multirun(tmp_path):
    looms().to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "app.py").write_text(APP)
    lines = (
        "-m +data=Looms +model=Ridge +trainer=Mine trainer.seed=1 data.fold_index=0,2 trainer.devices=1",
        "+data=Looms +model=dummy +trainer=TrainerDL trainer.precision=32-true trainer.run_mode=TRAIN",
        "+data=Looms +model=dummy +trainer=TrainerDL trainer.sample_m_per_class=true",
    )
    done = run_python("-O", "app.py", *lines, cwd=tmp_path)
    assert "needs `trainer.samples_per_epoch`" in done.stderr and done.returncode
    sweep = tmp_path / "cross_validation_runs" / "+data=Looms,+model=Ridge,+trainer=Mine,trainer.seed=1"
    assert row_of(json.loads((sweep / "results.json").read_text()), "RidgeClassifier", "f1")[
        "missing_folds"
    ] == [1, 3]
    assert (sweep / "fold_index=2" / "RidgeClassifier" / "seed=1" / "trial_level_test_results.csv").exists()
    assert len(list(tmp_path.glob("outputs/*/fold_index=0/dummy/seed=42/result.json"))) == 1


def test_the_trainers_defaults_and_registry():
    config = TrainerDL(precision="BF16_MIXED")
    assert config.precision is Precision.BF16_MIXED is Precision("bf16-mixed")
    assert (config.num_workers, config.seed, config.learning_rate, config.gradient_clip_val) == (
        4,
        42,
        3e-4,
        1,
    )
    assert (config.wandb_project, config.wandb_entity, config.float32_matmul_precision) == (
        "unified-trainer",
        None,
        "high",
    )
    assert vars(TrainerML()) == vars(BaseTrainer()) and SamplingTrainerDL().samples_per_epoch == 7133

    @dataclass
    class Odd(TrainerDL):
        seed: int = -1

    assert register_trainer(Odd) is Odd
    with pytest.raises(InputError, match="registered already"):
        register_trainer(Odd)
    with pytest.raises(InputError, match=r"`trainer\.seed` is -1"):
        Odd()


def test_overrides_and_the_forms_of_a_model(lab):
    models = [
        "mlp",
        {"svm": {"C": 2}},
        {"name": "steps", "pipeline": [["tree", "sklearn.tree.DecisionTreeClassifier"]]},
    ]
    overrides = (
        "models.mlp.width=4",
        "models.mlp.max_epochs=2",
        "data.target=007",
        "trainer={seed: 3}",
        "seeds=5",
    )
    found = load_experiment(lab.config(models), *overrides)
    assert [(one.label, one.params) for one in found.models] == [
        ("mlp", {"width": 4}),
        ("svm", {"C": 2}),
        ("steps", {}),
    ]
    assert (found.models[0].max_epochs, found.data.target, found.trainer.seed, found.seeds) == (
        2,
        "007",
        3,
        [5],
    )


def test_a_random_search_stays_in_its_space_and_keeps_its_points_as_it_grows(lab):
    space = {
        "C": {"low": 1e-3, "high": 1e3, "log": True},
        "degree": {"low": 1, "high": 3},
        "kernel": ["rbf", "poly"],
    }
    points = []
    for count in (5, 100):
        config = load_experiment(
            lab.config([{"type": "svm", "search": space, "search_method": "random", "trials": count}])
        )
        points.append([trial.model.params for trial in build_trials(config.models[0], config.trainer, count)])
    assert points[0] == points[1][:5] and len(points[1]) == 100
    assert {one["degree"] for one in points[1]} == {1, 2, 3}
    assert (
        35 < sum(1e-3 <= one["C"] < 1 for one in points[1]) < 65 and max(one["C"] for one in points[1]) <= 1e3
    )


@pytest.mark.parametrize(
    ("models", "override", "message"),
    [
        (["mlp"], "trainer.sed=1", "`trainer.sed` is not a setting. Did you mean `seed`"),
        (["mlp"], "trainer.precision=8", "`trainer.precision` is 8, but it should be '32-true'"),
        (["mlp"], "trainer.wandb_entity=us", "no effect without `loggers: \\[wandb\\]`"),
        (["mlp"], "trainer.accelerator=tpu", "Lightning cannot use `trainer.accelerator: tpu`"),
        (["mlp"], "trainer={optimize_for_loss: false, monitor: rmse}", "Unknown `trainer.monitor`"),
        (["mlp"], "models.mlp.widht=3", "Did you mean `width`"),
        (["mlp"], "trainer=TrainerML", "is no `TrainerDL`"),
        (
            ["mlp"],
            "models.mlp.search={trainer.sample_m_per_class: [false, true]}",
            "needs `trainer.samples_per_epoch`",
        ),
        (["dummy"], "trainer.precision=bf16-mixed", "no effect without a neural model"),
        (["dummy"], "trainer={sample_m_per_class: true, samples_per_epoch: 2}", "Give 3 or more"),
        (["dummy"], "baseline=mlp", "Unknown `baseline`"),
        (["dummy"], "data.n_folds=2", "`data.n_folds` is 2"),
        (["dummy", "dummy"], "refit=true", "has `dummy` twice"),
        (["forest"], "refit=true", "Did you mean `random_forest`"),
        (["linear"], "refit=true", "`logistic` is for classes"),
        (["logistic"], "models.logistic.c=1", "`c` is none of its settings"),
        (["logistic"], "models.logistic.name=../up", "names a folder"),
        (["logistic"], f"models.logistic.search={{C: {list(range(251))}}}", "251 points"),
        (["sklearn.svm.SVR"], "refit=true", "no classifier"),
        (["sklearn.cluster.KMeans"], "refit=true", "no classifier"),
        (["dummy"], "data.groups=[weaver,weaver]", "has `weaver` twice"),
        (["dummy"], "data.features.0=width", "inside a list"),
        (["dummy"], "data={fold_column: pattern, stratify: weaver}", "`data.stratify` has no effect"),
        (["lightning.pytorch:LightningModule"], "refit=true", "gives no scores"),
        (["mlp"], "data.datamodule=lightning.pytorch:LightningDataModule", "has no `train_dataloader`"),
        ([{"type": "Probe", "dropout": float("inf")}], "refit=true", "cannot be saved"),
        (["pathlib.Path"], "refit=true", "no estimator"),
        ([{"type": "Scripted", "script": []}], "trainer.learning_rate=1", "a parameter `learning_rate`"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(lab, models, override, message):
    with pytest.raises(InputError, match=message):
        run_experiment(lab.config(models), override)
    assert not (lab.folder / "run").exists()


def test_a_sweep_without_overrides_stays_in_its_folder():
    with initialize(None, version_base="1.3"):
        config = compose("unified_trainer", ["+data=DataConfig"], return_hydra_config=True)
    sweep = OmegaConf.to_container(config.hydra.sweep)
    job = OmegaConf.create({"hydra": {"job": {"override_dirname": ""}}, "data": {"fold_index": 1}, **sweep})
    assert Path(job.dir, job.subdir) == Path("cross_validation_runs/fold_index=1")


def test_an_experiment_within_a_larger_config(lab):
    config = OmegaConf.create({"rate": 0.5, "own": lab.config(["mlp"], trainer={"learning_rate": "${rate}"})})
    assert load_experiment(config.own).trainer.learning_rate == 0.5


@pytest.mark.parametrize("override", ["trainer.seed=1", "trainer={seed: 1}"])
def test_an_override_keeps_the_rest_of_a_named_config(lab, override):
    trainer = load_experiment(lab.config(["mlp"], trainer="SamplingTrainerDL"), override).trainer
    assert (trainer.seed, trainer.samples_per_epoch) == (1, 7133)


def test_an_override_finds_a_model_that_an_import_registers(lab, monkeypatch):
    code = "import studies\nstudies.register_model(type('Imported', (studies.Probe,), {}))"
    (lab.folder / "more_models.py").write_text(code)
    monkeypatch.syspath_prepend(lab.folder)
    found = load_experiment(lab.config("Imported"), "models.Imported.max_epochs=2", "imports=more_models")
    assert [(model.label, model.max_epochs) for model in found.models] == [("Imported", 2)]
