"""Runs of each objective: they resume exactly, and the micro-batch size changes only rounding."""

import math

import pytest

from objective_runs import overrides

ITERATED = ["objective.num_iterations=2", "objective.beta=0.1", "objective.epsilon=0.01"]


@pytest.mark.parametrize(
    ("kind", "more"), [("dpo", []), pytest.param("distill", [], marks=pytest.mark.slow), ("grpo", ITERATED)]
)
def test_a_run_resumes_exactly_and_micro_batches_change_only_rounding(runs, kind, more):
    settings = overrides(runs, kind, "data.validation_fraction=0.2", "evaluation.eval_steps=2", *more)
    runs.train("whole", *settings)
    runs.train("parts", *settings, stop_at=3)
    runs.train("parts", *settings)
    runs.assert_identical("whole", "parts", 4)
    assert min(runs.column("whole", "grad_norm")) > 1e-3

    runs.train("micro", *settings, "training.micro_batch_size=2")
    runs.assert_close("micro", "whole", 1e-4)
    first, second = runs.rows("whole")[:2]
    if kind == "dpo":
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    if kind == "grpo":
        assert (first["kl"], first["clip_ratio"]) == (pytest.approx(0, abs=1e-6), 0)
        assert second["kl"] > 1e-6 and second["clip_ratio"] > 0 and second["reward"] == first["reward"]
        assert first["entropy"] == pytest.approx(math.log(256), abs=0.05)


def test_a_loss_of_ones_own_on_tokens_trains_as_the_built_in_one(runs):
    settings = ["training.max_steps=2", "data.validation_fraction=0.1"]
    runs.train("built in", *settings)
    runs.train("own", *settings, "objective={type: custom, loss: 'objective_runs:own_cross_entropy'}")
    for own, expected in zip(runs.numbers("own"), runs.numbers("built in"), strict=True):
        assert {name: own[name] for name in expected} == pytest.approx(expected, rel=1e-4)
