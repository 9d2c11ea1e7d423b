"""A run changes backends, and its numbers do not notice."""

import itertools
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import Runs

BACKENDS = ("jax", "torch", "lightning", "mlx")
COMMON = ("model.layers=2", "model.width=32", "training.max_steps=30", "training.ema_decay=0.9")
RECIPES = {
    "llama-adamw": (*COMMON, "model.kv_heads=1"),
    "gpt2-sgd": (*COMMON, "model.type=gpt2", "optimizer.name=sgd", "optimizer.momentum=0.9"),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_any_backend_continues_any_other(tmp_path, text, recipe):
    runs, settings = Runs(tmp_path, text, "auto"), RECIPES[recipe]
    runs.train("whole", *settings, "backend=torch")
    whole = runs.tensors("whole", 30)
    for first in BACKENDS:
        runs.train(first, *settings, f"backend={first}", stop_at=13)
    for first, second in itertools.permutations(BACKENDS, 2):
        name = f"{first}-{second}"
        shutil.copytree(tmp_path / first, tmp_path / name)
        runs.train(name, *settings, f"backend={second}")
        assert runs.column(name, "backend") == [first] * 13 + [second] * 17
        assert_allclose(runs.column(name), runs.column("whole"), rtol=0, atol=1e-3, err_msg=name)
        for key, tensor in runs.tensors(name, 30).items():  # Weights, EMA and every optimizer slot
            assert np.linalg.norm(tensor - whole[key]) <= 1e-3 * np.linalg.norm(whole[key]), (name, key)
        assert runs.manifest(name, 30)["data"] == runs.manifest("whole", 30)["data"]


@pytest.mark.parametrize(
    ("own", "tolerance"),
    [
        # At the usual rate this model is chaotic: two plain forms of its recurrence drift up to 1e-2 apart.
        (["model={type: rwkv7, heads: 1}", "optimizer.learning_rate=3e-3"], 1e-4),
        (["optimizer.name=muon"], 1e-3),
    ],
    ids=["rwkv7", "muon"],
)
def test_a_run_goes_round_all_backends(tmp_path, text, own, tolerance):
    runs, settings = Runs(tmp_path, text, "auto"), (*COMMON, *own)
    runs.train("whole", *settings, "backend=torch")
    for backend, stop_at in zip(("mlx", "jax", "lightning", "torch"), (8, 16, 23, 30), strict=True):
        runs.train("relay", *settings, f"backend={backend}", stop_at=stop_at)
    assert_allclose(runs.column("relay"), runs.column("whole"), rtol=0, atol=tolerance)
