import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

# Tests run side by side on tiny models, where more threads only get in each other's way.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["UNIFIED_TRAINER_CACHE"] = str(Path(__file__).parent.parent / ".pytest_cache" / "unified-trainer")
if "PYTHONPATH" in os.environ:  # It may name a source tree, and tests start processes in other folders.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))
    )

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support", "golden")

from support import GPUS, Runs, write_text
from unified_trainer.plugins.backends import all_backends, installed_backends
from unified_trainer.utils.allocator import tune_gc

# The frameworks read these as they are imported, and the processes that tests start inherit them.
if GPUS:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Many processes and frameworks share one GPU.
    # Tests compare runs to the last bit, so no kernel may add in any order, or be chosen by its timing.
    repeatable = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{repeatable} {os.environ.get('XLA_FLAGS', '')}"
    os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TORCHINDUCTOR_DETERMINISTIC": "1"}
    os.environ["TORCH_DYNAMO_AUTOMATIC_DYNAMIC_SHAPES"] = "0"  # Or earlier shapes would choose the program.
else:
    # XLA's optimisations take far longer than the few tiny steps that they would speed up.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["TRITON_INTERPRET"] = "1"

tune_gc()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--backend", help="Run the contract suite on this backend alone; it must be installed.")


def pytest_configure(config):
    if config.option.markexpr != "slow":  # Only those ask the Hub.
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.environ["UNIFIED_TRAINER_CACHE"] + "/hub"}
        # XLA's older emitters compile in half the time. A flag that XLA does not know would end the process.
        if find_spec("jaxlib") and version("jaxlib").startswith("0.10."):
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    for backend in installed_backends():
        if backend.name == "mlx":
            backend.load()  # It has to choose its BLAS before a test imports MLX.


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    if only := metafunc.config.getoption("--backend"):
        cases = [only]
    else:
        cases = [
            pytest.param(
                name, marks=pytest.mark.skipif(bool(found.missing()), reason=f"needs the {name} extra")
            )
            for name, found in all_backends().items()
        ]
    metafunc.parametrize("backend", cases, scope="session")


@pytest.fixture(scope="module", autouse=True)
def room_for_jax_programs():
    """JAX keeps each compiled program mapped, and Linux allows a process 65,530 mappings by default."""
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        sys.modules["jax"].clear_caches()


@pytest.fixture(autouse=True)
def room_for_torch_programs():
    """On a GPU each run compiles. Past its limit torch stops that, and rounds unlike a new process."""
    if GPUS and "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "train.txt", 1000)


@pytest.fixture
def runs(request, tmp_path, text):
    """Tiny runs in a fresh folder, on the test's backend if it has one."""
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else "auto"
    return Runs(tmp_path, text, backend)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    from bases import Bases

    return Bases(tmp_path_factory.mktemp("bases"))


@pytest.fixture
def tunes(tmp_path, text):
    from bases import FineTunes

    return FineTunes(tmp_path, text, "torch")


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    from quantized_bases import QuantizedBases

    return QuantizedBases(tmp_path_factory.mktemp("quantized"))
