"""A run that has died stops, says why, and keeps its last sound checkpoint."""

import math

import numpy as np
import pytest

from toys import Toy, batch, draw
from unified_trainer import RunError, load_weights
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan

DOOMED = (
    "optimizer.weight_decay=3e3",
    "training.max_steps=60",
    "checkpoint={save_steps: 1, save_total_limit: 1}",
)
"""Each step multiplies the weights by up to 29, so the run dies after a few sound ones."""


@pytest.mark.parametrize("skips", [True, False])
def test_a_run_that_has_died_stops_early_and_keeps_its_last_sound_checkpoint(runs, skips):
    settings = *DOOMED, f"training.skip_non_finite={skips}", f"checkpoint.save_async={skips}"
    with pytest.raises(RunError, match=r"has died .*(not finite at 21|NaN).*branch_from") as death:
        runs.train("run", *settings)
    failed = runs.failures("run")
    assert len(failed) < 40
    # The step after it is the last that did not fail.
    assert runs.saved("run") == [sound := failed.index(True) - 1]
    assert f"checkpoint-{sound}`" in str(death.value)
    assert all(np.isfinite(tensor).all() for tensor in load_weights(runs.folder / "run").values())


@pytest.mark.parametrize("stop_at", [None, 8])
def test_a_run_whose_loss_explodes_has_died_although_it_stays_finite(runs, stop_at):
    ruinous = "optimizer={learning_rate: 3e4, warmup_steps: 40}"
    with pytest.raises(RunError, match=r"has died .* the loss was over 100"):
        runs.train("run", ruinous, *DOOMED[1:], stop_at=stop_at)
    assert None not in runs.column("run", "loss")[:8]
    assert runs.saved("run") == []


def cause_of_death(backend, values, *, rate=0.001, **training):
    toy = Toy(backend, training=training)
    health = Health(toy.engine, toy.recipe.rule, 0)
    plan = Plan(0, rate if callable(rate) else lambda _: rate, len(values))
    Loop(toy.engine, [draw(batch(x)) for x in values], plan, LoopState(), health=health).run()
    return health.cause_of_death


def test_bad_batches_are_no_death_unless_they_are_most(backend):
    assert cause_of_death(backend, [math.nan, 1, 1, math.nan, 1] * 12 + [1] * 20 + [math.nan] * 3) is None
    assert "not finite at" in cause_of_death(backend, [math.nan, 1, math.nan] * 20)
    assert "at 4 of its last 6" in cause_of_death(backend, [1, 1, *[math.nan] * 4])


def test_a_dynamic_loss_scale_that_settles_is_no_death(backend):
    """The norm of the scaled gradient overflows fp32 in over 30 steps."""
    scaling = {"loss_scale": "dynamic", "initial_loss_scale": 2.0**64}
    assert cause_of_death(backend, [1e10] * 45, rate=1e-12, **scaling) is None


def test_weights_that_are_ruined_just_before_the_end_are_noticed(backend):
    cause = cause_of_death(backend, [10] * 50, rate=lambda step: 1e37 if step == 49 else 0.001)
    assert "now is so on an earlier batch too" in cause
