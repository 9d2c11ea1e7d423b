"""A base that stays packed computes what its decoded weights do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import decoded_logits
from packed_models import packed_twins
from support import MODELS, random_batch
from unified_trainer.engine.protocol import BUFFERS
from unified_trainer.models.lora import LoraConfig

_WIDE = {"width": 64, "ffn_width": 96, "layers": 2}
CASES = {
    "llama-grouped-tied": (_WIDE, {"variant": "dora", "train_tokens": (3, 200)}),
    "gpt2-untied": (_WIDE, {"train_tokens": (3, 200)}),
    "gpt_oss-all": ({"width": 64, "expert_width": 32}, {"targets": ("q_proj", "gate_up_proj", "router")}),
}


def widened(name, lora=True):
    sizes, settings = CASES[name]
    adapter = {"pretrained": "base", "lora": LoraConfig(rank=2, **settings)} if lora else {}
    return type(MODELS[name]).model_validate(MODELS[name].model_dump() | sizes | adapter)


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_the_gradients_are_those_of_the_decoded_base(backend, name):
    model, batch = widened(name), random_batch()
    checkpoints = name == "gpt_oss-all"
    settings = {"jit_compile": backend == "jax", "activation_checkpointing": checkpoints}
    packed, dense = packed_twins(backend, model, **settings)
    assert_allclose(float(packed.evaluate(batch).mean), float(dense.evaluate(batch).mean), rtol=1e-5)
    expected = dense.gradients(batch)
    for key, gradient in packed.gradients(batch).items():
        assert np.linalg.norm(gradient - expected[key]) <= 1e-4 * np.linalg.norm(expected[key]), key
    held, decoded = (
        sum(engine.read(BUFFERS, one.name).nbytes for one in model.parameters() if one.role)
        for engine in (packed, dense)
    )
    assert held < 0.3 * decoded


def test_a_packed_model_without_an_adapter_generates(backend):
    packed, dense = packed_twins(backend, widened("gpt_oss-all", lora=False), jit_compile=backend == "jax")
    tokens = random_batch(1, 9)["input_ids"]
    assert_allclose(decoded_logits(packed, tokens, 7), dense.logits(tokens)[:, 7:], atol=1e-4)
