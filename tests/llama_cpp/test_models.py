"""llama.cpp computes with a GGUF file what we do, whether we wrote it or read it."""

import subprocess

import numpy as np
import pytest
from gguf import GGUFReader

from gguf_models import IDS, MODELS, edited, save_model, to_gguf
from llama_cpp_logits import llama_cpp_logits
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model
from unified_trainer.utils.errors import InputError

EXACT = 1e-4
"""The largest difference in a log-probability that fp32 explains."""
WITH_GELU = 1e-2
"""llama.cpp looks its GELU up in a table of fp16."""


def tolerance(name):
    return WITH_GELU if name.startswith(("gpt2", "gemma")) else EXACT


def log_probabilities(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def ours(model):
    return log_probabilities(load_engine(open_model(model), "torch", ema=False).logits(IDS[None])[0])


def distance(expected, file, adapter=None):
    return np.abs(log_probabilities(llama_cpp_logits(file, IDS, adapter)) - expected).max()


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_our_log_probabilities_and_is_read_back(name, tmp_path):
    expected = ours(folder := save_model(name, tmp_path / "model"))
    assert distance(expected, file := to_gguf(folder)) < tolerance(name)
    assert np.abs(ours(file) - expected).max() < EXACT


def _swap_two_rows(tensors):
    data, kind = tensors["blk.1.attn_k.weight"]
    return tensors | {"blk.1.attn_k.weight": (data[[1, 0, *range(2, len(data))]], kind)}


@pytest.mark.parametrize(
    "change", [{"tensors": _swap_two_rows}, {"metadata": {"gemma3.rope.freq_base": 150.0}}]
)
def test_the_wider_tolerance_still_shows_a_small_fault(change, tmp_path):
    folder = save_model("gemma3", tmp_path / "model")
    assert distance(ours(folder), edited(to_gguf(folder), tmp_path / "wrong.gguf", **change)) > 2 * WITH_GELU


ADAPTERS = {
    "llama": "variant: rslora, rank_pattern: {q_proj: 2}, alpha_pattern: {down_proj: 1}",
    "biased": "train_tokens: [3, 249, 152]",
    "gpt2": "",
    "granite4": "",
    "gemma3-yarn": "train_tokens: [3, 249, 152]",
    "gemma4": "targets: [q_proj, v_proj, o_proj, up_proj, per_layer_input_gate, per_layer_projection]",
    "gemma4-moe": "targets: [k_proj, gate_up_proj, down_proj, router.proj]",
    "qwen3-moe": "targets: [gate_up_proj, down_proj, gate]",
    "qwen3.5": "",
    "qwen3.5-moe": "targets: [gate_up_proj, gate_proj, down_proj, gate, shared_expert_gate]",
    "gpt-oss": "",
}


def tuned(tunes, base, lora=""):
    """Steps so large that every adapter matters."""
    settings = f"model.lora={{rank: 4, alpha: 6, {lora}}}", "optimizer.learning_rate=0.03"
    tunes.train("run", f"model.pretrained={base}", *settings, "training.max_steps=2")
    return tunes.folder / "run"


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_our_log_probabilities_on_its_base(name, tunes, tmp_path):
    folder = save_model(name, tmp_path / "model")
    expected = ours(run := tuned(tunes, folder, ADAPTERS[name]))
    assert np.abs(expected - ours(folder)).max() > 0.5
    assert distance(expected, to_gguf(folder), to_gguf(run, "adapter", adapter=True)) < tolerance(name)


def test_an_adapter_that_llama_cpp_would_ignore_in_part_is_refused(tunes, tmp_path):
    run = tuned(tunes, save_model("gemma4", tmp_path / "model"))
    with pytest.raises(InputError, match="per_layer_model_projection"):
        to_gguf(run, "adapter", adapter=True)


def test_gemma_3_with_62_blocks_has_the_query_scale_of_the_largest_model(tmp_path):
    folder = save_model("gemma3", tmp_path / "model", layers=62, full_layers=None, width=32, ffn_width=32)
    assert distance(expected := ours(folder), file := to_gguf(folder)) < 10 * WITH_GELU  # Its errors add up.
    assert np.abs(ours(file) - expected).max() < EXACT


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}


