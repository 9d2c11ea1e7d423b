"""The C++ and CUDA kernels under JAX, and the choice among them."""

import ctypes
import logging
import re
import struct
from functools import partial
from types import SimpleNamespace

import pytest

jax = pytest.importorskip("jax")

import numpy as np
from numpy.testing import assert_allclose

from golden import BATCH, EXPECTED, WEIGHTS_FILE, assert_gradients
from jax_steps import engine_for, pretend, trace_step
from kernel_paths import needs_compiler, shimmed
from plain_attention import assert_attends, random_inputs
from support import language_engine, random_batch
from unified_trainer import InputError
from unified_trainer.engine.targets import SHARED
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.kernels import compilers
from unified_trainer.kernels.wkv7 import PATH_ENV, TOLERANCES, log_once
from unified_trainer.kernels.wkv7_reference import reference_error
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import FAMILIES, RWKV7Config
from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.kernels import wkv7
from unified_trainer_jax.kernels.ffi import JaxKernels
from unified_trainer_jax.layers import dispatch
from unified_trainer_jax.layers.mask import build_mask, with_prefix_lengths

MODEL = RWKV7Config(layers=2, width=64, head_size=32)
Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


@pytest.fixture(autouse=True)
def fresh_choice():
    caches = (wkv7._choose, wkv7.kernels_of, log_once)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def cuda_on_the_cpu(monkeypatch, device=0):
    """Let XLA's CPU call the CUDA source, which the shim runs, in the place of the path `cuda`."""

    def kernels_of(path, dtype, size):
        library = shimmed(size, dtype)

        def on_stream(name, fields, threads):
            return getattr(library, name)(ctypes.c_void_p(fields), struct.pack("2Q", device, 0))

        functions = {name: Kernel(partial(on_stream, name)) for name in ("wkv7_forward", "wkv7_backward")}
        kept.append(SimpleNamespace(**functions, describe_error=library.describe_error))
        return JaxKernels(kept[-1], "cpu", np.dtype(dtype), f"shim_{dtype}")

    kept = []
    monkeypatch.setattr(wkv7, "kernels_of", kernels_of)
    monkeypatch.setattr(wkv7, "paths_on", lambda kind: ["cuda", "chunked"])


def kernels_in(engine, platform, batch=None):
    program = trace_step(engine, batch or random_batch()).lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r'kernel = "([\w.]+)"', program))


@pytest.mark.parametrize("path", ["chunked", pytest.param("cuda", marks=needs_compiler)])
def test_the_other_paths_give_the_official_gradients(monkeypatch, path):
    """The contract's tests take the C++ kernels."""
    cuda_on_the_cpu(monkeypatch)
    monkeypatch.setenv(PATH_ENV, path)
    engine = load_engine(open_model(WEIGHTS_FILE), "jax", ema=False)
    assert_allclose(float(engine.evaluate(BATCH).mean), EXPECTED["loss"], atol=1e-4)
    assert_gradients(engine.gradients(BATCH), EXPECTED)


@needs_compiler
def test_the_cuda_source_is_right_in_bf16(monkeypatch):
    cuda_on_the_cpu(monkeypatch)
    error = reference_error(partial(wkv7.solve, "bfloat16", "cuda"), "bfloat16", 32)
    assert 1e-4 < error < TOLERANCES["bfloat16"]


@needs_compiler
def test_an_error_of_cuda_is_named_and_the_chunked_form_takes_over(monkeypatch):
    cuda_on_the_cpu(monkeypatch, device=3)
    choice = wkv7.select_path("float32", 32)
    assert choice.path == "chunked"
    assert "wkv7_forward could not start: invalid device" in choice.passed_over["cuda"]


@needs_compiler
def test_a_step_on_a_cpu_calls_the_fused_kernels():
    stems = (f"rwkv7_float32_32.{name}" for name in ("mix", "heads", "squared_relu"))
    assert kernels_in(engine_for(MODEL), "cpu") == {
        f"{x}_{way}" for x in stems for way in ("forward", "backward")
    }


