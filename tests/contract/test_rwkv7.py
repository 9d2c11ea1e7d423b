"""RWKV-7 on every backend, against the official implementation's outputs."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import decoded_logits
from golden import BATCH, EXPECTED, TOKENS, WEIGHTS_FILE, assert_gradients
from support import inference_recipe, language_engine, random_batch
from unified_trainer import load_weights
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config

RWKV = "model={type: rwkv7, width: 32, heads: 1}"


@pytest.fixture(scope="module")
def engine(backend):
    return load_engine(open_model(WEIGHTS_FILE), backend, ema=False)


def test_the_official_logits_loss_and_gradients(engine):
    assert_allclose(engine.outputs({"input_ids": TOKENS})["logits"], EXPECTED["logits"], rtol=0, atol=1e-4)
    assert float(engine.evaluate(BATCH)[0]) == pytest.approx(EXPECTED["loss"], abs=1e-4)
    assert_gradients(engine.gradients(BATCH), EXPECTED)


def test_documents_in_a_pack_get_their_official_logits(engine):
    packed = {"input_ids": TOKENS.reshape(1, 74), "segment_ids": np.repeat(np.int32([[1, 2]]), 37, 1)}
    assert_allclose(
        engine.outputs(packed)["logits"], EXPECTED["logits"].reshape(1, 74, -1), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("length", [37, 200])
def test_whole_split_and_token_by_token_agree(backend, length):
    model = RWKV7Config(layers=2, width=32, head_size=32, norm_eps=1e-2, group_norm_eps=1e-1)
    engine, tokens = language_engine(backend, model), random_batch(2, length)["input_ids"]
    whole = engine.outputs({"input_ids": tokens})["logits"]
    for prefilled in (18, 0):
        assert_allclose(decoded_logits(engine, tokens, prefilled), whole[:, prefilled:], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["norm_eps", "group_norm_eps"])
def test_each_epsilon_is_used(backend, name):
    batch, sizes = random_batch(1, 1), {"layers": 1, "width": 32, "head_size": 32}
    usual, other = (language_engine(backend, RWKV7Config(**sizes, **eps)) for eps in ({}, {name: 10.0}))
    assert np.abs(usual.logits(batch["input_ids"]) - other.logits(batch["input_ids"])).max() > 0.01


def test_bf16_rounds_but_stays_close(backend):
    model = RWKV7Config(layers=2, width=32, head_size=32)
    exact, rounded = (
        language_engine(backend, model, replace(inference_recipe(model), precision=precision)).gradients(
            random_batch()
        )
        for precision in ("fp32", "bf16")
    )
    for name in ("emb.weight", "blocks.0.att.w0", "blocks.1.att.v1"):
        assert 1e-4 < np.linalg.norm(rounded[name] - exact[name]) / np.linalg.norm(exact[name]) < 0.2, name


def test_a_step_from_official_weights_follows_the_official_groups(runs, backend):
    """Adam's first step is the rate times the gradient's sign; the decay takes rate x 0.5 of a weight."""
    settings = "optimizer={learning_rate: 0.01, weight_decay: 0.5, warmup_steps: 0, eps: 1e-18}"
    model = f"model={{pretrained: {WEIGHTS_FILE}, layers: null, width: null}}"
    compiling = "false" if backend == "mlx" else "auto"  # MLX takes a minute to build this one step.
    runs.train("run", model, settings, f"training.jit_compile={compiling}", stop_at=1)
    before, after = load_weights(WEIGHTS_FILE), load_weights(runs.folder / "run")
    for name in ("w0", "a0", "w1", "r_k", "key.weight"):
        rate, decays = 0.02 if name == "w0" else 0.01, name == "key.weight"
        old, new = (weights[f"blocks.1.att.{name}"] for weights in (before, after))
        assert_allclose(np.abs(new - old * (1 - 0.005 * decays)), rate, rtol=1e-3, err_msg=name)


def test_a_run_learns_and_resumes_bit_for_bit(runs):
    for name, stop_at in (("whole", None), ("resumed", 5), ("resumed", None)):
        runs.train(name, RWKV, "model.dropout=0.1", stop_at=stop_at)
    runs.assert_identical("resumed", "whole", 12)
    assert runs.column("whole")[-1] < 3
