"""One global batch, whatever the devices."""

import pytest

from ranks import HELD_OUT, assert_alike, finish
from unified_trainer import InputError


def test_two_devices_take_over_from_one_and_hand_back(runs):
    """Five rows in micro-batches of two leave one device without any."""
    settings = *HELD_OUT, "training.batch_size=5", "training.micro_batch_size=2", "training.ema_decay=0.9"
    runs.train("whole", *settings)
    runs.train("run", *settings, stop_at=2)
    finish(runs, "run", *settings, "parallel.devices=2", "--stop-at=5")
    assert runs.manifest("run", 5)["environment"]["devices"] == "2"
    sharded = *settings, "parallel.devices=2", "parallel.strategy=fsdp", "checkpoint.save_async=true"
    if runs.backend == "mlx":
        with pytest.raises(InputError, match=r"`parallel.strategy` is fsdp, which mlx lacks"):
            runs.train("run", *sharded)
    else:
        finish(runs, "run", *sharded, "--stop-at=9")
        for group in runs.manifest("run", 9)["tensors"].values():
            for tensor in (one for one in group.values() if len(one["shape"]) == 2):
                assert [part["shape"][0] for part in tensor["slices"]] == [tensor["shape"][0] // 2] * 2
    runs.train("run", *settings)
    assert_alike(runs, "run", "whole")