@pytest.mark.skipif(not compilers.find_nvcc(), reason="needs nvcc")
def test_a_step_lowers_to_the_cuda_kernels_that_nvcc_builds(monkeypatch):
    platform = pretend(monkeypatch, "H100")
    monkeypatch.setattr(wkv7, "reference_error", lambda *trial: 0.0)  # No trial can run here.
    names = {"cuda_rwkv7_bfloat16_32.wkv7_forward", "cuda_rwkv7_bfloat16_32.wkv7_backward"}
    assert kernels_in(engine_for(MODEL, "bf16"), platform) == names


def test_a_tpu_takes_the_chunked_form_without_a_warning(monkeypatch, caplog):
    platform = pretend(monkeypatch, "TPU")
    assert kernels_in(engine_for(MODEL, "bf16"), platform) == set()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_without_a_compiler_the_log_says_why_and_a_path_that_is_asked_for_is_an_error(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert kernels_in(engine_for(MODEL), "cpu") == set()
    expected = "the chunked form; not the C++ kernel, since there is no C++ compiler. Install"
    assert [record.levelno for record in caplog.records if expected in record.message] == [logging.WARNING]
    monkeypatch.setenv(PATH_ENV, "cpu")
    with pytest.raises(InputError, match=r"asks for the C\+\+ kernel, but there is no"):
        wkv7.select_path("float32", 32)


SHAPE = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2}
DECODER = {"attention", "norm", "gate"}


@needs_compiler
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FAMILIES["llama"](**SHAPE), DECODER),
        (FAMILIES["gpt2"](layers=1, width=128, heads=4), {"attention", "norm"}),
        (FAMILIES["qwen3_5"](**SHAPE | {"layers": 1}, full_layers=[0], linear_key_heads=2), DECODER),
        (FAMILIES["gpt_oss"](**SHAPE | {"layers": 1}, sliding_window=9, experts=4), {"attention", "norm"}),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_a_decoder_uses_the_kernels_and_computes_the_same_without(monkeypatch, config, expected):
    monkeypatch.setattr(dispatch, "core_count", lambda: 16)  # Heads of keys are then repeated.
    engine, batch = language_engine("jax", config), random_batch(8, 64)
    if config.type != "gpt2":
        batch["segment_ids"] = (batch["input_ids"] < 8).cumsum(1, dtype="int32")
    names = {f"decoder_float32.{name}_{way}" for name in expected for way in ("forward", "backward")}
    assert (engine.attention_path(batch), kernels_in(engine, "cpu", batch)) == ("C++", names)
    fast = engine.gradients(batch)
    monkeypatch.setenv("UNIFIED_TRAINER_FAST_MATMUL", "0")
    engine = language_engine("jax", config)
    assert engine.attention_path(batch) == "dense"
    for name, gradient in engine.gradients(batch).items():
        assert_allclose(fast[name], gradient, atol=1e-6 + 1e-4 * abs(gradient).max(), err_msg=name)


@needs_compiler
@pytest.mark.parametrize("window", [None, 100])
def test_the_kernel_attends_after_a_shared_prefix_as_the_blocks_do(monkeypatch, window):
    monkeypatch.setattr(dispatch, "core_count", lambda: 1)
    segments = np.stack([np.repeat([SHARED, 1, 2], row) for row in ([70, 90, 41], [0, 150, 51])])
    q, k, v, grad = random_inputs(2, 201, 4, 2, 32)
    mask = build_mask(
        BatchContext(with_prefix_lengths({"input_ids": q, "segment_ids": segments}), None), window
    )
    results = []
    for switch, path in (("1", "C++"), ("0", "blocks")):
        monkeypatch.setenv("UNIFIED_TRAINER_FAST_MATMUL", switch)
        assert dispatch._choose_path(q.shape, q.dtype, mask, has_sinks=False) == path
        y, backward = jax.vjp(jax.jit(lambda *qkv: dispatch.attend(*qkv, mask)), q, k, v)
        results.append([y, *backward(grad.reshape(y.shape))])
    assert_attends(*results)