def quantize(source, name, kind, *flags):
    target = source.with_name(f"{name}.gguf")
    subprocess.run(["llama-quantize", *flags, source, target, kind, "1"], check=True, capture_output=True)
    return target


def decoded_by_llama_cpp(file):
    """With a quantized matrix, llama.cpp rounds the activations too. This copy shows what the file holds."""
    return quantize(file, "decoded", "F32", "--allow-requantize")


@pytest.mark.parametrize(
    ("dtype", "flags"), [("q8_0", []), ("q4_0", ["--pure", "--output-tensor-type", "q8_0"])]
)
def test_our_blocks_are_those_of_llama_quantize(dtype, flags, tmp_path):
    folder = save_model("qwen3.5-moe", tmp_path / "model")
    theirs = quantize(to_gguf(folder), "theirs", dtype, *flags)
    own, theirs = (
        {x.name: x.data for x in GGUFReader(one).tensors}
        for one in (to_gguf(folder, "own", dtype=dtype), theirs)
    )
    assert own.keys() == theirs.keys()
    assert [name for name in own if own[name].tobytes() != theirs[name].tobytes()] == []


@pytest.mark.parametrize(("dtype", "limit"), [("bf16", 0.05), ("fp16", 0.01), ("q8_0", 0.15)])
def test_rounded_files_stay_near(dtype, limit, tmp_path):
    folder = save_model("biased", tmp_path / "model", ffn_width=80)
    assert EXACT < distance(ours(folder), file := to_gguf(folder, dtype=dtype)) < limit
    assert types_in(file)["blk.0.ffn_down.weight"] == (
        "F32" if dtype == "q8_0" else types_in(file)["output.weight"]
    )


WIDE = {"width": 256, "ffn_width": 256}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", WIDE),
        ("granite4-nope", WIDE),
        ("gemma4", WIDE),
        ("qwen3.5-moe", WIDE | {"linear_heads": 8, "expert_width": 256}),
    ],
)
def test_a_mixture_of_llama_quantize_is_read_packed(name, sizes, tmp_path):
    file = to_gguf(save_model(name, tmp_path / "model", **sizes), dtype="q4_k_m")
    assert {"Q4_K", "Q6_K"} <= set(types_in(file).values())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "model", "model.gguf"]
    saved = open_model(file)
    wide = [
        x.name for x in saved.config.parameters() if x.role in ("linear", "embedding") and x.shape[-1] == 256
    ]
    assert set(wide) - saved.packed_formats().keys() <= {"model.per_layer_model_projection.weight"}
    assert distance(ours(file), decoded_by_llama_cpp(file)) < tolerance(name)


def test_gpt_oss_is_read_with_its_experts_in_mxfp4(tmp_path):
    file = quantize(to_gguf(save_model("gpt-oss", tmp_path / "model", head_size=16)), "mxfp4", "MXFP4_MOE")
    assert open_model(file).packed_formats()["model.layers.0.mlp.experts.gate_up_proj.weight"].table
    assert distance(ours(file), decoded_by_llama_cpp(file)) < EXACT


def _fuse_experts(tensors):
    for block in ("blk.0", "blk.1"):
        (gate, kind), (up, _) = (tensors.pop(f"{block}.ffn_{part}_exps.weight") for part in ("gate", "up"))
        tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], 1), kind
    return tensors


def test_an_adapter_fits_the_quantized_file_that_it_was_trained_on(tunes, tmp_path):
    split = to_gguf(save_model("qwen3.5-moe", tmp_path / "model"), dtype="q4_0")
    base = edited(split, tmp_path / "fused.gguf", tensors=_fuse_experts)
    adapter = to_gguf(run := tuned(tunes, base), "adapter", adapter=True)
    assert f"FROM {base}\nADAPTER ./adapter.gguf\n" in (tmp_path / "adapter.Modelfile").read_text()
    assert distance(expected := ours(run), decoded_by_llama_cpp(base), adapter) < EXACT
    assert distance(expected, to_gguf(run, "merged")) < EXACT
