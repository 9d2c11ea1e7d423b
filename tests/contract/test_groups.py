"""`parallel.shard_size`: shards within a group of devices, and copies across the groups."""

import json
import re

import numpy as np
import pytest

from forks import train_on_ranks
from ranks import HELD_OUT, TWO_GROUPS, assert_alike, finish
from reporting import report_in_new_processes, report_twice_the_loss
from unified_trainer import load_weights
from unified_trainer.distributed.assignment import DeviceAssignment


def test_four_devices_in_two_groups_agree_with_one(runs, monkeypatch):
    """Five rows in micro-batches of one leave three devices without any in the second."""
    if runs.backend in ("mlx", "lightning"):
        pytest.skip("MLX shards nothing, and Lightning's turn is in tests/slow")
    settings = *HELD_OUT, "training.batch_size=5", "training.micro_batch_size=1", "training.ema_decay=0.9"
    settings += ("model.ffn_width=21", "training.peak_tflops=1e-3")
    runs.train("whole", *settings)
    runs.train("run", *settings, stop_at=2)
    if runs.backend == "jax":
        report_in_new_processes(runs.folder, monkeypatch)
        finish(runs, "run", *settings, TWO_GROUPS, "--stop-at=9")
    else:
        train_on_ranks(runs.config("run", *settings, TWO_GROUPS), 9, report_twice_the_loss)
    files = runs.manifest("run", 9)["files"]
    assert {number for name in files for number in re.findall(r"shard-(\d)", name)} == {"0", "1"}
    runs.train("run", *settings, TWO_GROUPS, "parallel.devices=1")

    assert_alike(runs, "run", "whole")
    average, expected = (load_weights(runs.folder / name, ema=True) for name in ("run", "whole"))
    for name in (name for name in expected if expected[name].ndim == 2):
        np.testing.assert_allclose(average[name], expected[name], atol=1e-3, err_msg=name)
    for key, steps in (("", slice(2, 9)), ("eval_", slice(2))):
        losses = np.array(runs.column("whole", key + "loss")[steps])
        assert runs.column("run", key + "twice") == pytest.approx(2 * losses, rel=1e-3)
    assert flops_per_token(runs, "run") == pytest.approx(flops_per_token(runs, "whole", devices=1), rel=2e-3)


def flops_per_token(runs, name, devices=4):
    """Of steps 3 to 9, but for a constant factor. It has no time in it, only the counts of all ranks."""
    rows = map(json.loads, (runs.folder / name / "metrics.jsonl").read_text().splitlines())
    return [devices * 1e9 * row["mfu"] / row["tokens_per_second"] for row in rows if "mfu" in row][2:9]


@pytest.mark.parametrize(
    ("first", "local", "shards"), [(4, 1, [1]), (0, 2, [0, 1]), (2, 2, [0, 1, 2]), (0, 6, [0, 1, 2])]
)
def test_a_process_reads_the_shards_of_its_devices(first, local, shards):
    assert list(DeviceAssignment(6, first, local, shard_size=3).shards) == shards
