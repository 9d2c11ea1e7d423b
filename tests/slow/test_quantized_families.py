"""Every family's quantized folders and adapters against mlx-lm, and every scheme on every backend."""

import pytest
from numpy.testing import assert_allclose

from bases import in_transformers, our_logits, their_logits
from quantized_bases import MLX_FAMILIES, by_compressed_tensors
from quantized_runs import (
    CLOSE,
    DORA,
    ROWS,
    assert_base_goes_along,
    assert_leaves,
    assert_reads_as_mlx_lm,
    assert_starts_from_mlx_lm,
)
from unified_trainer.jobs.export.export import export

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("name", MLX_FAMILIES)
def test_each_family_as_mlx_lm_quantizes_it(quantized, tmp_path, name):
    assert_reads_as_mlx_lm(quantized[name, "mlx"], tmp_path / "out")


@pytest.mark.parametrize("name", MLX_FAMILIES)
def test_an_adapter_of_each_family_on_a_quantized_folder(quantized, tunes, name):
    assert_leaves(tunes, quantized[name, "mlx"], ROWS)


def test_an_adapter_of_a_layer_outside_the_blocks(quantized, tunes):
    targets = "model.lora.targets=per_layer_model_projection,k_proj"
    assert_leaves(tunes, quantized["gemma4+images", "for mlx-lm"], targets)


@pytest.mark.parametrize(
    ("name", "kind", "overrides", "cause", "is_packed"),
    [
        ("qwen3.5-moe+images", "dense", ["model.quantization.group_size=32"], "rounded to 4 bits", True),
        ("gemma3+images", "dense", ["model.quantization.group_size=32"], "rounded to 4 bits", True),
        ("gpt2", "dense", ["model.quantization.bits=8", DORA], "rounded to 8 bits", True),
        ("qwen2", "exported", ["model.frozen_dtype=bf16"], "rounded to bf16", False),
        ("qwen3", "int4", [], "it is in compressed-tensors' int4", True),
        ("qwen3-moe", "fp8", [], "it is in block-scaled FP8", False),
        ("llama", "gguf", [], "a GGUF file", True),
        ("gpt-oss", "dense", [], "other names or layouts", False),
    ],
)
def test_a_base_that_mlx_lm_cannot_read_as_trained_goes_along(
    quantized, tunes, caplog, name, kind, overrides, cause, is_packed
):
    assert_base_goes_along(tunes, caplog, quantized[name, kind], overrides, cause, is_packed)


def with_keys(*keys):
    return {"lora_parameters": {"rank": 4, "scale": 5.0, "dropout": 0.0, "keys": list(keys)}}


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("llama", "mlx", {"num_layers": 1}),
        ("gpt2", "mlx", {"fine_tune_type": "dora"}),
        ("gemma4-moe", "mlx", {}),
        ("gemma4+images", "mlx", {}),
        ("qwen3.5-moe+images", "mlx", {}),
        ("gpt-oss", "for mlx-lm", with_keys("mlp.experts.up_proj", "mlp.router")),
        ("qwen3", "mlx", with_keys("mlp.up_proj", "model.embed_tokens", "lm_head")),
    ],
)
def test_an_adapter_that_mlx_lm_trained_is_a_starting_point(quantized, tunes, name, kind, options):
    """gpt-oss does not go on to PEFT, for which Transformers would ask the Hub for kernels."""
    assert_starts_from_mlx_lm(tunes, quantized[name, kind], to_peft=name != "gpt-oss", **options)


@pytest.mark.parametrize("native", ["torch", "jax", "mlx"])
@pytest.mark.parametrize("kind", ["mlx", "fp8", "int4", "int4 in fp32"])
def test_each_backend_computes_with_each_scheme(quantized, tmp_path, kind, native):
    if kind == "int4 in fp32":
        options = {"strategy": "channel", "symmetric": False}
        folder, _ = by_compressed_tensors(
            quantized["qwen3", "dense"], tmp_path / "int4", "float32", **options
        )
    else:
        folder = quantized["qwen3", kind]
    export(folder, tmp_path / "out", format="hf")
    assert_allclose(our_logits(folder, native), their_logits(in_transformers(tmp_path / "out")), **CLOSE)
