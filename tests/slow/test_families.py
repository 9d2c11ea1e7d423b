"""Each newer family through the commands that every model gets."""

import pytest

from bases import NEWER_BASES, FineTunes, save_base
from ranks import HELD_OUT, assert_alike, finish
from support import cli

pytestmark = pytest.mark.slow


def tune(name, folder, text, backend):
    save_base(name, folder / "base")
    return FineTunes(folder, text, backend), f"model.pretrained={folder / 'base'}"


@pytest.mark.parametrize("name", NEWER_BASES)
def test_parity_and_a_relay_of_all_weights(name, tmp_path, text):
    runs, base = tune(name, tmp_path, text, "torch")
    settings = base, "optimizer.learning_rate=1e-3", "training.activation_checkpointing=true"
    runs.train("whole", base, "optimizer.learning_rate=1e-3")
    for backend, stop_at in (("mlx", 2), ("jax", 4), ("lightning", None)):
        runs.train("relay", *settings, f"backend={backend}", stop_at=stop_at)
    assert runs.column("relay") == pytest.approx(runs.column("whole"), abs=1e-4)
    done = cli(
        "parity", *runs.arguments("parity", base, "training.jit_compile=false"), "--backends", "torch,mlx"
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "sharded_on", "setting"),
    [
        ("gpt-oss", "torch", "model.lora={}"),
        ("gpt-oss", "jax", "model.lora={}"),
        ("gemma4", "torch", "training.activation_checkpointing=true"),
        ("gemma4", "jax", "training.activation_checkpointing=true"),
        ("qwen3.5-moe", "lightning", "model.balance_weight=0.1"),
        ("qwen3.5-moe", "jax", "optimizer.name=muon"),
    ],
)
def test_sharding_gives_the_numbers_of_one_device(name, sharded_on, setting, tmp_path, text):
    runs, base = tune(name, tmp_path, text, sharded_on)
    settings = base, setting, *HELD_OUT, "optimizer.learning_rate=1e-3", "training.batch_size=3"
    runs.train("whole", *settings)
    for stop_at in (3, 6):
        finish(runs, "run", *settings, "parallel={devices: 2, strategy: fsdp}", f"--stop-at={stop_at}")
    assert_alike(runs, "run", "whole")
