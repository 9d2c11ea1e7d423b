"""RWKV-7 with a tuned state, on every backend, against a plain float64 model."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import decoded_logits
from golden import EXPECTED, TOKENS, WEIGHTS_FILE
from plain_rwkv7 import plain_logits, random_states, save_states
from support import cross_entropy, lively_weights
from unified_trainer import load_weights
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.engine.targets import share_prefixes, with_lookback
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.model_io.rwkv_file import write_rwkv_file
from unified_trainer.models import RWKV7Config


class Tuned(NamedTuple):
    engine: LanguageEngine
    base: dict
    states: dict


@pytest.fixture(scope="module")
def tuned(request, backend, tmp_path_factory):
    """A head of size 8 has no kernel, so it takes the path of `Lookback.recur`, as on a GPU."""
    size, folder = getattr(request, "param", 8), tmp_path_factory.mktemp("tuned")
    model = RWKV7Config(layers=2, width=2 * size, head_size=size)
    base, states = lively_weights(model), random_states(shape=(2, size, size))
    write_rwkv_file(folder / "base", ".safetensors", model, base)
    saved = open_model(save_states(folder / "states", states), LoadOptions(base=folder / "base"))
    return Tuned(load_engine(saved, backend, ema=False), base, states)


@pytest.mark.parametrize("tuned", [8, 32], indirect=True)
def test_every_document_starts_from_the_tuned_state(tuned):
    """They start and end within chunks and on their borders, and one spans three."""
    lengths = [5, 1, 26, 3, 70, 6]
    documents = np.split(np.resize(TOKENS, sum(lengths)), np.cumsum(lengths)[:-1])
    batch = {
        "input_ids": np.concatenate(documents)[None],
        "labels": np.roll(np.concatenate(documents), 1)[None],
        "segment_ids": np.repeat(np.int32(range(1, 7)), lengths)[None],
    }

    def logits(states):
        return np.concatenate([plain_logits(tuned.base | states, ids) for ids in documents])[None]

    assert np.abs(logits(tuned.states) - logits({})).max() > 0.01
    assert_allclose(tuned.engine.outputs(batch)["logits"], logits(tuned.states), rtol=0, atol=1e-4)
    gradients = tuned.engine.gradients(batch)
    assert gradients.keys() == tuned.states.keys()
    for name, direction in random_states(seed=1, shape=next(iter(gradients.values())).shape).items():
        moved = (
            tuned.states | {name: tuned.states[name] + step * direction.astype(float)}
            for step in (1e-5, -1e-5)
        )
        above, below = (cross_entropy(logits(states), batch["labels"]).mean() for states in moved)
        assert (gradients[name] * direction).sum() == pytest.approx((above - below) / 2e-5, rel=2e-3)


def test_replies_to_a_shared_prompt_start_from_the_tuned_state(tuned):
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
    expected = cross_entropy(
        np.stack([plain_logits(tuned.base | tuned.states, ids) for ids in documents]), labels
    )
    found = cross_entropy(tuned.engine.outputs(shared)["logits"], shared["labels"])
    assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_decoding_starts_from_the_tuned_state(tuned):
    expected = np.stack([plain_logits(tuned.base | tuned.states, ids) for ids in TOKENS[:, :8]])
    for prefilled in (5, 0):
        found = decoded_logits(tuned.engine, TOKENS[:, :8], prefilled)
        assert_allclose(found, expected[:, prefilled:], rtol=0, atol=1e-4)


def test_the_plain_model_gives_the_official_logits():
    assert_allclose(
        plain_logits(load_weights(WEIGHTS_FILE), TOKENS[0]), EXPECTED["logits"][0], rtol=0, atol=1e-4
    )
