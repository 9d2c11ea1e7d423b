"""Each field of the trainers, under a real `lightning.Trainer`."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from studies import QUICK, SEEN, looms, row_of
from unified_trainer import InputError, Interrupted, load_weights
from unified_trainer_lightning import predict

PROBE = {"type": "Probe", "max_epochs": 3, "batch_size": 12, "learning_rate": 0.1}


def assert_same(lab, model, first, second, **tolerance):
    ours, theirs = (
        load_weights(max(lab.trial(model, name).glob("checkpoint-*"), key=lambda one: int(one.name[11:])))
        for name in (first, second)
    )
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, **tolerance or {"rtol": 0})


@pytest.mark.parametrize(("stop_at", "datamodule"), [(5, None), (8, None), (6, "Shuffling")])
def test_a_stopped_fit_goes_on_bit_for_bit(lab, monkeypatch, stop_at, datamodule):
    data = {"datamodule": datamodule}
    whole = lab.one_fold([PROBE], data, name="whole")
    batches = [one["y"] for one in SEEN]
    SEEN.clear()
    monkeypatch.setenv("STOP_AT", str(stop_at))
    with pytest.raises(Interrupted) as stop:
        lab.one_fold([PROBE], data)
    assert (stop.value.code, stop.value.step, len(SEEN)) == (143, stop_at, stop_at)
    assert lab.one_fold([PROBE], data) == whole
    assert [one["y"] for one in SEEN] == batches and len(batches) == 12
    assert lab.epochs("Probe") == lab.epochs("Probe", "whole")
    assert lab.epochs("Probe")[-1]["learning_rate"] == pytest.approx(0.1 * 0.99**11 * 0.5)
    assert_same(lab, "Probe", "run", "whole")
    found, own = predict(lab.folder / "run", lab.folder / "table.csv"), lab.predictions("Probe")
    assert found.prob_silk[own.row].to_numpy() == pytest.approx(own.prob_silk.to_numpy(), abs=1e-6)


@pytest.mark.parametrize(("trainer", "epoch"), [({}, 1), ({"optimize_for_loss": False}, 2)])
def test_the_monitor_picks_the_epoch_and_patience_stops(lab, trainer, epoch):
    """The first line has a low loss but calls all rows positive. The second is right, without conviction."""
    table, script = (
        pd.DataFrame({"x": [-1, 1] * 20, "y": [0, 1] * 20}),
        [[2.0, 2.1], [0.01, 0.0], *[[-1.0, 0.0]] * 9],
    )
    rows = lab.run(
        [{"type": "Scripted", "script": script, "early_stopping_patience": 2}],
        table,
        data={"fold_index": 0},
        trainer=trainer,
    )
    scale, shift = script[epoch - 1]
    expected = (math.log1p(math.exp(-scale - shift)) + math.log1p(math.exp(shift - scale))) / 2
    assert row_of(rows, "Scripted", "loss")["mean"] == pytest.approx(expected)
    assert [row["own"] for row in lab.epochs("Scripted")] == pytest.approx([2, 0.01, -1, -1][: epoch + 2])
    trial = lab.trial("Scripted")
    assert sorted(one.name for one in trial.glob("checkpoint-*")) == [
        f"checkpoint-{epoch}",
        f"checkpoint-{epoch + 2}",
    ]
    shutil.copytree(trial / f"checkpoint-{epoch + 2}", trial / "checkpoint-0")
    assert predict(lab.folder / "run", lab.folder / "table.csv").prob_1[1] == pytest.approx(
        1 / (1 + math.exp(-scale - shift))
    )


def test_the_validation_loss_does_not_depend_on_the_batch_size(lab):
    still = PROBE | {"learning_rate": 1e-30, "max_epochs": 1}
    rows = lab.one_fold([still | {"name": f"by{size}", "batch_size": size} for size in (3, 7)])
    losses = [lab.epochs(name)[0]["loss/val_all"] for name in ("by3", "by7")]
    assert losses == pytest.approx([row_of(rows, "by3", "loss", "val")["mean"]] * 2, rel=1e-6)


def test_accumulating_uneven_batches_equals_a_large_one(lab):
    own, data = PROBE | {"dropout": 0.0}, {"target": "is_wide"}
    lab.one_fold([own | {"batch_size": 20}], data, name="whole")
    lab.one_fold([own | {"batch_size": 5, "accumulate_grad_batches": 4}], data)
    assert_same(lab, "Probe", "run", "whole", atol=1e-6)


@pytest.mark.slow
def test_two_devices_train_as_one_and_save_on_a_signal_to_either(lab, monkeypatch):
    own = [PROBE | {"dropout": 0.0, "batch_size": 7, "max_epochs": 2}]
    sampling = {"sample_m_per_class": True, "samples_per_epoch": 22}
    lab.one_fold(own, {"target": "is_wide"}, name="whole", trainer=sampling)
    monkeypatch.setenv("STOP_AT", "6")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(Interrupted) as stop:
        lab.one_fold(own, {"target": "is_wide"}, trainer=sampling | {"devices": 2, "accelerator": "cpu"})
    assert stop.value.step == 6
    lab.one_fold(own, {"target": "is_wide"}, trainer=sampling)
    assert_same(lab, "Probe", "run", "whole", atol=1e-6)


def test_a_step_is_clipped_and_its_gradients_are_logged(lab):
    one = PROBE | {"max_epochs": 1, "batch_size": 48, "dropout": 0.0}
    weights = []
    for name, settings in (
        ("still", {"learning_rate": 1e-30}),
        ("clipped", {"gradient_clip_val": 0.01}),
        ("free", {"gradient_clip_val": None}),
    ):
        lab.one_fold([one | settings], name=name, trainer={"log_gradients": True})
        weights.append(
            np.concatenate([one.ravel() for one in load_weights(lab.trial("Probe", name)).values()])
        )
    [row] = lab.epochs("Probe", "clipped")
    moves = np.linalg.norm(np.array(weights[1:]) - weights[0], axis=1)
    assert moves == pytest.approx([0.1 * 0.01, 0.1 * row["grad_norm/total"]], rel=1e-3)
    assert row["grad_norm/total"] == pytest.approx(
        math.hypot(row["grad_norm/net.1.weight"], row["grad_norm/net.1.bias"])
    )


def test_sampling_takes_rounds_of_all_classes(lab, caplog):
    sampling = {"sample_m_per_class": True, "m_per_class": 2, "samples_per_epoch": 50, "num_workers": 1}
    lab.one_fold([PROBE | {"max_epochs": 2, "batch_size": 50}], {"target": "is_wide"}, trainer=sampling)
    first, second = (one["y"] for one in SEEN)
    assert len(first) == len(second) == 50 and first != second
    assert set(map(tuple, np.reshape(first[:48], (-1, 4)))) == {(0, 0, 1, 1), (1, 1, 0, 0)}
    assert SEEN[0]["trainer"].train_dataloader._loader.num_workers == 1
    assert "class weights and sampling" in caplog.text


@pytest.mark.parametrize("precision", ["bf16-mixed", "SIXTEEN_MIXED", "bf16-true"])
def test_half_precision_lowers_the_loss_and_leaves_the_process_as_it_was(lab, precision):
    trainer = {"precision": precision, "float32_matmul_precision": "medium", "accelerator": "cpu"}
    lab.one_fold([PROBE, QUICK], trainer=trainer)
    assert {(one["dtype"], one["matmul"]) for one in SEEN} == {(torch.bfloat16, "medium")}
    for model in ("Probe", "mlp"):
        assert lab.epochs(model)[-1]["loss/val_all"] < lab.epochs(model)[0]["loss/val_all"]
    assert (
        torch.get_float32_matmul_precision() == "highest" and not torch.are_deterministic_algorithms_enabled()
    )


def test_run_modes(lab):
    lab.one_fold([PROBE | {"batch_size": 2}, "dummy"], trainer={"run_mode": "fast_dev_run"})
    assert len(SEEN) == 1 and SEEN.pop()["trainer"].fast_dev_run and not (lab.folder / "run").exists()
    rows = lab.one_fold([PROBE | {"batch_size": 2}], trainer={"run_mode": "debug", "num_workers": 2})
    assert (
        len(SEEN) == 5 and SEEN[0]["trainer"]._detect_anomaly and row_of(rows, "Probe", "f1")["rows"][0] == 10
    )
    assert SEEN[0]["trainer"].train_dataloader._loader.num_workers == 0
    assert [one.name for one in (lab.folder / "run").iterdir()] == ["debug"]
    with pytest.raises(InputError, match="holds no finished model"):
        lab.one_fold([PROBE], trainer={"run_mode": "test"})
    trained = lab.one_fold([PROBE, "logistic"], refit=True)
    SEEN.clear()
    scored = lab.one_fold(
        [PROBE, "logistic"],
        refit=True,
        trainer={"run_mode": "test"},
        name="other",
        eval_path=lab.folder / "run",
    )
    assert scored == trained and not SEEN


def test_a_refit_has_the_chosen_epochs_on_both_splits(lab):
    lab.one_fold([PROBE], refit=True)
    epochs = 1 + np.argmin([row["loss/val_all"] for row in lab.epochs("Probe")])
    assert Counter(label for one in SEEN[12:] for label in one["y"]) == dict.fromkeys(range(3), 24 * epochs)
    assert len(lab.epochs("Probe", which="final")) == epochs


def test_max_time_ends_the_fit_and_the_profiler_reports(lab):
    lab.one_fold([PROBE | {"max_time": 1e-4, "max_epochs": 1000}], trainer={"profiler": "simple"})
    assert len(SEEN) == 1
    assert "training_step" in (lab.trial("Probe") / "fit-profile.txt").read_text()


def test_a_regression_in_any_unit_is_learned(lab):
    table = looms()[["width", "weight"]]
    for name, scale in (("small", 1e-9), ("large", 1e3)):
        rows = lab.run(
            [QUICK | {"max_epochs": 30}], table.assign(y=looms().price * scale), name, {"fold_index": 0}
        )
        assert row_of(rows, "mlp", "r2")["mean"] > 0.9


def test_an_estimator_is_sampled_for_too(lab):
    model = {"type": "dummy", "use_class_weighted_loss": False}
    for name, trainer, share in (
        ("a", {}, 1 / 3),
        ("b", {"sample_m_per_class": True, "samples_per_epoch": 10}, 0.5),
    ):
        lab.one_fold([model], {"target": "is_wide"}, name=name, trainer=trainer)
        assert lab.predictions("dummy", name).prediction_prob[0] == pytest.approx(share)
    assert (
        json.loads((lab.trial("dummy", "b") / "trial.json").read_text())["trainer"]["samples_per_epoch"] == 10
    )


@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
def test_a_module_with_late_layers_and_callbacks_is_refitted(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    lab.one_fold([{"type": "Habitual", "max_epochs": 2}], refit=True)
    assert sorted(path.name for path in lab.folder.iterdir()) == ["run", "table.csv"]
    assert len(predict(lab.folder / "run", lab.folder / "table.csv")) == 96


def test_scores_that_are_no_logits_do_not_pass_silently(lab, caplog):
    model = {"type": "Habitual", "max_epochs": 1}
    for ending, message in (("softmax", "Remove its softmax"), ("argmax", "a tensor of logits")):
        with pytest.raises(InputError, match=message):
            lab.one_fold([model | {"ending": ending}], {"target": "is_wide"})
    lab.one_fold([model | {"ending": "sigmoid"}], {"target": "is_wide"})
    assert "ends in a sigmoid" in caplog.text


def test_compiled_programs_are_kept_and_cuda_graphs_accumulate_no_gradients(lab, monkeypatch, tmp_path):
    modes = []
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setattr(torch, "compile", lambda function, mode: modes.append(mode) or function)
    for count in (1, 2):
        model = PROBE | {"max_epochs": 1, "accumulate_grad_batches": count}
        lab.one_fold([model], name=f"run{count}", trainer={"use_torch_compile": True})
    assert modes == ["reduce-overhead", "default"]
    assert (tmp_path / "cache" / "compiled" / "torch").is_dir()
