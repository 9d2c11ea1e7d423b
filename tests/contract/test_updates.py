"""One update, against arithmetic. See `toys` for the model."""

import math

import numpy as np
import pytest
from pytest import approx

from toys import BIAS, GAIN, Toy, W, batch, draw
from unified_trainer.engine.protocol import EMA, WEIGHTS
from unified_trainer.engine.recipe import FIRST_MOMENT, SECOND_MOMENT
from unified_trainer.evaluation.losses import score

NAN = math.nan


def close(expected):
    return approx(expected, abs=1e-5)


@pytest.mark.parametrize("expected_weight", [8, 3], ids=["known", "guessed"])
def test_micro_batches_are_weighted_by_their_targets(backend, expected_weight):
    toy = Toy(backend)
    [row] = toy.run(draw(batch(1, 1, size=6), batch(*[3] * 6), batch(size=6), weight=expected_weight))
    assert (row["loss"], row["grad_norm"], toy.value()) == close((2.5, 2.5, 0.75))


@pytest.mark.parametrize("batches", [[batch(5, size=3), batch(1, 1, 1)], [batch(5, 1, 1, 1)]])
def test_evaluation_is_weighted_by_targets(backend, batches):
    result = score(Toy(backend).engine, batches, 1)
    assert (result.loss, result.tokens) == close((2.0, 4))
    assert result.metrics()["perplexity"] == approx(7.389, abs=1e-3)


def test_adam_corrects_its_bias(backend):
    toy = Toy(backend, name="adamw")
    toy.run(draw(batch(0.5)))
    assert toy.value() == close(0.9)
    assert (toy.value(W, FIRST_MOMENT), toy.value(W, SECOND_MOMENT)) == approx((0.05, 0.00025), rel=1e-4)


def test_adam_follows_its_coefficients_and_counts_updates_not_steps(backend):
    toy = Toy(backend, name="adamw", beta1=0.5, beta2=0.75, eps=0.1, weight_decay=0.2)
    toy.run(draw(batch(0.5)), draw(batch(NAN)), draw(batch(-2)))
    w, m, v = 1.0, 0.0, 0.0
    for count, gradient in enumerate([0.5, -2], 1):
        m, v = 0.5 * m + 0.5 * gradient, 0.75 * v + 0.25 * gradient**2
        w = w * 0.98 - 0.1 * m / (1 - 0.5**count) / (math.sqrt(v / (1 - 0.75**count)) + 0.1)
    assert toy.value() == close(w)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_decay_spares_biases_and_norm_scales(backend, name):
    toy = Toy(backend, name=name, weight_decay=0.1)
    toy.run(draw(batch(0)))
    assert (toy.value(W), toy.value(BIAS), toy.value(GAIN)) == close((0.99, 1.0, 1.0))


def test_sgd_momentum_carries_the_decay_too(backend):
    toy = Toy(backend, momentum=0.9, weight_decay=0.5)
    toy.run(draw(batch(1)), draw(batch(1)))
    # The first gradient is 1 + 0.5, so w is 0.85; the second is 1 + 0.425.
    assert toy.value() == close(0.85 - 0.1 * (0.9 * 1.5 + 1.425))


@pytest.mark.parametrize(("gradient", "weight"), [(4.0, 0.8), (1.5, 0.85)])
def test_clipping_acts_on_unscaled_gradients(backend, gradient, weight):
    toy = Toy(backend, max_grad_norm=2.0, training={"loss_scale": 1024})
    [row] = toy.run(draw(batch(gradient)))
    assert (row["grad_norm"], row["loss_scale"], toy.value()) == close((gradient, 1024, weight))


@pytest.mark.parametrize(
    "bad", [batch(1, root=0), batch(NAN), batch(math.inf)], ids=["gradient", "nan", "inf"]
)
@pytest.mark.parametrize("optimizer", [{"name": "adamw", "weight_decay": 0.1}, {"momentum": 0.9}])
def test_a_non_finite_micro_batch_skips_the_whole_step(backend, optimizer, bad):
    toy = Toy(backend, training={"ema_decay": 0.5}, **optimizer)

    def state():
        return [toy.value(W, group) for group in (WEIGHTS, EMA, *toy.recipe.slots)]

    good = draw(batch(1), batch(2))
    toy.run(good)
    before = state()
    [row] = toy.run(draw(batch(1), bad))
    assert state() == before
    assert (row["skipped_steps"], toy.engine.read_counters().updates) == (1, 1)
    toy.run(good)
    assert np.isfinite(state()).all()
    assert toy.value() < before[0]


def test_skipping_can_be_turned_off(backend):
    toy = Toy(backend, training={"skip_non_finite": False})
    [row] = toy.run(draw(batch(NAN)))
    assert math.isnan(toy.value())
    assert row["skipped_steps"] == 0


def test_a_dynamic_scale_grows_and_backs_off_down_to_one(backend):
    scaling = {"loss_scale": "dynamic", "initial_loss_scale": 8, "loss_scale_growth_interval": 2}
    toy = Toy(backend, training=scaling)
    rows = toy.run(*(draw(batch(x)) for x in (1, 1, NAN, 1, NAN, NAN, NAN, NAN)))
    assert [row["loss_scale"] for row in rows] == [8, 16, 8, 8, 4, 2, 1, 1]
    assert toy.value() == close(0.7)


def test_ema_follows_the_updated_weights(backend):
    toy = Toy(backend, training={"ema_decay": 0.75})
    toy.run(draw(batch(1)), draw(batch(1)))
    assert toy.value(W, EMA) == close(0.75 * (0.75 + 0.25 * 0.9) + 0.25 * 0.8)


def test_ema_does_not_stall_in_bf16(backend):
    toy = Toy(backend, training={"ema_decay": 0.999, "precision": "bf16"})
    toy.engine.write(WEIGHTS, W, np.full((1, 1), 2, np.float32))
    toy.run(*[draw(batch(0))] * 1000, log_interval=500)
    assert toy.value(W, EMA) == approx(1.632, abs=1e-3)


def test_a_compiled_step_follows_the_schedule(backend):
    rows = Toy(backend).run(*[draw(batch(1))] * 4, rate=lambda step: 0.1 * (1 - (step - 1) / 10))
    assert -np.diff([row["loss"] for row in rows]) == close([0.1, 0.09, 0.08])


def test_dropout_draws_anew_each_step_and_never_in_evaluation(backend):
    toy, same = Toy(backend, dropout=0.5), batch(*np.sqrt(np.arange(64)))
    losses = [row["loss"] for row in toy.run(*[draw(same)] * 3, rate=0)]
    assert [score(toy.engine, [same], 1).loss for _ in range(2)] == close([same["x"].mean()] * 2)
    toy.engine.read(WEIGHTS, W)  # What a save does
    losses += [row["loss"] for row in toy.run(*[draw(same)] * 3, rate=0)]
    assert len(set(losses)) == 6


def test_each_micro_batch_has_a_dropout_mask_of_its_own(backend):
    values = np.sqrt(np.arange(64))
    [row] = Toy(backend, dropout=0.5).run(draw(batch(*values), batch(*-values)))
    assert abs(row["loss"]) > 1e-3  # One mask for both would cancel exactly.


def test_tensors_that_cross_the_boundary_are_copies(backend):
    toy, given = Toy(backend), np.full((1, 1), 3, np.float32)
    toy.engine.write(WEIGHTS, W, given)
    taken = toy.engine.read(WEIGHTS, W)
    toy.run(draw(batch(1)), draw(batch(1)))
    assert (given.item(), taken.item(), toy.value()) == close((3, 3, 2.8))
