"""Whole runs from a config."""

import logging
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ruamel.yaml import YAML

from support import write_text
from unified_trainer import load_config, load_weights, train
from unified_trainer.jobs.evaluate.evaluate import evaluate


def test_a_run_learns_and_leaves_a_whole_folder(runs, backend):
    result = runs.train("run", "training.log_interval=5", "data.validation_fraction=0.1", "loggers=csv")
    folder = runs.folder / "run"
    assert (result.step, result.finished, result.checkpoint) == (12, True, folder / "checkpoint-12")
    assert runs.column("run", "step") == [5, 10, 12, 12]
    assert runs.column("run", "backend") == [backend] * 3
    assert runs.column("run", "eval_loss")[0] < math.log(256) - 1
    assert len((folder / "metrics.csv").read_text().splitlines()) == 5
    stored = YAML(typ="safe").load(folder / "config.yaml")
    assert (stored["optimizer"]["schedule_steps"], stored["model"]["ffn_width"]) == (12, 64)
    assert train(load_config(folder / "config.yaml")) == result


def test_micro_batches_change_only_rounding(runs):
    runs.train("whole")
    runs.train("split", "training.micro_batch_size=3")  # 3 + 3 + 2 rows, and an uneven last batch
    for column in ("loss", "grad_norm"):
        assert_allclose(runs.column("split", column), runs.column("whole", column), rtol=1e-5)
    for key, tensor in runs.tensors("whole", 12).items():
        assert_allclose(runs.tensors("split", 12)[key], tensor, atol=2e-5)


def test_running_uncompiled_changes_only_rounding(runs):
    runs.train("auto", stop_at=4)
    runs.train("eager", "training.jit_compile=false", stop_at=4)
    assert_allclose(runs.column("eager"), runs.column("auto"), atol=1e-5)


def test_half_precision_follows_fp32(runs):
    runs.train("fp32")
    for name, scale, *overrides in (
        ("bf16", 1, "training.precision=bf16"),
        ("dynamic", 32768, "training.precision=fp16"),
        ("static", 128, "training.precision=fp16", "training.loss_scale=128"),
    ):
        runs.train(name, *overrides)
        assert runs.column(name) != runs.column("fp32")
        assert_allclose(runs.column(name), runs.column("fp32"), atol=0.02)
        assert_allclose(runs.column(name, "grad_norm"), runs.column("fp32", "grad_norm"), rtol=0.05)
        assert set(runs.column(name, "loss_scale")) == {scale}
        assert {tensor.dtype for tensor in runs.tensors(name, 12).values()} == {np.dtype(np.float32)}


def test_an_fp16_overflow_is_skipped_until_the_scale_fits_also_across_a_resume(runs, caplog):
    settings = ("training.precision=fp16", f"training.initial_loss_scale={2**24}")
    with caplog.at_level(logging.WARNING, "unified_trainer"):
        runs.train("whole", *settings)
    assert "Skipped" in caplog.text
    first, *_, last = runs.rows("whole")
    assert (first["grad_norm"], first["skipped_steps"], first["loss_scale"]) == (None, 1, 2**23)
    assert last["loss_scale"] == 2 ** (24 - last["skipped_steps"])
    assert runs.manifest("whole", 12)["updates"] == 12 - last["skipped_steps"] > 0
    for stop_at in (2, 10, None):
        runs.train("resumed", *settings, stop_at=stop_at)
    runs.assert_identical("resumed", "whole", 12)


@pytest.fixture
def worsening(runs):
    """Settings under which each evaluation is worse than the last: its text has none of the same bytes."""
    other = write_text(runs.folder / "other.txt", 100, words=("XQZ" * 50,))
    return (f"data.validation={other}", "evaluation.eval_steps=2", "checkpoint.save_steps=5")


def test_the_best_is_saved_kept_and_opened_and_patience_survives_a_resume(runs, worsening):
    settings = (
        *worsening,
        "checkpoint.save_total_limit=1",
        "evaluation.patience=3",
        "evaluation.load_best_model_at_end=true",
    )
    assert not runs.train("run", *settings, stop_at=5).finished
    result = runs.train("run", *settings)
    losses = runs.column("run", "eval_loss")
    assert losses == sorted(losses)
    assert (result.step, result.stopped_early, result.best_step, result.best_metric) == (
        8,
        True,
        2,
        losses[0],
    )
    assert runs.saved("run") == [2, 8]
    assert result.checkpoint.name == "checkpoint-2"
    assert evaluate(runs.folder / "run", runs.folder / "other.txt")["loss"] == pytest.approx(
        losses[0], abs=1e-5
    )
    assert runs.train("run", *settings) == result


def test_the_direction_of_the_best_and_milestones(runs, worsening):
    best = ("evaluation.greater_is_better=true", "evaluation.metric_for_best_model=perplexity")
    result = runs.train("run", *worsening, *best, "checkpoint.save_total_limit=2", "checkpoint.keep_every=7")
    assert result.best_metric == max(runs.column("run", "eval_perplexity"))
    assert runs.saved("run") == [7, 10, 12]


def test_epochs_end_on_the_last_row(runs):
    settings = ("data.validation_fraction=0.2", "evaluation.eval_steps=epoch", "checkpoint.save_steps=epoch")
    assert runs.train("run", "training.epochs=2", *settings).step == 14  # 50 rows in batches of 8, twice
    assert [row["step"] for row in runs.rows("run") if "eval_loss" in row] == runs.saved("run") == [7, 14]


def test_ema_weights_are_the_average_of_the_saved_ones(runs):
    runs.train("run", "training.ema_decay=0.6", "checkpoint.save_steps=1", stop_at=3)
    config = runs.config("run")
    for parameter in config.model.parameters():
        average = parameter.initial_value(config.seed)
        for step in (1, 2, 3):
            average = 0.6 * average + 0.4 * runs.tensors("run", step)["model", parameter.name]
        assert_allclose(load_weights(runs.folder / "run", ema=True)[parameter.name], average, atol=1e-6)
