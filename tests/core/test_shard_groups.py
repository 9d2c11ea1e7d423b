"""Of several groups of devices that hold the same state, one writes it."""

import numpy as np
import pytest

from support import FIXTURES
from toys import Arrays
from unified_trainer import RunError, load_weights
from unified_trainer.checkpoint.manifest import RunState, read_manifest
from unified_trainer.checkpoint.writer import CheckpointWriter, WriteOptions
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import TensorSlice

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)


class InHalves(Arrays):
    def local_slice(self, group, name, device):
        row = device % 2 * 2
        return TensorSlice((row, 0), MATRIX[row : row + 2])


def save(path, shard_size):
    manifest = read_manifest(FIXTURES / "v1" / "run" / "checkpoint-8")
    state = RunState(**{name: getattr(manifest, name) for name in RunState.model_fields})
    options = WriteOptions(assignment=DeviceAssignment(devices=6, local=6, shard_size=shard_size))
    CheckpointWriter(options).save(path, state, InHalves(m=MATRIX), ["weights"])


def test_only_the_first_group_writes(tmp_path):
    save(path := tmp_path / "saved", shard_size=2)
    assert list(read_manifest(path).files) == [f"weights.shard-{device}.safetensors" for device in (0, 1)]
    np.testing.assert_equal(load_weights(path), {"m": MATRIX})


def test_shards_that_do_not_add_up_to_their_tensor_are_never_committed(tmp_path):
    with pytest.raises(RunError, match="have 18 of its 12 elements"):
        save(tmp_path / "saved", shard_size=3)
    assert not list(tmp_path.iterdir())
