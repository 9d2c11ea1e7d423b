"""Stopping, continuing and branching."""

import logging
import shutil

import pytest
from numpy.testing import assert_allclose

from support import FIXTURES, cli, flip_a_byte, snapshot, write_text
from unified_trainer import InputError, load_config, train

EVERYTHING = (
    "model.dropout=0.5",
    "training.ema_decay=0.9",
    "training.micro_batch_size=4",
    "training.max_steps=20",
    "data.validation_fraction=0.1",
    "evaluation.eval_steps=6",
)


@pytest.mark.parametrize(
    "variant",
    [(), ("model.type=gpt2", "optimizer.name=sgd", "optimizer.momentum=0.9", "checkpoint.save_async=true")],
    ids=["llama-adamw", "tied-gpt2-sgd-background"],
)
def test_resuming_is_bit_identical(runs, variant):
    settings = (*EVERYTHING, *variant)
    runs.train("whole", *settings)
    runs.train("broken", *settings, stop_at=3)
    new_process = cli("train", *runs.arguments("broken", *settings), "--stop-at", 8)  # The end of an epoch
    assert new_process.returncode == 0, new_process.stderr
    assert "Paused at step 8" in new_process.stdout
    runs.train("broken", *settings, stop_at=13)
    runs.train("broken", *settings)
    runs.assert_identical("broken", "whole", 20)


def test_a_resume_keeps_the_schedule_and_may_change_free_fields(runs):
    linear = ("optimizer.schedule=linear", "optimizer.learning_rate=0.1", "optimizer.warmup_steps=0")
    runs.train("run", *linear, "training.max_steps=10", stop_at=4)
    shutil.move(runs.folder / "run", runs.folder / "moved")
    elsewhere = shutil.copy(runs.text, runs.folder / "elsewhere.txt")
    free = (
        "backend=auto",
        f"data.train={elsewhere}",
        "training.micro_batch_size=2",
        "training.precision=bf16",
    )
    runs.train("moved", *linear, *free, "training.max_steps=6")
    assert runs.column("moved", "learning_rate") == pytest.approx([0.1, 0.09, 0.08, 0.07, 0.06, 0.05])
    assert set(runs.column("moved", "backend")) == {runs.backend}


def test_a_longer_run_never_moves_the_rate_silently(runs):
    runs.train("run", "training.max_steps=5")
    with pytest.raises(InputError, match=r"schedule_steps=7.*branch_from"):
        runs.train("run", "training.max_steps=7")
    runs.train("run", "training.max_steps=7", "optimizer.schedule_steps=7")
    assert runs.column("run", "learning_rate")[5] == pytest.approx(0.005)  # Half-way down the cosine


def test_a_damaged_checkpoint_is_set_aside_for_good(runs, caplog):
    settings = ("checkpoint.save_steps=2", "checkpoint.save_total_limit=2")
    runs.train("whole", *settings)
    runs.train("run", *settings, stop_at=6)
    flip_a_byte(runs.folder / "run" / "checkpoint-6" / "optimizer.exp_avg.safetensors")
    with caplog.at_level(logging.WARNING, "unified_trainer"):
        runs.train("run", *settings)
    assert "checkpoint-6 is damaged: optimizer.exp_avg.safetensors" in caplog.text
    assert (runs.folder / "run" / "checkpoint-6.damaged" / "manifest.json").exists()
    assert runs.saved("run") == [10, 12]
    runs.assert_identical("run", "whole", 12)


def test_a_branch_keeps_the_state_and_the_place_in_the_data(runs):
    runs.train("parent", "checkpoint.save_steps=1")
    before = snapshot(runs.folder / "parent")
    settings = (
        f"checkpoint.branch_from={runs.folder / 'parent' / 'checkpoint-5'}",
        "optimizer.learning_rate=1e-3",
    )
    runs.train("branch", *settings, stop_at=6)
    assert snapshot(runs.folder / "parent") == before

    [row] = runs.rows("branch")
    assert (row["step"], row["loss"]) == (6, runs.column("parent")[5])
    start, fast, slow = runs.tensors("parent", 5), runs.tensors("parent", 6), runs.tensors("branch", 6)
    for key in start:
        if key[0] == "model":  # The same moments and a tenth of the rate give a tenth of the update.
            assert_allclose(slow[key] - start[key], (fast[key] - start[key]) / 10, atol=2e-7)
        else:
            assert_allclose(slow[key], fast[key], rtol=0, atol=0 if runs.is_exact("branch", 6) else 1e-7)

    shutil.rmtree(runs.folder / "parent")
    assert runs.train("branch", *settings).step == 12
    assert runs.manifest("branch", 12)["parent"]["step"] == 5


def test_a_branch_may_skip_batches_or_change_the_batch_size_and_data(runs):
    def position(name):
        source = runs.manifest(name, 4)["data"]["sources"]["train"]
        return source["epoch"], source["row"]

    runs.train("parent", stop_at=3)
    parent = f"checkpoint.branch_from={runs.folder / 'parent'}"
    runs.train(
        "skips", parent, "data.skip_steps=2", "training.batch_size=4", "training.ema_decay=0.5", stop_at=4
    )
    assert position("skips") == (0, 3 * 8 + 2 * 4 + 4)
    now, then = runs.tensors("skips", 4), runs.tensors("parent", 3)
    head = "lm_head.weight"
    assert_allclose(now["ema", head], (then["model", head] + now["model", head]) / 2, atol=1e-7)
    runs.train("anneals", parent, f"data.train={write_text(runs.folder / 'new.txt', 700)}", stop_at=4)
    assert position("anneals") == (0, 8)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_run_saved_in_format_1_goes_on(runs, backend, monkeypatch, sharded):
    """In a session with one extra, this also shows that a checkpoint needs no other framework."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", runs.folder / "v1"))
    if sharded:
        shutil.rmtree("run/checkpoint-8")
        shutil.copytree(FIXTURES / "sharded-v1", "run", dirs_exist_ok=True)
    train(load_config("run/config.yaml", f"backend={backend}"), progress=False)
    # The losses of Transformers' Llama under torch's AdamW; `cross/test_transformers.py` recomputes them.
    expected = [float(line) for line in (FIXTURES / "v1" / "losses.txt").read_text().split()]
    assert_allclose(runs.column("v1/run"), expected, atol=1e-4)
