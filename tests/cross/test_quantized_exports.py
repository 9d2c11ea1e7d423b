"""Runs on quantized bases leave for Transformers and PEFT with their logits."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, Mxfp4Config

peft = pytest.importorskip("peft")

from adapters import LORA, in_peft
from bases import IDS, in_transformers, our_logits, their_logits
from quantized_bases import by_bitsandbytes, by_compressed_tensors, by_mlx_lm
from quantized_runs import CLOSE
from unified_trainer.jobs.export.export import export
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*missing adapter keys")

QUANTIZE = "model.quantization.group_size=32"


def trained(tunes, base, *overrides):
    """Return a run's folder and its logits."""
    tunes.train("run", f"model.pretrained={base}", LORA, *overrides, stop_at=2)
    logits = our_logits(tunes.folder / "run")
    assert np.abs(logits - our_logits(base)).max() > 0.01
    return tunes.folder / "run", logits


def base_named_in(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize("kind", ["nf4", "fp8", "int4", "mxfp4"])
@torch.compiler.set_stance("force_eager")
def test_an_adapter_names_a_base_that_transformers_reads(quantized, tunes, tmp_path, caplog, kind):
    """The models are in fp32, since each library decodes to its model's type."""
    base, dense, options = tmp_path / "base", quantized["qwen2", "dense"], {}
    if kind == "nf4":
        by_bitsandbytes(dense, base, bnb_4bit_use_double_quant=True)
    elif kind == "int4":
        by_compressed_tensors(dense, base, torch.float32, strategy="group", group_size=32, symmetric=False)
        options = {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    elif kind == "fp8":
        base = quantized["qwen2", "fp8"]
    else:
        base, options = (
            quantized["gpt-oss", "for mlx-lm"],
            {"quantization_config": Mxfp4Config(dequantize=True)},
        )
    run, logits = trained(tunes, base)
    export(run, adapter := tmp_path / "peft", format="peft")
    assert base_named_in(adapter) == str(base) and not (adapter / "base").exists()
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, device_map="cpu", **options)
    assert ("`dequantize=True`" in caplog.text) == (kind != "nf4")
    model = peft.PeftModel.from_pretrained(model.float() if kind == "mxfp4" else model, adapter)
    model.train()  # For inference, bitsandbytes rounds the scales to bf16 on some CPUs.
    assert_allclose(model(torch.from_numpy(IDS).long()).logits.detach().numpy(), logits, **CLOSE)
    assert np.array_equal(our_logits(adapter), logits)

    export(run, merged := tmp_path / "hf", format="hf")
    assert "quantization" not in (merged / "config.json").read_text()
    assert_allclose(their_logits(in_transformers(merged)), logits, **CLOSE)


@pytest.mark.parametrize(
    ("name", "kind", "overrides", "cause"),
    [
        ("gemma3+images", "mlx", ["model.lora.train_tokens=[5,9]"], "in MLX's format"),
        ("qwen3-moe", "dense", [QUANTIZE, "model.lora.also_train=o_proj"], "rounded to 4 bits"),
        ("llama", "nf4", ["model.lora.also_train=down_proj"], "down_proj.weight` quantized"),
        ("qwen3-moe", "dense", [QUANTIZE, "model.type=transformers"], "rounded to 4 bits"),
        ("llama", "gguf", [], "a GGUF file"),
    ],
)
def test_a_base_that_transformers_cannot_read_goes_along(
    quantized, tunes, tmp_path, caplog, name, kind, overrides, cause
):
    run, logits = trained(tunes, base := quantized[name, kind], *overrides)
    export(run, adapter := tmp_path / "peft", format="peft")
    assert cause in caplog.text and f"names {adapter / 'base'}, a copy as it was trained, of " in caplog.text
    assert_allclose(their_logits(in_peft(adapter)), logits, **CLOSE)
    assert_allclose(our_logits(adapter.rename(tmp_path / "moved")), logits, **CLOSE)

    caplog.clear()
    export(run, alone := tmp_path / "alone", format="peft", adapter=True)
    assert cause in caplog.text and "all the same" in caplog.text
    assert base_named_in(alone) == str(base) and not (alone / "base").exists()
    assert np.array_equal(our_logits(alone), logits)


def test_a_dense_folder_of_mlx_is_named_only_if_its_layout_is_that_of_transformers(
    quantized, tunes, tmp_path
):
    for name, is_copied in (("qwen2", False), ("gpt2", True)):
        base = by_mlx_lm(quantized[name, "exported"], tmp_path / name)
        tunes.train(f"{name} run", f"model.pretrained={base}", LORA, stop_at=1)
        export(tmp_path / f"{name} run", adapter := tmp_path / f"{name} peft", format="peft")
        assert (adapter / "base").exists() == is_copied
        assert_allclose(their_logits(in_peft(adapter)), our_logits(tmp_path / f"{name} run"), **CLOSE)


def test_a_run_goes_on_from_an_adapter_alone_on_its_rounded_base(quantized, tunes, tmp_path):
    run, _ = trained(tunes, quantized["llama", "dense"], QUANTIZE)
    export(run, alone := tmp_path / "alone", format="peft", adapter=True)
    assert tunes.config("next", f"model.pretrained={alone}").model.quantization.group_size == 32
    with pytest.raises(InputError, match="rounds other matrices"):
        open_model(alone, LoadOptions(in_transformers=True)).stored_specs()
