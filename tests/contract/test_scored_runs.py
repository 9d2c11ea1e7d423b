"""Tasks and samples during training, on each backend."""

import shutil

import numpy as np
import pytest

from scoring import OFTEN, PROMPTS, SAMPLES, samples_of, tasks_setting, write_task
from unified_trainer.jobs.generate import generate


def test_they_change_no_bit_of_a_run_and_go_on_as_if_it_had_not_stopped(runs):
    plain = *OFTEN, "model.dropout=0.2", "training.max_steps=8"
    task = write_task(runs.folder / "task.jsonl")
    tasks = tasks_setting(task, "scoring:fingerprint", "scoring:restless", "choice")
    scored = *plain, *SAMPLES, tasks, "evaluation.score_at_start=true"
    runs.train("plain", *plain)
    runs.train("scored", *scored)
    shutil.copytree(runs.folder / "scored", runs.folder / "resumed")
    shutil.rmtree(runs.folder / "resumed" / "checkpoint-8")
    runs.train("resumed", *scored)
    runs.assert_identical("resumed", "scored", 8)
    if not runs.is_exact("plain", 8):
        pytest.skip("The rest needs a device that repeats itself.")
    with_them, without = runs.tensors("scored", 8), runs.tensors("plain", 8)
    assert [key for key in without if without[key].tobytes() != with_them[key].tobytes()] == []
    assert [row for row in runs.rows("scored") if "loss" in row] == runs.rows("plain")

    samples = samples_of(runs.folder / "scored")
    assert samples == samples_of(runs.folder / "resumed")
    assert [(row["step"], row["prompt"]) for row in samples] == [
        (n, one) for n in (0, 4, 8) for one in PROMPTS
    ]
    assert len(set(runs.column("scored", "eval_words_restless"))) == 3
    last = runs.folder / "scored" / "checkpoint-8"
    assert samples[-1]["completion"] == generate(last, PROMPTS[-1], max_tokens=6, temperature=0)
    assert samples[-1]["completion"] != samples[2]["completion"]
    assert np.isfinite(runs.column("scored", "eval_words_choice_stderr")).all()
