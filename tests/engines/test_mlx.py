import ctypes.util
import os
import shutil
import sys

import pytest

from hangups import run_with_a_signalling_compiler
from ranks import command_of

mx = pytest.importorskip("mlx.core")

from support import MODELS, language_engine, random_batch, run_python
from unified_trainer.engine.protocol import Step, StepBatch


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
