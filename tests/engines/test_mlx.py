import ctypes.util
import os
import shutil
import sys

import pytest

from hangups import run_with_a_signalling_compiler
from ranks import command_of

mx = pytest.importorskip("mlx.core")

import numpy as np

from plain_attention import assert_attends, plain_attention, random_inputs, segments_of
from support import MODELS, language_engine, random_batch, run_python
from unified_trainer.engine.protocol import Step, StepBatch
from unified_trainer.models.forward import BatchContext
from unified_trainer_mlx.layers import dispatch
from unified_trainer_mlx.layers.mask import build_mask
from unified_trainer_mlx.layers.mlp import gated


def test_memory_stays_level_over_many_lengths():
    engine, used = language_engine("mlx", MODELS["llama"]), {}
    for number in range(1, 301):
        # Both measurements follow the same length. The second comes after many that the first has not seen.
        length = 256 if number % 100 == 0 else 16 + (number * 4 if number < 100 else number * 7) % 240
        float(engine.step(Step(number, StepBatch([random_batch(1, length)], length), 1e-3, [0])).loss)
        mx.synchronize()
        used[number] = mx.get_active_memory() + mx.get_cache_memory()
    assert used[300] == pytest.approx(used[100], rel=0.1)


@pytest.mark.skipif(
    sys.platform != "linux" or not ctypes.util.find_library("openblas"), reason="needs OpenBLAS"
)
@pytest.mark.parametrize(("switch", "library"), [("1", "openblas"), ("0", "mlx_cpu.libs")])
def test_mlx_binds_to_the_systems_blas_unless_told_not_to(switch, library):
    code = "import unified_trainer_mlx.backend, mlx.core as mx; mx.eval(mx.ones((9, 9)) @ mx.ones((9, 9)))"
    done = run_python(
        "-c", code, env=os.environ | {"UNIFIED_TRAINER_FAST_MATMUL": switch, "LD_DEBUG": "bindings"}
    )
    [binding] = [line for line in done.stderr.splitlines() if "libmlx" in line and "`cblas_sgemm'" in line]
    assert library in binding.split(" to ")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_rest_of_the_process_does_not_see_that_blas():
    code = "import ctypes, unified_trainer_mlx.backend; print(hasattr(ctypes.CDLL(None), 'sgemm_'))"
    assert run_python("-c", code).stdout == "False\n"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
def test_sigterm_to_the_whole_group_during_the_first_compilation_saves(runs):
    if mx.default_device() != mx.cpu:
        pytest.skip("MLX runs g++ only for a CPU")
    command = command_of(runs, "run", "backend=mlx")
    code, errors = run_with_a_signalling_compiler(command, runs.folder, runs.folder / "run" / "metrics.jsonl")
    assert (code, runs.saved("run")) == (143, [1]), errors
    assert "Traceback" not in errors
    runs.train("whole", "backend=mlx", stop_at=1)
    runs.assert_identical("run", "whole", 1)


DOCUMENTS = segments_of([1, 127, 129, 3, 341], [500, 101])
WITH_PREFIX = np.where(np.arange(601) < [[140], [9]], -1, DOCUMENTS).astype(np.int32)


@pytest.mark.parametrize(
    ("length", "segments", "window"),
    [
        (601, None, None),
        (601, WITH_PREFIX, None),
        (601, DOCUMENTS, 130),
        (640, None, 1),
        (520, None, None),
        (520, None, 500),
        (300, WITH_PREFIX[:, :300], None),
        (300, None, 90),
    ],
    ids=[
        "causal",
        "prefix",
        "packed-window",
        "window",
        "short-block",
        "long-window",
        "dense",
        "dense-window",
    ],
)
def test_attention_and_its_gradients_are_the_plain_ones(length, segments, window):
    q, k, v, grad = random_inputs(2, length, 4, 2, 6)
    batch = {"input_ids": q} | ({} if segments is None else {"segment_ids": mx.array(segments)})
    mask = build_mask(BatchContext(batch, None), window)
    outputs, gradients = mx.vjp(
        lambda *qkv: dispatch.attend(*(x.swapaxes(1, 2) for x in qkv), mask),
        list(map(mx.array, (q, k, v))),
        [mx.array(grad).flatten(2)],
    )
    assert_attends(outputs + gradients, plain_attention(q, k, v, grad, segments, window))


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_gelu_has_the_shape_of_each_input_and_a_finite_gradient(dtype):
    for x in (np.linspace(-6, 6, 96), np.array([-6e4, -50, 0, 50, 6e4])):
        expected = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        inputs = mx.array(x, dtype)
        [y], [gradient] = mx.vjp(lambda x: gated("gelu", x, 1), [inputs], [mx.ones_like(inputs)])
        np.testing.assert_allclose(y, expected, atol=1e-6 if dtype == mx.float32 else 1e-2, rtol=1e-6)
        assert np.isfinite(np.array(gradient)).all()
