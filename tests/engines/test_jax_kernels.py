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
from support import random_batch
from unified_trainer import InputError
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.kernels import compilers
from unified_trainer.kernels.wkv7 import PATH_ENV, TOLERANCES, log_once
from unified_trainer.kernels.wkv7_reference import reference_error
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config
from unified_trainer_jax.kernels import wkv7
from unified_trainer_jax.kernels.ffi import JaxKernels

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


def kernels_in(engine, platform):
    program = trace_step(engine, random_batch()).lower(lowering_platforms=(platform,)).as_text()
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
