"""What JAX would run on a GPU or a TPU, as far as a CPU can show it."""

import itertools
import re
from functools import partial

import pytest

jax = pytest.importorskip("jax")

import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from jax_steps import engine_for, on_two_devices, pretend, trace_step
from plain_attention import assert_attends, packed_batch, plain_attention, random_inputs, segments_of
from support import MODELS, language_engine, random_batch
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.models.families import LlamaConfig
from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.layers import cudnn, splash
from unified_trainer_jax.layers.dispatch import attend
from unified_trainer_jax.layers.mask import Mask, build_mask
from unified_trainer_jax.mesh import by_rows

LENGTH = 2049
"""Odd, and longer than any other axis of the models here."""


def llama(head_size=16, window=None, **settings):
    sizes = {"layers": 1, "width": 4 * head_size, "heads": 4, "kv_heads": 2, "context_length": 8192}
    windowed = {"variant": "mistral", "sliding_window": window} if window else {}
    return LlamaConfig(**sizes | windowed | settings)


def batch_of(is_packed, document=300):
    batch = packed_batch(LENGTH, document, rows=2)
    return batch if is_packed else {name: batch[name] for name in ("input_ids", "labels")}


def kernels_in(program):
    """Return the fused attention kernels that a lowered program calls, having checked that it is linear."""
    for shape in set(re.findall(r"tensor<((?:\d+x)+)", program)):
        assert sum(int(size) >= LENGTH for size in shape.split("x")[:-1]) < 2, shape
    return set(
        re.findall(r"cudnn\$(\w+)", program) + re.findall(r'kernel_name = "splash_mha_(\w+)"', program)
    )


CUDNN = {"fmhaSoftmax", "fmhaSoftmaxBackward"}
SPLASH = {"fwd_residuals", "dq_no_residuals", "dkv_no_residuals"}
PACKED_SPLASH = {name.replace("_", "_segmented_", 1) for name in SPLASH}


@pytest.mark.parametrize(
    ("name", "precision", "is_packed", "window", "path", "kernels"),
    [
        ("H100", "bf16", True, 100, "cuDNN", CUDNN),
        ("A100", "fp16", False, 100, "cuDNN", CUDNN),
        ("A100", "bf16", True, None, "blocks", set()),
        ("TPU", "bf16", True, 100, "splash", PACKED_SPLASH),
        ("TPU", "bf16", False, None, "splash", SPLASH),
        ("TPU", "fp32", False, None, "blocks", set()),
    ],
)
def test_a_step_lowers_to_the_attention_that_it_names_and_has_no_square_array(
    monkeypatch, name, precision, is_packed, window, path, kernels
):
    platform, batch = pretend(monkeypatch, name), batch_of(is_packed)
    engine = engine_for(llama(window=window), precision)
    program = trace_step(engine, batch).lower(lowering_platforms=(platform,)).as_text()
    assert (engine.attention_path(batch), kernels_in(program)) == (path, kernels)
    if path == "cuDNN":
        settings = set(
            re.findall(r"(mask_type|sliding_window_length|max_seg_per_batch)\\22: (?:\\22)?(\w+)", program)
        )
        mask_type, documents = ("PADDING_CAUSAL", "32") if is_packed else ("CAUSAL", "1")
        assert settings == {
            ("mask_type", mask_type),
            ("sliding_window_length", "100"),
            ("max_seg_per_batch", documents),
        }
        key_heads = set(re.findall(r"fmhaSoftmax\(.*: \(tensor<\w+>, tensor<2x2050x(\d+)x16", program))
        assert key_heads == {"4" if is_packed else "2"}  # JAX's offsets are wrong for grouped heads.


@pytest.mark.parametrize(
    ("name", "precision", "head_size", "batch", "path"),
    [
        ("T4", "fp16", 16, batch_of(False), "blocks"),
        ("H100", "fp32", 16, batch_of(False), "blocks"),
        ("H100", "bf16", 20, batch_of(False), "blocks"),
        ("H100", "bf16", 136, batch_of(False), "blocks"),
        ("H100", "bf16", 16, batch_of(True, document=65), "cuDNN"),
        ("H100", "bf16", 16, batch_of(True, document=64), "blocks"),
        ("RTX 5090", "bf16", 16, batch_of(True), "blocks"),
        ("RTX 5090", "bf16", 16, batch_of(False), "cuDNN"),
        ("TPU", "fp16", 16, packed_batch(128), "dense"),
    ],
)
def test_a_fused_kernel_is_chosen_only_within_its_limits(
    monkeypatch, name, precision, head_size, batch, path
):
    pretend(monkeypatch, name)
    assert engine_for(llama(head_size), precision).attention_path(batch) == path


def test_packed_rows_on_hopper_keep_only_the_inputs_of_attention(monkeypatch):
    pretend(monkeypatch, "H100")
    q, k = (jax.ShapeDtypeStruct((2, 1024, heads, 64), jax.numpy.bfloat16) for heads in (8, 2))
    mask = Mask(np.arange(1024), np.zeros((2, 1024), np.int32), None)
    kept = jax.eval_shape(lambda *qkv: jax.vjp(lambda *x: attend(*x, mask, None), *qkv)[1], q, k, k)
    assert sum(x.size for x in jax.tree.leaves(kept)) < 1.01 * (q.size + 2 * k.size)


