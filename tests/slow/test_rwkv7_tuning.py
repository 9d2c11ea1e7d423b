"""DPO, GRPO and distillation on RWKV-7, with all weights, with LoRA and with a tuned state."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

from golden import WEIGHTS_FILE
from objective_runs import overrides
from plain_rwkv7 import plain_logits, random_states, save_states
from support import cross_entropy
from unified_trainer import load_weights
from unified_trainer.jobs.run_objective import SCORES

pytestmark = pytest.mark.slow

PRETRAINED = f"model={{pretrained: {WEIGHTS_FILE}, layers: null, width: null}}"


def settings(runs, kind, trained):
    states = save_states(runs.folder / "states.safetensors", random_states())
    own = {"all": [], "lora": ["model.lora.rank=2"], "state": [f"model.state_tuning={states}"]}[trained]
    eager = ["training.jit_compile=false"] if runs.backend == "mlx" else []
    return [*overrides(runs, kind), PRETRAINED, *own, *eager]


@pytest.mark.parametrize("trained", ["all", "lora", "state"])
def test_dpo_has_the_first_model_as_its_reference(runs, trained):
    runs.train("run", *settings(runs, "dpo", trained))
    first = load_weights(WEIGHTS_FILE) | (random_states() if trained == "state" else {})

    def score(prompt, reply):
        ids = np.array(list((prompt + reply).encode()))
        return -cross_entropy(plain_logits(first, ids[:-1]), ids[1:])[len(prompt) - 1 :].sum()

    pairs = map(json.loads, (runs.folder / "pairs.jsonl").read_text().splitlines())
    expected = [[score(pair["prompt"], pair[side]) for side in ("chosen", "rejected")] for pair in pairs]
    [stored] = load_file(runs.folder / "run" / "checkpoint-4" / SCORES).values()
    np.testing.assert_allclose(stored, expected, rtol=1e-4)
    losses = runs.column("run")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and abs(losses[-1] - math.log(2)) > 1e-3


@pytest.mark.parametrize("trained", ["all", "lora", "state"])
def test_grpo_keeps_its_reference_over_a_pause(runs, trained):
    for name, stop_at in (("whole", None), ("resumed", 2), ("resumed", None)):
        runs.train(name, *settings(runs, "grpo", trained), "objective.beta=0.1", stop_at=stop_at)
    runs.assert_identical("resumed", "whole", 4)
    divergences = runs.column("whole", "kl")
    assert divergences[0] == pytest.approx(0, abs=1e-7) and divergences[-1] > 1e-6


def test_a_state_is_distilled_from_another(runs):
    runs.train("teacher", *settings(runs, "dpo", "state"))
    teacher = f"objective={{type: distill, teacher: {runs.folder / 'teacher'}}}"
    runs.train("run", PRETRAINED, "model.state_tuning=true", teacher, "training.jit_compile=false")
    assert runs.column("run")[-1] < 0.8 * runs.column("run")[0]
