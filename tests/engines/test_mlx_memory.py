"""The peak of MLX's memory in a step."""

from dataclasses import replace

import pytest

mx = pytest.importorskip("mlx.core")

from packed_models import FORMATS, packed_twins
from plain_attention import packed_batch
from support import MODELS, inference_recipe, language_engine
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.protocol import Step, StepBatch
from unified_trainer.models import FAMILIES
from unified_trainer.models.families import LlamaConfig
from unified_trainer_mlx import device


def engine_for(model, **settings):
    return language_engine("mlx", model, replace(inference_recipe(model), **settings))


def peak_of_step(engine, batch):
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    float(engine.step(Step(1, StepBatch([batch], batch["labels"].size), 1e-3, [0])).loss)
    mx.synchronize()
    return mx.get_peak_memory() - before


@pytest.mark.parametrize(
    ("model", "jit_compile"),
    [
        (LlamaConfig(layers=1, width=8, heads=1, context_length=8192), True),
        pytest.param(
            LlamaConfig(layers=2, width=8, heads=1, context_length=8192), False, marks=pytest.mark.slow
        ),
        pytest.param(FAMILIES["rwkv7"](layers=1, width=64), False, marks=pytest.mark.slow),
    ],
    ids=["compiled", "uncompiled", "rwkv7"],
)
def test_memory_is_linear_in_the_length_of_a_packed_row(model, jit_compile):
    engine = engine_for(model, jit_compile=jit_compile)
    short, long = (peak_of_step(engine, packed_batch(length)) for length in (1024, 8192))
    assert long < 12 * short  # A square would give 64. The peak varies with how far MLX runs ahead.


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lora_keeps_no_cast_of_its_base_compiled_or_not(precision):
    sizes = {"layers": 12, "width": 128, "heads": 2, "ffn_width": 512, "context_length": 8}
    frozen = {"pretrained": "base", "frozen_dtype": "bf16", "lora": {"rank": 1, "targets": ["q_proj"]}}
    model = LlamaConfig(**sizes, **frozen, tie_embeddings=True)
    cast_base = (4 if precision == "fp32" else 2) * 12 * (4 * 128 * 128 + 3 * 128 * 512)
    for jit_compile in (False, True):
        engine = engine_for(model, precision=precision, jit_compile=jit_compile)
        peak_of_step(engine, packed_batch(2))  # The first step also makes the weights.
        assert peak_of_step(engine, packed_batch(2)) < cast_base / 2


@pytest.mark.parametrize(
    ("info", "limits"), [(DeviceInfo("metal", 2**33), [2**33]), (DeviceInfo("cuda", 2**33), [])]
)
def test_an_engine_wires_what_metal_recommends(monkeypatch, info, limits):
    asked = []
    monkeypatch.setattr(device, "device_info", lambda: info)
    monkeypatch.setattr(mx, "set_wired_limit", asked.append)
    engine_for(MODELS["llama"])
    assert asked == limits


def test_the_path_is_named_for_the_batch_without_its_padding():
    engine, batch = (
        engine_for(LlamaConfig(layers=1, width=8, heads=1, context_length=1024)),
        packed_batch(1024),
    )
    assert engine.attention_path(batch) == "blocks"
    batch["labels"][:, 500:] = -100
    assert engine.attention_path(batch) == "dense"
    assert engine_for(MODELS["rwkv7"]).attention_path(batch) is None


@pytest.mark.parametrize("jit_compile", [False, True])
def test_qlora_keeps_no_decoded_matrix(jit_compile):
    sizes = {"layers": 12, "width": 128, "heads": 2, "ffn_width": 512, "context_length": 8}
    model = LlamaConfig(**sizes, pretrained="base", lora={"rank": 1, "targets": ["q_proj"]})
    engine, _ = packed_twins("mlx", model, [FORMATS["4 bits"]], jit_compile=jit_compile)
    peak_of_step(engine, packed_batch(2))
    assert peak_of_step(engine, packed_batch(2)) < 4 * 12 * (4 * 128 * 128 + 3 * 128 * 512) / 2
