"""Replies that share a prompt in models with recurrent layers, against replies that each have their own."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from objective_cases import assert_same_gradients, replies_to
from support import MODELS, inference_recipe, language_engine
from unified_trainer.engine.protocol import WEIGHTS
from unified_trainer.engine.targets import SHARED
from unified_trainer.models.lookback import SPREAD
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import TokenObjective

pytestmark = pytest.mark.slow

GROUPS = [(40, 35, 1, 9, 20), (2, 7, 3), (5, 6)]
"""The lengths of a prompt and its replies: longer than a chunk, shorter than a convolution, and alone."""
SETTINGS = {
    "plain": ({}, 2e-4),
    "lora": ({}, 2e-4),
    "checkpointing": ({"activation_checkpointing": True, "jit_compile": True}, 2e-4),
    "bf16": ({"precision": "bf16"}, 5e-2),
}
"""Each with its tolerance, which is a few roundings of its precision."""
CASES = list(product(["rwkv7", "qwen3_5_moe-all"], SETTINGS))


class LogLikelihood(TokenObjective):
    is_token_mean = False


def engine_of(backend, name, setting="plain"):
    changes = {"pretrained": "base", "lora": {"rank": 2}} if setting == "lora" else {}
    model = type(MODELS[name]).model_validate(MODELS[name].model_dump() | changes)
    engine = language_engine(backend, model, replace(inference_recipe(model), **SETTINGS[setting][0]))
    random = np.random.RandomState(0)
    for one in model.trained() if changes else ():
        engine.write(WEIGHTS, one.name, random.normal(0, 0.2, one.shape).astype(np.float32))
    engine.use_objective(LogLikelihood())
    return engine


def check_against_unshared(engine, groups, tolerance):
    rows = [Row(replies_to(*lengths, seed=seed)) for seed, lengths in enumerate(groups)]
    [shared], [unshared] = (ReplyBatcher(len(rows), shares).batches(rows) for shares in (True, False))
    assert shared["segment_ids"][0, 0] == SHARED and SPREAD not in unshared
    found, expected = (engine.token_values(one)[one["token_weights"] > 0] for one in (shared, unshared))
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    gradients = engine.gradients(shared)
    assert_same_gradients(gradients, engine.gradients(unshared), tolerance)
    np.testing.assert_equal(engine.gradients(shared), gradients)
    return shared


@pytest.mark.parametrize(("name", "setting"), CASES)
def test_sharing_a_prompt_changes_only_the_rounding(backend, name, setting):
    check_against_unshared(engine_of(backend, name, setting), GROUPS, SETTINGS[setting][1])


def test_spread_rows_as_wide_as_the_batch_outlast_its_trimming(backend):
    batch = check_against_unshared(engine_of(backend, "rwkv7"), [(21, 40, 40)], 2e-4)
    assert batch[SPREAD].shape[:2] == batch["labels"].shape
