"""`model.quantization` with `model.type: transformers`, against a dense base that MLX has rounded."""

import json
import shutil

import mlx.core as mx
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoConfig, AutoModelForCausalLM

from bases import FineTunes, enliven, in_transformers, our_logits, their_logits
from support import random_batch
from unified_trainer import load_config
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.memory.sizes import ModelSizes
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model
from unified_trainer.utils.errors import InputError

SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
KINDS = {
    "phi": {"intermediate_size": 48},  # Biases, and a layer that is too narrow for a group
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},  # Its matrices are [in, out].
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 2},
}
PACKED = {
    "phi": ("q_proj", "k_proj", "v_proj", "dense", "fc1"),
    "gpt2": ("c_attn", "c_proj", "c_fc"),
    "mixtral": ("q_proj", "k_proj", "v_proj", "o_proj"),
}
FOUR_BITS = "model.quantization={bits: 4, group_size: 32}"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
IDS = random_batch()["input_ids"]


@pytest.fixture
def runs(tmp_path, text):
    return FineTunes(tmp_path, text, "torch")


def save(kind, folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | KINDS[kind]))
    enliven(model.parameters())
    model.bfloat16().save_pretrained(folder)
    return folder


def rounded(kind, base):
    """Return a dense copy of a base that MLX has rounded, and the names of the matrices that changed."""
    tensors, turn = mx.load(str(base / "model.safetensors")), lambda x: x.T if kind == "gpt2" else x
    names = {name for name in tensors if name.endswith(tuple(f".{x}.weight" for x in PACKED[kind]))}
    for name in names:
        codes, *factors = mx.quantize(mx.contiguous(turn(tensors[name])), 32, 4)
        tensors[name] = turn(mx.dequantize(codes, *(one.astype(mx.float32) for one in factors), 32, 4))
    folder = shutil.copytree(base, base.with_name("rounded"))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    return folder, names


def settings(base, lora="{rank: 2}"):
    model = f"model={{type: transformers, pretrained: {json.dumps(str(base))}, lora: {lora}}}"
    return model, "data.tokenizer=bytes", "training.max_steps=3"


@pytest.mark.parametrize(
    ("kind", "lora", "warning"),
    [
        ("phi", "{rank: 2}", "does not divide their width: `model.layers.0.mlp.fc2`"),
        ("gpt2", "{rank: 2, variant: dora}", ""),
        ("mixtral", "{rank: 2, targets: q_proj}", "Stacked experts stay dense"),
    ],
)
def test_a_run_is_that_on_the_rounded_base_and_so_is_its_merge(runs, tmp_path, caplog, kind, lora, warning):
    dense, names = rounded(kind, base := save(kind, tmp_path / "base"))
    runs.train("dense", *settings(dense, lora))
    runs.train("run", *settings(base, lora), FOUR_BITS)
    assert warning in caplog.text and ("stay dense" in caplog.text) == bool(warning)
    assert_allclose(runs.column("run"), runs.column("dense"), **CLOSE)
    engine = load_engine(open_model(tmp_path / "run"), "torch", ema=False)
    assert {name for name, x in engine.model.state_dict().items() if x.dtype == torch.uint8} == names
    assert_allclose(
        logits := our_logits(tmp_path / "run", ids=IDS), our_logits(tmp_path / "dense", ids=IDS), **CLOSE
    )
    export(tmp_path / "run", tmp_path / "merged", format="hf", dtype="fp32")
    assert_allclose(their_logits(in_transformers(tmp_path / "merged"), IDS), logits, **CLOSE)
    if kind == "phi":
        model = load_config(tmp_path / "run" / "config.yaml").model
        assert ModelSizes.of(model, open_model(base)).packed_for(model).keys() == names


def test_a_resume_is_exact_and_reads_the_cache(runs, tmp_path, caplog):
    given = *settings(save("phi", tmp_path / "base"), "{rank: 2, dropout: 0.1}"), FOUR_BITS
    runs.train("whole", *given)
    caplog.clear()
    with caplog.at_level("INFO", "unified_trainer"):
        runs.train("run", *given, stop_at=1)
        runs.train("run", *given)
    assert caplog.text and "Quantizing" not in caplog.text
    assert_array_equal(runs.column("run"), runs.column("whole"))


def test_what_cannot_be_quantized_is_refused(runs, tmp_path):
    base = save("phi", tmp_path / "base")
    with pytest.raises(InputError, match="is 64, which divides the width of no frozen linear layer"):
        runs.train("wide", *settings(base), "model.quantization.group_size=64")
    runs.train("full", *settings(base, "null"), "training.max_steps=1")
    with pytest.raises(InputError, match=r"is a run of a model that Transformers builds.*--format hf"):
        runs.train("run", *settings(tmp_path / "full"), FOUR_BITS)
