"""The examples and benchmarks as they ship, on Python's reference manual."""

import re
from pydoc_data.topics import topics

import pytest

from support import ROOT, Runs, shell

pytestmark = pytest.mark.slow

HALF_AN_HOUR = 1800


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "JAX_DISABLE_MOST_OPTIMIZATIONS"):
        monkeypatch.delenv(name)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    (tmp_path / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    return tmp_path


def test_the_demo_learns(backend, folder):
    shell(f"unified-trainer demo backend={backend}", folder, HALF_AN_HOUR)
    # Guessing gives 5.5, and the bytes' frequencies alone about 3.1.
    assert Runs(folder, None, backend).column("runs/demo", "eval_loss")[-1] < 2


def test_the_relay_gives_the_curve_of_an_unbroken_run(folder):
    shell("examples/relay.sh text.txt", folder, HALF_AN_HOUR)
    whole = "unified-trainer train examples/llama.yaml data.train=text.txt backend=torch output_dir=whole"
    shell(whole, folder, HALF_AN_HOUR)
    runs = Runs(folder, None, None)
    relay, unbroken = runs.column("runs/llama"), runs.column("whole")
    assert relay[:3] == pytest.approx(unbroken[:3], abs=1e-3)  # The 30 steps that we promise
    # Rounding differences grow over 300 steps, but one wrong batch would move a loss by about 0.1.
    assert relay == pytest.approx(unbroken, abs=1e-2)


def test_the_benchmark_measures_every_backend(folder):
    table = shell("python benchmarks/throughput.py text.txt --rounds 1 --steps 20", folder, HALF_AN_HOUR)
    measured = re.findall(r"^\| (\w+) \| fp32 \| [\d,]+ \| \d\.\d\d", table, re.MULTILINE)
    assert {"torch", "lightning", "jax", "mlx"} <= set(measured)
