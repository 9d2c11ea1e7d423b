"""What every built-in model does on every backend. Transformers' numbers are compared in `cross`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import (
    EVERY_LAYER,
    MODELS,
    cross_entropy,
    inference_recipe,
    language_engine,
    lively_weights,
    random_batch,
)
from unified_trainer import RunConfig
from unified_trainer.engine.protocol import WEIGHTS


@pytest.fixture(params=EVERY_LAYER, scope="module")
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def engine(backend, model):
    return language_engine(backend, model)


def test_the_parameters_are_the_cores(engine, model):
    values = lively_weights(model)
    weights = {parameter.name: values[parameter.name] for parameter in model.trained()}
    assert {name: gradient.shape for name, gradient in engine.gradients(random_batch()).items()} == {
        name: weight.shape for name, weight in weights.items()
    }
    assert all(np.array_equal(engine.read(WEIGHTS, name), weight) for name, weight in weights.items())


def test_the_loss_is_the_mean_over_targets(engine):
    batch = random_batch()
    losses = cross_entropy(engine.outputs(batch)["logits"], batch["labels"])
    assert_allclose(list(map(float, engine.evaluate(batch)[:2])), [losses.mean(), 40], rtol=1e-5)


def test_the_loss_keeps_the_small_terms_of_a_large_vocabulary(backend):
    """Over Gemma's number of ids, a plain running sum of the exponentials would be 4e-4 off."""
    model = MODELS["llama"].model_copy(update={"layers": 1, "vocab_size": 2**18})
    engine, batch = (
        language_engine(backend, model, replace(inference_recipe(model), jit_compile=backend == "jax")),
        random_batch(rows=1, length=8),
    )
    engine.write(WEIGHTS, "lm_head.weight", 3 * engine.read(WEIGHTS, "lm_head.weight"))
    losses = cross_entropy(engine.outputs(batch)["logits"], batch["labels"])
    assert float(engine.evaluate(batch).mean) == pytest.approx(losses.mean(), abs=5e-5)


def test_a_document_in_a_pack_scores_as_it_does_alone(engine):
    def logits_of_second(first):
        batch = {
            "input_ids": [[*first, 8, 9, 10, 11]],
            "position_ids": [[0, 1, 2, 0, 1, 2, 3]],
            "segment_ids": [[1, 1, 1, 2, 2, 2, 2]],
        }
        return engine.outputs({name: np.array(value, np.int32) for name, value in batch.items()})["logits"][
            :, 3:
        ]

    alone = engine.outputs({"input_ids": np.array([[8, 9, 10, 11]], np.int32)})["logits"]
    assert_allclose(logits_of_second([5, 6, 7]), alone, rtol=1e-5, atol=1e-5)
    assert_allclose(logits_of_second([50, 60, 70]), alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.04), ("fp16", 0.005)])
def test_mixed_precision_rounds_the_products_and_nothing_else(backend, engine, model, precision, tolerance):
    """bf16 rounds each product's inputs by up to 2^-8 and fp16 by 2^-11. This allows ten times that.

    A router's near ties may fall the other way, so with experts it is the median token that counts.
    """
    if precision == "fp16" and model.fp16_problem:
        with pytest.raises(ValueError, match="is fp16"):
            RunConfig(output_dir="run", model=model, data={"train": "a.txt"}, training={"precision": "fp16"})
        return
    mixed = language_engine(backend, model, replace(inference_recipe(model), precision=precision))
    exact, rounded = (list(one.outputs(random_batch()).values()) for one in (engine, mixed))
    assert np.array_equal(exact[0], rounded[0])
    errors = np.abs(exact[-1] - rounded[-1]).max(-1)
    error = np.median(errors) if model.architecture().has_experts else errors.max()
    assert 1e-4 < error < tolerance * np.abs(exact[-1]).max()
