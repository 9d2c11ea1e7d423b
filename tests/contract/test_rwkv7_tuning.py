"""RWKV-7 under LoRA and with a tuned state, on every backend, against a plain float64 model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import decoded_logits
from golden import BATCH, EXPECTED, TOKENS, WEIGHTS_FILE
from plain_rwkv7 import plain_logits, random_states, save_states
from support import cross_entropy
from unified_trainer import load_weights
from unified_trainer.engine.targets import share_prefixes, with_lookback
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import LoadOptions, open_model

BASE, STATES = load_weights(WEIGHTS_FILE), random_states()
PRETRAINED = f"model={{pretrained: {WEIGHTS_FILE}, layers: null, width: null}}"


@pytest.fixture(scope="module")
def engine(backend, tmp_path_factory):
    file = save_states(tmp_path_factory.mktemp("states") / "states.safetensors", STATES)
    return load_engine(open_model(file, LoadOptions(base=WEIGHTS_FILE)), backend, ema=False)


def test_every_document_starts_from_the_tuned_state(engine):
    """They start and end within chunks and on their borders, and one spans three."""
    lengths = [5, 1, 26, 3, 70, 6]
    documents = np.split(np.resize(TOKENS, sum(lengths)), np.cumsum(lengths)[:-1])
    batch = {
        "input_ids": np.concatenate(documents)[None],
        "labels": np.roll(np.concatenate(documents), 1)[None],
        "segment_ids": np.repeat(np.int32(range(1, 7)), lengths)[None],
    }

    def logits(states):
        return np.concatenate([plain_logits(BASE | states, ids) for ids in documents])[None]

    assert np.abs(logits(STATES) - logits({})).max() > 0.1
    assert_allclose(engine.outputs(batch)["logits"], logits(STATES), rtol=0, atol=1e-4)
    gradients = engine.gradients(batch)
    assert gradients.keys() == STATES.keys()
    for name, direction in random_states(seed=1).items():
        moved = (STATES | {name: STATES[name] + step * direction.astype(float)} for step in (1e-5, -1e-5))
        above, below = (cross_entropy(logits(states), batch["labels"]).mean() for states in moved)
        assert (gradients[name] * direction).sum() == pytest.approx((above - below) / 2e-5, rel=2e-3)


def test_replies_to_a_shared_prompt_start_from_the_tuned_state(engine):
    prompt, replies = TOKENS[0, :9], (TOKENS[0, 9:16], TOKENS[1, 9:16])
    documents = [np.append(prompt, reply) for reply in replies]
    labels = np.int32([np.append([-100] * 9, np.roll(reply, 1)) for reply in replies])
    batch = {
        "input_ids": np.concatenate(documents)[None],
        "labels": labels.reshape(1, -1),
        "segment_ids": np.repeat(np.int32([[1, 2]]), 16, 1),
        "position_ids": np.tile(np.arange(16, dtype=np.int32), 2)[None],
    }
    shared = with_lookback(share_prefixes(batch, 4))
    assert "spread" in shared
    expected = cross_entropy(np.stack([plain_logits(BASE | STATES, ids) for ids in documents]), labels)
    found = cross_entropy(engine.outputs(shared)["logits"], shared["labels"])
    assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_decoding_starts_from_the_tuned_state(engine):
    expected = np.stack([plain_logits(BASE | STATES, ids) for ids in TOKENS[:, :8]])
    for prefilled in (5, 0):
        found = decoded_logits(engine, TOKENS[:, :8], prefilled)
        assert_allclose(found, expected[:, prefilled:], rtol=0, atol=1e-4)


def test_lora_and_a_state_train_over_a_quantized_base(runs, backend):
    lora = "model.lora={rank: 2, variant: dora, also_train: [w0, ln_x], train_tokens: [116]}"
    settings = (PRETRAINED, lora, "model.state_tuning=true", "model.quantization.bits=8")
    eager = ["training.jit_compile=false"] if backend == "mlx" else []  # MLX takes a minute to build a step.
    runs.train("run", *settings, *eager, "training.max_steps=3")
    merged = load_weights(runs.folder / "run")
    for name in ("att.w0", "att.ln_x.weight", "att.time_state", "att.key.weight", "ffn.value.weight"):
        assert np.abs(merged[f"blocks.0.{name}"] - BASE.get(f"blocks.0.{name}", 0)).max() > 0.01, name
    for name in ("blocks.0.att.w2", "blocks.1.ln1.bias", "blocks.1.att.x_r"):
        assert np.array_equal(merged[name], BASE[name]), name
    assert np.flatnonzero((merged["emb.weight"] != BASE["emb.weight"]).any(1)).tolist() == [116]
    engine = load_engine(open_model(runs.folder / "run"), backend, ema=False)
    assert_allclose(
        engine.logits(BATCH["input_ids"])[0], plain_logits(merged, TOKENS[0, :-1]), rtol=0, atol=2e-4
    )


def test_the_plain_model_gives_the_official_logits():
    assert_allclose(plain_logits(BASE, TOKENS[0]), EXPECTED["logits"][0], rtol=0, atol=1e-4)
