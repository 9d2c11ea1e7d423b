"""Groups of shards, half precision and compiled blocks, in real processes."""

import numpy as np
import pytest

from forks import on_ranks, train_on_ranks
from ranks import HELD_OUT, TWO_GROUPS, assert_alike, finish
from reporting import report_in_new_processes
from torch_ranks import ADAPTED, LLAMA, compare_compiled_ranks_with_one_device
from unified_trainer import load_weights

pytestmark = pytest.mark.slow


def run_leg(runs, name, *settings, stop_at=None):
    config = runs.config(name, *settings)
    if config.backend in ("torch", "lightning"):
        train_on_ranks(config, stop_at)
    else:
        finish(runs, name, *settings, *([f"--stop-at={stop_at}"] if stop_at else []))


def test_two_groups_hand_over_to_other_layouts_and_backends(runs):
    """Three devices divide no side of any matrix, and two divide only one side of some."""
    settings = *HELD_OUT, "training.max_steps=30", "training.ema_decay=0.9", "training.micro_batch_size=1"
    settings += ("model.ffn_width=21", "model.layers=2")
    runs.train("whole", *settings, "backend=torch")
    legs = [
        ("lightning", TWO_GROUPS),
        ("jax", TWO_GROUPS),
        ("torch", "parallel={devices: 3, strategy: fsdp}"),
        ("torch", TWO_GROUPS),
        ("jax", "parallel={devices: 4, strategy: fsdp, shard_size: 1}"),
        ("lightning", "parallel={devices: 2, strategy: fsdp, shard_size: 1}"),
    ]
    for at, (backend, layout) in enumerate(legs, 1):
        run_leg(runs, "run", *settings, f"backend={backend}", layout, stop_at=5 * at)
    assert_alike(runs, "run", "whole")
    average, expected = (load_weights(runs.folder / name, ema=True) for name in ("run", "whole"))
    for name in expected:
        np.testing.assert_allclose(average[name], expected[name], atol=1e-3, err_msg=name)


def test_muon_in_two_groups_on_jax(runs):
    settings = *HELD_OUT, "backend=jax", "optimizer.name=muon"
    runs.train("whole", *settings)
    finish(runs, "run", *settings, TWO_GROUPS)
    assert_alike(runs, "run", "whole")


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
def test_two_groups_with_dropout_resume_exactly(runs, backend_name):
    settings = f"backend={backend_name}", TWO_GROUPS, "model.dropout=0.2", "training.max_steps=4"
    for name, end in (("whole", 4), ("run", 2), ("run", 4)):
        run_leg(runs, name, *settings, stop_at=end)
    runs.assert_identical("run", "whole", 4)


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
@pytest.mark.parametrize(
    "model", ["{type: gpt2, layers: 2, width: 16, heads: 2}", "{type: rwkv7, heads: 1, layers: 2}"]
)
def test_gathers_in_half_precision_change_no_number(runs, backend_name, model):
    """Each device of `data` casts its own weights, and sees the same rows."""
    settings = f"backend={backend_name}", f"model={model}", "training.precision=bf16", "parallel.devices=2"
    settings += ("training.max_steps=3",)
    for strategy in ("data", "fsdp"):
        run_leg(runs, strategy, *settings, f"parallel.strategy={strategy}")
    tolerance = 1e-5 if backend_name == "torch" else 1e-3  # XLA leaves out some roundings, as it sees fit.
    for key in ("loss", "grad_norm"):
        assert runs.column("fsdp", key) == pytest.approx(runs.column("data", key), rel=tolerance)


def test_a_metric_is_that_of_all_replicas(runs, backend, monkeypatch):
    """One device has no rows in a step's last micro-batch."""
    report_in_new_processes(runs.folder, monkeypatch)
    settings = "training.batch_size=3", "training.micro_batch_size=1", "training.jit_compile=auto"
    finish(runs, "run", *HELD_OUT, *settings, "parallel.devices=2", "--stop-at=4")
    for prefix in ("", "eval_"):
        losses = np.array(runs.column("run", prefix + "loss"))
        assert len(losses) and runs.column("run", prefix + "twice") == pytest.approx(2 * losses, rel=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_blocks_train_under_fsdp2(checkpointing):
    on_ranks(2, compare_compiled_ranks_with_one_device, [LLAMA, ADAPTED], 2, checkpointing)
