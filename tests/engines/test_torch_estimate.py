"""What the layers' specs say that a backward pass needs, against what torch keeps for it."""

import pytest
import torch

from support import language_engine, random_batch
from unified_trainer.models import FAMILIES


def kept_bytes(model, rows):
    engine, storages = language_engine("torch", model), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = engine.loss_module(engine._on_device(random_batch(rows, 64)))
    del loss
    return sum(storages.values())


@pytest.mark.parametrize("family", ["llama", "gpt2", "rwkv7", "gemma3", "gemma4", "qwen3_5", "qwen3_moe"])
def test_a_blocks_activations_are_what_autograd_keeps(family):
    """Differences leave what grows with both the rows and the blocks. The estimate promises 25%."""
    sizes = {"width": 128, "heads": 2} | ({} if family == "rwkv7" else {"context_length": 64})
    small, large = (FAMILIES[family](layers=layers, **sizes) for layers in (2, 3))
    per_block = [kept_bytes(large, rows) - kept_bytes(small, rows) for rows in (4, 8)]
    layers = large.architecture().blocks[-1].activations()
    numbers = sum(layer.needed + layer.in_fp32 + layer.inputs for layer in layers)
    assert 4 * numbers == pytest.approx((per_block[1] - per_block[0]) / (4 * 64), rel=0.2)
