"""Adapters of every family on every backend, and those with more than factors on several devices."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoTokenizer

from adapters import LORA, assert_relay_is_unbroken
from bases import NEWER_BASES, Bases
from ranks import assert_alike, finish
from support import write_questions

pytestmark = pytest.mark.slow

EVERYTHING = (
    LORA,
    "model.lora={variant: dora, also_train: [norm, o_proj], rank_pattern: {q_proj: 2}}",
    f"model.add_tokens={[*(f'<{number}>' for number in range(20)), 'red thread']}",
)
EXPERTS = (
    LORA,
    "model.lora={targets: [q_proj, gate_up_proj, down_proj, router]}",
    "model.lora={also_train: lm_head, train_tokens: [225]}",
)


@pytest.mark.parametrize("name", NEWER_BASES)
def test_a_run_goes_from_mlx_over_jax_to_torch(tunes, name):
    assert_relay_is_unbroken(tunes, Bases(tunes.folder)[name])


@pytest.mark.parametrize(
    ("name", "more"), [("gemma4", EVERYTHING), ("gpt-oss", EXPERTS)], ids=["dora", "experts"]
)
@pytest.mark.parametrize("kind", ["null", "transformers"])
def test_a_run_changes_devices(tunes, name, more, kind):
    settings = (
        f"model.pretrained={Bases(tunes.folder)[name]}",
        f"model.type={kind}",
        *more,
        "training.max_steps=4",
    )
    tunes.train("whole", *settings)
    legs = [("torch", "fsdp"), ("jax", "fsdp"), ("mlx", "data")] if kind == "null" else [("torch", "fsdp")]
    for step, (backend, strategy) in enumerate([*legs, ("lightning", "data")], 1):
        spread = f"backend={backend}", f"parallel={{devices: 2, strategy: {strategy}}}"
        finish(tunes, "run", *settings, *spread, *[f"--stop-at={step}"] * (step <= len(legs)))
    assert_alike(tunes, "run", "whole")


@pytest.mark.parametrize(
    ("name", "more", "how"),
    [
        *(("llama", EVERYTHING, f"backend={backend}") for backend in ("torch", "jax", "mlx")),
        ("llama", EVERYTHING, "model.type=transformers"),
        ("gpt-oss", EXPERTS, "model.type=transformers"),
    ],
)
def test_compiled_half_precision_stays_near(tunes, name, more, how):
    settings = f"model.pretrained={Bases(tunes.folder)[name]}", *more, "training.max_steps=2"
    tunes.train("plain", *settings)
    fast = "training={precision: bf16, jit_compile: true, activation_checkpointing: true}"
    with torch.compiler.set_stance(force_backend=CompileCounterWithBackend("aot_eager")):
        tunes.train("fast", *settings, how, fast)
    for key in ("loss", "grad_norm"):
        assert_allclose(tunes.column("fast", key), tunes.column("plain", key), rtol=5e-2)


@pytest.mark.parametrize(
    ("name", "template", "untrained"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "chatml", ["<|im_start|>", "<|im_end|>"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "null", []),
        ("ibm-granite/granite-4.0-350m", "null", []),
    ],
)
def test_only_a_published_base_has_untrained_chat_tokens(tunes, name, template, untrained):
    write_questions(rows := tunes.folder / "rows.jsonl")
    data = f"data.train={rows}", f"data.chat_template={template}", "data.seq_len=64"
    tunes.train("run", f"model.pretrained={name}", *data, "model.lora={}", "training.batch_size=1", stop_at=1)
    ids = tunes.manifest("run", 1)["config"]["model"]["lora"]["train_tokens"]
    assert AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(ids) == untrained
