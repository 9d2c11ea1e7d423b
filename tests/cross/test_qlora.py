"""Runs on a base that `model.quantization` packs, against a dense base that MLX has rounded."""

import json
import logging
import shutil

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("peft")

from adapters import CLOSE, LORA, assert_relay_is_unbroken
from bases import in_transformers, our_logits, save_published, their_logits
from support import cli
from unified_trainer import load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.parity import compare_backends
from unified_trainer.utils.errors import InputError

FOUR_BITS = "model.quantization={bits: 4, group_size: 32}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its first block has an MLP that is too narrow for a group, and its second has experts."""
    sizes = {"moe_intermediate_size": 32, "mlp_only_layers": [0]}
    return save_published("qwen3_moe", tmp_path_factory.mktemp("qlora") / "base", **sizes)


@pytest.fixture(scope="module")
def rounded(base):
    """The same model, dense, in which MLX has rounded the linear layers of the blocks."""
    tensors = mx.load(str(base / "model.safetensors"))
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight") and tensor.shape[1] % 32 == 0:
            codes, *factors = mx.quantize(tensor, 32, 4)
            tensors[name] = mx.dequantize(codes, *(one.astype(mx.float32) for one in factors), 32, 4)
    folder = shutil.copytree(base, base.with_name("rounded"))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    return folder


def test_a_run_is_that_on_the_rounded_base_and_so_is_its_merge(base, rounded, tunes, tmp_path, caplog):
    more = "model.lora={also_train: o_proj}", "model.add_tokens=[red thread]"
    tunes.train("dense", f"model.pretrained={rounded}", LORA, more[1])
    with caplog.at_level(logging.WARNING):
        tunes.train("run", f"model.pretrained={base}", LORA, FOUR_BITS, more[1])
    assert "matrices stay dense" in caplog.text and "layers.0.mlp.down_proj" in caplog.text
    assert_allclose(tunes.column("run"), tunes.column("dense"), **CLOSE)
    logits = our_logits(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "merged", format="hf")
    assert_allclose(their_logits(in_transformers(tmp_path / "merged")), logits, **CLOSE)
    assert "quantization" not in (tmp_path / "merged" / "config.json").read_text()

    tunes.train("plain", f"model.pretrained={base}", LORA, more[1], stop_at=1)
    assert tunes.column("plain")[0] != pytest.approx(tunes.column("run")[0], abs=1e-3)
    frozen = "optimizer.learning_rate=1e-30"
    tunes.train("whole", f"model.pretrained={base}", LORA, FOUR_BITS, more[0], frozen, stop_at=1)
    name = "model.layers.0.self_attn.o_proj.weight"  # What trains whole is never rounded.
    assert_array_equal(load_weights(tmp_path / "whole")[name], load_weights(base)[name])


def test_a_run_goes_from_mlx_over_jax_to_torch(base, tunes):
    assert_relay_is_unbroken(tunes, base, FOUR_BITS)


def test_parity_compares_backends_that_hold_a_packed_base_in_their_own_ways(base, tunes):
    config = tunes.config("run", f"model.pretrained={base}", LORA, FOUR_BITS, "training.jit_compile=false")
    phases = list(compare_backends(config, ["torch", "mlx"], 1))
    assert [one.difference.too_large for one in phases] == [False] * 4


def test_a_resume_is_exact_with_or_without_the_cache_and_keeps_the_quantization(base, tunes, monkeypatch):
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(cache := tunes.folder / "cache"))
    monkeypatch.setenv("UNIFIED_TRAINER_FAST_MATMUL", "0")  # Or the new cache would need its kernels built.
    settings = f"model.pretrained={base}", LORA
    tunes.train("whole", *settings, FOUR_BITS)
    tunes.train("paused", *settings, FOUR_BITS, stop_at=3)
    shutil.rmtree(cache / "quantized")
    for change, says in (
        ("model.quantization={bits: 8, group_size: 32}", "`model.quantization.bits` was 4 and is now 8"),
        ("model.quantization=null", "`model.quantization` was set and is now not set"),
    ):
        with pytest.raises(InputError, match=says):
            tunes.train("paused", *settings, change)
    tunes.train("paused", *settings, FOUR_BITS)
    tunes.assert_identical("whole", "paused", 6)


def test_a_run_that_starts_from_the_adapter_keeps_its_base_unless_told(base, tunes, tmp_path):
    tunes.train("first", f"model.pretrained={base}", LORA, FOUR_BITS)
    start, losses = f"model.pretrained={tmp_path / 'first'}", {}
    for name, change in {
        "same": [],
        "merged": ["model.lora=null"],
        "dense": ["model.quantization=null"],
    }.items():
        tunes.train(name, start, *change, stop_at=1)
        [losses[name]] = tunes.column(name)
    assert losses["merged"] == pytest.approx(losses["same"], abs=1e-5)
    assert losses["dense"] != pytest.approx(losses["same"], abs=1e-3)


def test_eval_gives_the_loss_of_the_run(base, tunes, tmp_path, text):
    tunes.train("run", f"model.pretrained={base}", LORA, FOUR_BITS, f"data.validation={text}")
    done = cli("eval", tmp_path / "run", "--data", text, "--seq-len", 16, "--backend", "mlx", "--json")
    assert json.loads(done.stdout)["loss"] == pytest.approx(tunes.column("run", "eval_loss")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ([FOUR_BITS], "`model.quantization` has no effect without `model.lora`"),
        ([LORA, "model.quantization={bits: 3}"], "model.quantization.bits"),
        (
            [LORA, "model.quantization={}"],
            "`model.quantization.group_size` is 64, which divides the width of no",
        ),
    ],
)
def test_what_cannot_be_quantized_is_refused(base, tunes, settings, says):
    with pytest.raises(InputError, match=says):
        tunes.config("run", f"model.pretrained={base}", *settings)


def test_a_base_that_is_not_finite_is_refused(base, tunes, tmp_path):
    tensors = mx.load(str(base / "model.safetensors"))
    tensors["model.layers.1.self_attn.q_proj.weight"][3, 5] = np.inf
    folder = shutil.copytree(base, tmp_path / "diverged")
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    with pytest.raises(InputError, match=r"not finite, in `model\.layers\.1\.self_attn\.q_proj"):
        tunes.train("run", f"model.pretrained={folder}", LORA, FOUR_BITS)
