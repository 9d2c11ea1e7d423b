"""torch's decoders on two processes, between the steps of a run."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forks import on_ranks
from support import random_batch
from torch_ranks import compare_decoding_ranks_with_one_device, compare_decoding_shards_with_the_library

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4}


def test_built_in_models_decode_as_on_one_device_and_train_as_without_decoding():
    on_ranks(2, compare_decoding_ranks_with_one_device)


def test_so_does_a_sharded_model_of_transformers(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma2", **SIZES)).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    ids = random_batch(2, 8)["input_ids"]
    on_ranks(
        2,
        compare_decoding_shards_with_the_library,
        tmp_path,
        ids,
        model.eval()(torch.from_numpy(ids).long()).logits.numpy(),
    )
