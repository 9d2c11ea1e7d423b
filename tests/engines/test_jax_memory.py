"""The memory that XLA plans for a step, with its optimisations on."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax_steps import engine_for, record_programs, temporary_bytes, trace_step
from plain_attention import packed_batch
from unified_trainer.models import FAMILIES
from unified_trainer.models.families import LlamaConfig

FROZEN = {"pretrained": "base", "frozen_dtype": "bf16"}


@pytest.mark.parametrize(
    "model",
    [
        LlamaConfig(layers=1, width=32, heads=4, kv_heads=2, context_length=8192),
        pytest.param(FAMILIES["rwkv7"](layers=1, width=64), marks=pytest.mark.slow),
    ],
    ids=["llama", "rwkv7"],
)
def test_memory_is_linear_in_the_length_of_a_packed_row(model):
    engine = engine_for(model)
    short, long = (temporary_bytes(trace_step(engine, packed_batch(length))) for length in (1024, 8192))
    assert long < 8.5 * short


@pytest.mark.slow
def test_activation_checkpointing_saves_most_of_a_deep_model():
    model, batch = LlamaConfig(layers=6, width=32, heads=1, context_length=2048), packed_batch(2048)
    plain, checkpointed = (
        temporary_bytes(trace_step(engine_for(model, activation_checkpointing=is_on), batch))
        for is_on in (False, True)
    )
    assert checkpointed < plain / 2


def test_a_long_prompt_needs_no_square_of_scores(monkeypatch):
    engine = engine_for(LlamaConfig(layers=1, width=32, heads=4, context_length=8192))
    decoder, calls = engine.decoder(1), record_programs(engine, monkeypatch, runs=False)
    decoder.prefill(0, 0, packed_batch(8192)["input_ids"][0])
    [traced] = calls["run_block"]
    assert temporary_bytes(traced) < 8192**2 / 2  # Not even a byte for each score of one head


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_compiled_step_widens_only_one_frozen_matrix_at_a_time(precision):
    """The tied head is the largest matrix, and a third of the base."""
    sizes = {"layers": 2, "width": 256, "heads": 2, "ffn_width": 512, "vocab_size": 2560, "context_length": 8}
    model = LlamaConfig(**sizes, **FROZEN, tie_embeddings=True, lora={"rank": 2, "targets": ["q_proj"]})
    needed = temporary_bytes(trace_step(engine_for(model, precision), packed_batch(4)))
    assert needed < 1.25 * 4 * model.vocab_size * model.width


def test_a_compiled_step_widens_only_one_block_of_frozen_experts_at_a_time():
    sizes = {"layers": 3, "width": 128, "heads": 1, "experts": 32, "expert_width": 128, "context_length": 8}
    model = FAMILIES["qwen3_moe"](**sizes, **FROZEN, lora={"rank": 1})
    assert temporary_bytes(trace_step(engine_for(model), packed_batch(4))) < 1.25 * 4 * 32 * 3 * 128 * 128


def lora_bytes(layers):
    """Return what an uncompiled backward pass is handed, and all the temporaries of a compiled step."""
    model = LlamaConfig(layers=layers, width=256, heads=4, context_length=160, **FROZEN, lora={"rank": 4})
    engine, batch = engine_for(model), packed_batch(160, 70)

    def backward(weights, base):
        return jax.vjp(lambda w: engine._run(w | base, batch, jax.random.key(0), "train")[0].mean, weights)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward, engine.tensors["weights"], engine.buffers))
    activations = sum(4 * array.size for array in kept if array.dtype == "float32")
    return np.array([activations, temporary_bytes(trace_step(engine, batch))])


@pytest.mark.slow
def test_compiled_lora_keeps_little_more_than_uncompiled_lora():
    """The difference leaves out the temporaries that only one block has at a time."""
    uncompiled, compiled = lora_bytes(6) - lora_bytes(2)
    assert compiled <= 1.2 * uncompiled
