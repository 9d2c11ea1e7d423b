"""`export --verify` on every family, on quantized bases, and on models that Transformers builds."""

import pytest
import torch

from bases import edit_json, save_published
from gguf_models import MODELS, save_model
from quantized_bases import by_bitsandbytes, by_compressed_tensors
from unified_trainer_hf.consumers.llama_cpp import missing_programs
from verified import LORA, RIGHT, WRONG, verified

pytestmark = pytest.mark.slow

QUANTIZED = "model.quantization={bits: 4, group_size: 32}"


@pytest.mark.skipif(bool(missing_programs()), reason="needs llama.cpp")
@pytest.mark.parametrize("name", MODELS)
def test_each_family_passes_in_4_bits(tmp_path, name):
    report = verified(save_model(name, tmp_path / "model"), tmp_path / "model.gguf", dtype="q4_0")
    assert (report.error, report.row("llama.cpp")) == (None, RIGHT), report.text


@pytest.mark.parametrize(("name", "more"), [("qwen2", []), ("gpt2", [QUANTIZED])])
def test_a_rounded_merge_of_a_model_that_transformers_builds(bases, tunes, name, more):
    tunes.train("run", f"model.pretrained={bases[name]}", "model.type=transformers", LORA, *more)
    report = verified(tunes.folder / "run", out := tunes.folder / "out", dtype="bf16")
    assert report.row("Transformers") == RIGHT and "the loss on" in report.text, report.text
    assert verified(tunes.folder / "run", tunes.folder / "peft", format="peft", dtype="bf16").error is None
    edit_json(out / "config.json", rms_norm_eps=0.1, layer_norm_epsilon=0.1)
    assert verified(tunes.folder / "run", out).row("Transformers") == WRONG["rotary base"]


@pytest.mark.parametrize("kind", ["nf4", "int4", "int4 in bf16", "ours"])
def test_an_adapter_on_a_quantized_base_passes(tunes, kind):
    base, more = tunes.folder / "base", []
    dense = save_published("llama", tunes.folder / "dense", hidden_size=64, intermediate_size=64)
    if kind == "nf4":
        by_bitsandbytes(dense, base)
        tunes.train("whole", f"model.pretrained={base}", "model.lora={rank: 4, also_train: lm_head}")
        assert verified(tunes.folder / "whole", tunes.folder / "head", format="peft").error is None
    elif kind.startswith("int4"):
        dtype = torch.float32 if kind == "int4" else torch.bfloat16
        by_compressed_tensors(dense, base, dtype, strategy="group", group_size=32, symmetric=False)
    else:
        base, more = dense, [QUANTIZED]
    tunes.train("run", f"model.pretrained={base}", LORA, *more)
    for format in ("peft", "mlx"):
        report = verified(tunes.folder / "run", tunes.folder / format, format=format, dtype="bf16")
        assert report.error is None, report.text
