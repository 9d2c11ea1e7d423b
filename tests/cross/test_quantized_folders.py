"""Each reader of a quantized folder against the library that wrote it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoModelForCausalLM, Mxfp4Config

pytest.importorskip("peft")

from bases import in_transformers, our_logits, their_logits
from quantized_bases import (
    by_bitsandbytes,
    by_compressed_tensors,
    by_fp8,
    by_mlx_lm,
    loader_for,
    mlx_lm_logits,
    rewritten,
    save_wide,
    tensors_in,
)
from quantized_runs import CLOSE, assert_reads_as_mlx_lm
from unified_trainer import load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.loading import open_model


def formats_of(folder):
    return open_model(folder).packed_formats()


def assert_has(folder, matrices, *, packed=True):
    weights = load_weights(folder)
    assert matrices and formats_of(folder).keys() == (matrices.keys() if packed else set())
    for name, matrix in matrices.items():
        assert_array_equal(weights[name], matrix, err_msg=name)


@pytest.mark.parametrize("name", ["gpt2", "granite4", "gemma4-moe", "qwen3.5-moe+images", "gpt-oss"])
def test_each_layout_of_mlx_lm_and_its_dense_export(quantized, tmp_path, name):
    assert_reads_as_mlx_lm(quantized[name, "mlx"], tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt2", "qwen3.5-moe+images"])
def test_a_dense_folder_in_the_layout_of_mlx_lm(quantized, tmp_path, name):
    folder = by_mlx_lm(quantized[name, "for mlx-lm"], tmp_path / "mlx")
    assert not formats_of(folder)
    assert_allclose(our_logits(folder), mlx_lm_logits(folder), **CLOSE)


def test_every_width_and_mode_of_mlx_in_one_folder(quantized, tmp_path):
    import mlx.core as mx

    kinds = [{"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)]
    kinds = iter([*kinds, True, {"mode": "mxfp4", "bits": 4, "group_size": 32}, False] * 2)

    def choose(path, _):
        return {"bits": 6, "group_size": None} if path == "lm_head" else next(kinds)

    options = {"quantize": True, "q_group_size": 32, "quant_predicate": choose}
    folder = by_mlx_lm(quantized["qwen3", "for mlx-lm"], tmp_path / "mlx", **options)
    stored, expected = mx.load(str(folder / "model.safetensors")), {}
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    for layer in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
        own = {
            key: x for key, x in settings.get(layer, settings).items() if "." not in key and key != "lm_head"
        }
        factors = [stored[f"{layer}.scales"]]
        if f"{layer}.biases" in stored:
            factors = [stored[f"{layer}.{part}"].astype(mx.float32) for part in ("scales", "biases")]
        weights = mx.dequantize(stored[f"{layer}.weight"], *factors, **own)
        expected[f"{layer}.weight"] = np.array(weights.astype(mx.float32))
    assert_has(folder, expected)
    assert {(x.bits, bool(x.table)) for x in formats_of(folder).values()} == {
        *((bits, False) for bits in (2, 3, 4, 5, 6, 8)),
        (4, True),
    }


def test_halves_that_mlx_quantized_differently_are_decoded(quantized, tmp_path, caplog):
    def choose(path, _):
        return {"bits": 8 if path.endswith("up_proj") else 4, "group_size": 32}

    options = {"quantize": True, "q_group_size": 32, "quant_predicate": choose}
    folder = by_mlx_lm(quantized["qwen3-moe", "for mlx-lm"], tmp_path / "mlx", **options)
    export(folder, tmp_path / "out", format="hf")
    assert "kept in fp32" in caplog.text and "experts.gate_up_proj" in caplog.text
    assert_allclose(their_logits(in_transformers(tmp_path / "out")), mlx_lm_logits(folder), **CLOSE)


@torch.compiler.set_stance("force_eager")
def decoded_by_bitsandbytes(folder):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    tensors, decoded = tensors_in(folder), {}
    for name in (name.removesuffix(".absmax") for name in tensors if name.endswith(".absmax")):
        state = QuantState.from_dict({k: x for k, x in tensors.items() if k.startswith(f"{name}.")}, "cpu")
        state.dtype = torch.float32
        decoded[name] = dequantize_4bit(tensors[name], state).numpy()
    return decoded


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16}),
        ("qwen3", {"llm_int8_skip_modules": ["model.layers.1.mlp"], "bnb_4bit_quant_storage": torch.float32}),
        ("gpt2", {"bnb_4bit_use_double_quant": True}),
    ],
)
def test_nf4(quantized, tmp_path, name, options):
    folder = by_bitsandbytes(quantized[name, "dense"], tmp_path / "nf4", **options)
    assert_has(folder, decoded_by_bitsandbytes(folder))
    if skipped := options.get("llm_int8_skip_modules"):
        assert "lm_head.weight" in formats_of(folder) and skipped[0] not in str(formats_of(folder))


def test_experts_in_nf4_are_joined_and_go_along_to_peft(quantized, tunes, tmp_path):
    """Transformers 4 had a linear layer for each expert, which bitsandbytes then quantized."""
    from bitsandbytes.functional import quantize_4bit

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], state = quantize_4bit(tensors[name], quant_type="nf4", compress_statistics=False)
            tensors.update({f"{name}.{key}": x.clone() for key, x in state.as_dict(packed=True).items()})

    settings = json.loads((quantized["llama", "nf4"] / "config.json").read_text())["quantization_config"]
    with torch.compiler.set_stance("force_eager"):
        folder = rewritten(
            quantized["qwen3-moe", "dense"], tmp_path / "nf4", quantize, quantization_config=settings
        )
    assert "model.layers.1.mlp.experts.gate_up_proj.weight" in formats_of(folder)
    tunes.train("run", f"model.pretrained={folder}", "model.lora.rank=2", stop_at=1)
    export(tmp_path / "run", tmp_path / "peft", format="peft")
    exported = tensors_in(tmp_path / "peft" / "base")
    for name, matrix in decoded_by_bitsandbytes(folder).items():
        assert_array_equal(exported[name], matrix)


def test_nf4_of_odd_widths_is_decoded(tmp_path, caplog):
    """The MLP has more than one block of scales for double quantization."""
    dense = save_wide("llama", tmp_path / "dense", hidden_size=40, intermediate_size=419, num_hidden_layers=1)
    folder = by_bitsandbytes(dense, tmp_path / "nf4", bnb_4bit_use_double_quant=True)
    assert_has(folder, decoded_by_bitsandbytes(folder), packed=False)
    assert "7 of the matrices" in caplog.text


def test_an_image_encoder_in_nf4_is_exported_dense(quantized, tmp_path):
    folder = quantized[name := "gemma3+images", "nf4"]
    export(folder, out := tmp_path / "out", format="hf")
    in_transformers(out, loader_for(name))
    exported, expected = tensors_in(out), decoded_by_bitsandbytes(folder)
    assert any("vision" in name for name in expected)
    for name, matrix in expected.items():
        assert_array_equal(exported[name], matrix)


def test_the_mxfp4_of_gpt_oss(quantized):
    folder, options = quantized["gpt-oss", "for mlx-lm"], Mxfp4Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=options).state_dict()
    experts = (name for name in theirs if name.endswith(("experts.gate_up_proj", "experts.down_proj")))
    assert_has(folder, {f"{name}.weight": theirs[name].float().mT.numpy() for name in experts})


@pytest.mark.parametrize(
    ("block", "options"),
    [((32, 32), {}), ((48, 64), {}), ((128, 128), {"scale_fmt": "ue8m0"}), ((8, 8), {})],
)
def test_fp8(quantized, tmp_path, block, options):
    assert_has(*by_fp8(quantized["llama", "dense"], tmp_path / "fp8", block, **options), packed=block[1] > 8)


@pytest.mark.parametrize("name", ["qwen3-moe", "gemma4-moe"])
def test_experts_in_fp8_lie_apart_or_stacked(quantized, tmp_path, name):
    folder, expected = by_fp8(quantized[name, "dense"], tmp_path / "fp8", (32, 32))
    assert "experts.gate_up_proj.weight" in str(formats_of(folder).keys())
    export(folder, tmp_path / "out", format="hf")
    exported = tensors_in(tmp_path / "out")
    for name, matrix in expected.items():
        assert_array_equal(exported[name], matrix)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("groups", [{"strategy": "group", "group_size": 32}, {"strategy": "channel"}])
def test_compressed_tensors(quantized, tmp_path, dtype, symmetric, groups):
    ignore = ["lm_head", "re:.*0.self_attn.q_proj"]
    options = {"dtype": dtype, "ignore": ignore, "symmetric": symmetric, **groups}
    folder, decoded = by_compressed_tensors(quantized["qwen3", "dense"], tmp_path / "int4", **options)
    assert len(decoded) == 13
    assert_has(folder, decoded)


def test_compressed_tensors_of_odd_widths_are_decoded(tmp_path):
    dense = save_wide("llama", tmp_path / "dense", hidden_size=40, intermediate_size=51, num_hidden_layers=1)
    options = {"strategy": "channel", "symmetric": False}
    for dtype in (torch.float16, torch.float32):
        assert_has(*by_compressed_tensors(dense, tmp_path / str(dtype), dtype, **options), packed=False)


def test_a_quantized_copy_of_a_tied_embedding_is_no_head(quantized, tmp_path):
    def copy(tensors):
        for part in ("weight", "scales", "biases"):
            tensors[f"lm_head.{part}"] = tensors[f"model.embed_tokens.{part}"].clone()

    folder = quantized["gemma3", "mlx"]
    assert (
        open_model(rewritten(folder, tmp_path / "copy", copy)).fingerprint == open_model(folder).fingerprint
    )


def test_no_library_of_a_maker_is_imported(quantized):
    folders = [str(quantized["llama", kind]) for kind in ("mlx", "nf4", "fp8", "int4")]
    program = (
        "import sys, unified_trainer\n"
        "assert all(unified_trainer.load_weights(folder) for folder in sys.argv[1:])\n"
        "print(*{'torch', 'mlx', 'transformers', 'bitsandbytes', 'compressed_tensors'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program, *folders], text=True).strip()
