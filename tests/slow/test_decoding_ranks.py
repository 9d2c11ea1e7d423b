"""torch's decoders on two processes, between the steps of a run."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoConfig, AutoModelForCausalLM

from decoding import decoded_logits
from forks import on_ranks
from support import random_batch
from torch_ranks import compare_decoding_ranks_with_one_device, step_of, train_and_decode
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import launched_rank
from unified_trainer.jobs.model_loading import language_engine
from unified_trainer.model_io.loading import open_model
from unified_trainer.plugins.backends import find_backend
from unified_trainer_torch.backend import init_distributed

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4}
IDS = random_batch(2, 8)["input_ids"]


def test_built_in_models_decode_as_on_one_device_and_train_as_without_decoding():
    on_ranks(2, compare_decoding_ranks_with_one_device)


def compare_with_the_library(folder, expected):
    rank_info = launched_rank()
    assignment = DeviceAssignment(2, rank_info.rank, shard_size=2)
    world, saved = init_distributed(rank_info, assignment), open_model(folder)
    settings = OptimizerConfig(), TrainingConfig(precision="fp32", activation_checkpointing=True), assignment
    first, second = (language_engine(saved.config, find_backend("torch"), saved, *settings) for _ in range(2))
    assert_allclose(decoded_logits(first, IDS, 3), expected[:, 3:], atol=1e-4)
    step = step_of(random_batch())
    assert train_and_decode(first, step, True)[0] == train_and_decode(second, step, False)[0]
    trained = second.logits(IDS)
    assert np.abs(trained - expected).max() > 0.01
    assert_allclose(decoded_logits(first, IDS, 3), trained[:, 3:], atol=1e-4)
    world.shutdown()


def test_so_does_a_sharded_model_of_transformers(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma2", **SIZES)).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    on_ranks(2, compare_with_the_library, tmp_path, model.eval()(torch.from_numpy(IDS).long()).logits.numpy())
