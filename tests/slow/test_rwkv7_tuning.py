"""Whole runs of RWKV-7 with LoRA and with a tuned state, under each objective."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from golden import BATCH, TOKENS, WEIGHTS_FILE
from objective_runs import overrides
from plain_rwkv7 import plain_logits, random_states, save_states
from support import cross_entropy
from unified_trainer import InputError, RunError, export, load_weights
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.jobs.train.objective import SCORES
from unified_trainer.model_io.loading import open_model

pytestmark = pytest.mark.slow

BASE = load_weights(WEIGHTS_FILE)
PRETRAINED = f"model={{pretrained: {WEIGHTS_FILE}, layers: null, width: null}}"


def settings(runs, kind, trained):
    states = save_states(runs.folder / "states.safetensors", random_states())
    own = {"all": [], "lora": ["model.lora.rank=2"], "state": [f"model.state_tuning={states}"]}[trained]
    eager = ["training.jit_compile=false"] if runs.backend == "mlx" else []
    return [*overrides(runs, kind), PRETRAINED, *own, *eager]


@pytest.mark.parametrize("trained", ["all", "lora", "state"])
def test_dpo_has_the_first_model_as_its_reference(runs, backend, trained):
    runs.train("run", *settings(runs, "dpo", trained))
    first = BASE | (random_states() if trained == "state" else {})

    def score(prompt, reply):
        ids = np.array(list((prompt + reply).encode()))
        return -cross_entropy(plain_logits(first, ids[:-1]), ids[1:])[len(prompt) - 1 :].sum()

    pairs = map(json.loads, (runs.folder / "pairs.jsonl").read_text().splitlines())
    expected = [[score(pair["prompt"], pair[side]) for side in ("chosen", "rejected")] for pair in pairs]
    [stored] = load_file(runs.folder / "run" / "checkpoint-4" / SCORES).values()
    assert_allclose(stored, expected, rtol=1e-4)
    losses = runs.column("run")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and abs(losses[-1] - math.log(2)) > 1e-3


@pytest.mark.parametrize("trained", ["all", "lora", "state"])
def test_grpo_keeps_its_reference_over_a_pause(runs, backend, trained):
    for name, stop_at in (("whole", None), ("resumed", 2), ("resumed", None)):
        runs.train(name, *settings(runs, "grpo", trained), "objective.beta=0.1", stop_at=stop_at)
    runs.assert_identical("resumed", "whole", 4)
    divergences = runs.column("whole", "kl")
    assert divergences[0] == pytest.approx(0, abs=1e-7) and divergences[-1] > 1e-6


def test_grpo_notices_that_its_first_states_have_changed(runs):
    own = *settings(runs, "grpo", "state"), "objective.beta=0.1"
    runs.train("run", *own, stop_at=1)
    save_states(runs.folder / "states.safetensors", random_states(seed=1))
    with pytest.raises(InputError, match=r"states.safetensors are not those of the reference"):
        runs.train("run", *own)


def test_a_state_is_distilled_from_another(runs):
    runs.train("teacher", *settings(runs, "dpo", "state"))
    teacher = f"objective={{type: distill, teacher: {runs.folder / 'teacher'}}}"
    runs.train("run", PRETRAINED, "model.state_tuning=true", teacher, "training.jit_compile=false")
    assert runs.column("run")[-1] < 0.8 * runs.column("run")[0]


def test_lora_and_a_state_train_over_a_quantized_base(runs, backend):
    lora = "model.lora={rank: 2, variant: dora, also_train: [w1, ln_x], train_tokens: [116]}"
    settings = (PRETRAINED, lora, "model.state_tuning=true", "model.quantization.bits=8")
    eager = ["training.jit_compile=false"] if backend == "mlx" else []  # MLX takes a minute to build a step.
    runs.train("run", *settings, *eager, "training.max_steps=3")
    merged = load_weights(runs.folder / "run")
    for name in ("att.w1", "att.ln_x.weight", "att.time_state", "att.key.weight", "ffn.value.weight"):
        assert np.abs(merged[f"blocks.0.{name}"] - BASE.get(f"blocks.0.{name}", 0)).max() > 0.01, name
    for name in ("blocks.0.att.w2", "blocks.1.ln1.bias", "blocks.1.att.x_r"):
        assert np.array_equal(merged[name], BASE[name]), name
    assert np.flatnonzero((merged["emb.weight"] != BASE["emb.weight"]).any(1)).tolist() == [116]
    engine = load_engine(open_model(runs.folder / "run"), backend, ema=False)
    assert_allclose(
        engine.logits(BATCH["input_ids"])[0], plain_logits(merged, TOKENS[0, :-1]), rtol=0, atol=2e-4
    )


def test_verify_sees_a_transposed_state(tmp_path):
    right = save_states(tmp_path / "right", random_states())
    wrong = save_states(
        tmp_path / "wrong", {name: x.swapaxes(1, 2).copy() for name, x in random_states().items()}
    )
    export(wrong, tmp_path / "states.pth", base=WEIGHTS_FILE, adapter=True, verify=True)
    with pytest.raises(RunError, match="does not behave like"):
        export(right, tmp_path / "states.pth", base=WEIGHTS_FILE, verify=True)
