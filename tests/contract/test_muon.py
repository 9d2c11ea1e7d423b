"""Muon against its definition, through the singular values and in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import MODELS, language_engine, lively_weights, orthogonal, random_batch
from unified_trainer import InputError
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.data.feed import make_step_batch
from unified_trainer.engine.protocol import WEIGHTS, Step
from unified_trainer.engine.recipe import FIRST_MOMENT, MOMENTUM, Recipe

RATE, DECAY, MOMENTUM_FACTOR = 0.02, 0.5, 0.8


@pytest.mark.parametrize(("family", "left_out"), [("llama-grouped-tied", "o_proj"), ("gpt2", "attn.c_proj")])
def test_inner_matrices_follow_muon_and_the_rest_adamw(backend, family, left_out):
    model, batch = MODELS[family], random_batch()
    settings = OptimizerConfig(
        name="muon", momentum=MOMENTUM_FACTOR, weight_decay=DECAY, max_grad_norm=None, adamw_layers=[left_out]
    )
    engine = language_engine(backend, model, Recipe.create(model.trained(), settings, TrainingConfig()))
    weights = {name: value.astype(np.float64) for name, value in lively_weights(model).items()}
    in_blocks = [name for name in weights if (".h." in name or ".layers." in name) and left_out not in name]
    momenta = {name: 0 for name in in_blocks if weights[name].ndim == 2}
    assert set(engine.layouts()[MOMENTUM].stored) == set(momenta)
    assert set(engine.layouts()[FIRST_MOMENT].stored) == set(weights) - set(momenta)
    for number in (1, 2):
        gradients = engine.gradients(batch)
        engine.step(Step(number, make_step_batch([batch], None), RATE, [0]))
        for name in momenta:
            momenta[name] = MOMENTUM_FACTOR * momenta[name] + gradients[name].astype(np.float64)
            direction = orthogonal(gradients[name] + MOMENTUM_FACTOR * momenta[name])
            size = 0.2 * max(direction.shape) ** 0.5
            weights[name] = weights[name] * (1 - RATE * DECAY) - RATE * size * direction
            assert_allclose(engine.read(WEIGHTS, name), weights[name], atol=1e-5, err_msg=name)
        if number == 1:  # Adam's first step is the gradient's sign.
            name = next(iter(weights))
            expected = weights[name] * (1 - RATE * DECAY) - RATE * gradients[name] / (
                abs(gradients[name]) + 1e-8
            )
            assert_allclose(engine.read(WEIGHTS, name), expected, atol=1e-3)


def test_a_run_with_muon_continues_exactly(runs):
    runs.train("whole", "optimizer.name=muon")
    runs.train("broken", "optimizer.name=muon", stop_at=5)
    runs.train("broken", "optimizer.name=muon")
    runs.assert_identical("whole", "broken", 12)


def test_a_layer_that_does_not_exist_is_refused(runs):
    with pytest.raises(InputError, match="adamw_layers` has `dense`"):
        runs.train("run", "optimizer.name=muon", "optimizer.adamw_layers=[dense]")