@pytest.mark.parametrize("name", ["H100", "TPU"])
@pytest.mark.parametrize("model", ["gemma4-all", "qwen3_5_moe-all", "gpt_oss-all"])
def test_experts_sinks_and_the_delta_rule_lower_without_a_square_array(monkeypatch, name, model):
    platform, batch = pretend(monkeypatch, name), batch_of(is_packed=True)
    program = (
        trace_step(engine_for(MODELS[model], "bf16"), batch).lower(lowering_platforms=(platform,)).as_text()
    )
    assert bool(kernels_in(program)) == (model != "gpt_oss-all")  # No fused kernel takes its sinks.
    assert ("ragged_dot" in program) == (name == "TPU")


def test_the_experts_of_a_tpu_compute_what_the_tiles_do(monkeypatch):
    model, batch = MODELS["gpt_oss-all"], random_batch()
    expected = language_engine("jax", model).gradients(batch)
    pretend(monkeypatch, "TPU")
    for name, gradient in language_engine("jax", model).gradients(batch).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)


def test_a_model_without_attention_names_no_path():
    assert engine_for(MODELS["rwkv7"]).attention_path(packed_batch(16)) is None


def lower_sharded_steps():
    for name in ("H100", "TPU"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            platform = pretend(monkeypatch, name)
            engine = engine_for(llama(), "bf16", assignment=DeviceAssignment(2, 0, 2, shard_size=2))
            inputs = by_rows((batch_of(True), np.zeros((2, 4), np.uint32)), engine._mesh)
            step = jax.jit(engine._differentiate)
            traced = step.trace(engine.tensors["weights"], engine.buffers, *inputs, np.float32(1))
            print(*sorted(kernels_in(traced.lower(lowering_platforms=(platform,)).as_text())))


def test_a_sharded_step_lowers_to_the_fused_kernels():
    code = "import test_jax_accelerators as tests; tests.lower_sharded_steps()"
    done = on_two_devices(code)
    assert [set(line.split()) for line in done.stdout.splitlines()] == [CUDNN, PACKED_SPLASH], done.stderr


def mask_of(q, segments, window=None):
    return build_mask(BatchContext({"input_ids": q, "segment_ids": segments}, None), window)


@pytest.mark.parametrize(("length", "is_packed", "window"), [(601, True, 130), (100, False, None)])
def test_splash_attention_and_its_gradients_are_the_plain_ones(length, is_packed, window):
    segments = segments_of([1, 127, 129, 3, 341], [500, 101]) if is_packed else None
    q, k, v, grad = random_inputs(2, length, 4, 2, 20)
    attend = partial(splash.attend, mask=mask_of(q, segments, window), interpret=True)
    with jax.default_matmul_precision("highest"):
        output, backward = jax.vjp(jax.jit(attend), q, k, v)
        assert_attends([output, *backward(grad)], plain_attention(q, k, v, grad, segments, window))


def test_the_offsets_that_reach_cudnn_cover_each_document_and_every_token():
    rows = [[33], [1] * 31 + [2], [10, 1, 22], [32, 1]]
    q = np.zeros((4, 34, 3, 8))  # With one token of padding
    mask = mask_of(q[:, :33], segments_of(*rows))
    assert cudnn.has_room(mask)
    lengths, offsets = cudnn.document_spans(mask.starts == mask.indices, 34)
    lengths, _, offsets, _ = jax_cudnn._fix_seqlen_offsets(lengths, lengths, offsets, offsets, q, q)

    expected = [length for row in rows for length in (*row[:-1], row[-1] + 1)]
    expected += [0] * (4 * cudnn.MAX_DOCUMENTS - len(expected))
    assert lengths.ravel().tolist() == expected
    elements = [0, *itertools.accumulate(length * 3 * 8 for length in expected)]
    assert offsets.ravel().tolist()[: len(elements)] == elements


@pytest.mark.parametrize(("name", "precision", "casts"), [("T4", "fp16", True), ("H100", "bf16", False)])
def test_an_accelerator_casts_a_frozen_matrix_only_behind_a_barrier(monkeypatch, name, precision, casts):
    platform = pretend(monkeypatch, name)
    frozen = {"pretrained": "base", "lora": {"rank": 2}, "frozen_dtype": "bf16", "tie_embeddings": True}
    traced = trace_step(engine_for(llama(ffn_width=96, **frozen), precision), packed_batch(10))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    matrix = r"tensor<(?:64|96|256)x(?:32|64|96)xbf16>"
    sources = re.findall(rf"stablehlo.convert (%\S+) : \({matrix}\)", program)
    assert bool(sources) == casts
    for source in sources:
        assert re.search(rf"{source.removesuffix('#1')}:2 = stablehlo.optimization_barrier", program), source
