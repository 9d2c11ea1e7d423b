"""Where the time goes, on every backend."""

import gzip
import json
import os
import time

import pytest

from support import cli
from unified_trainer import InputError
from unified_trainer.data.feed import ShuffledFeed
from unified_trainer.loggers.files import read_rows


def test_rows_give_the_wait_for_data_and_the_utilisation(runs, monkeypatch):
    draws = ShuffledFeed.step_batches
    monkeypatch.setattr(
        ShuffledFeed, "step_batches", lambda *all: (time.sleep(0.05) or one for one in draws(*all))
    )
    runs.train("run", "training.max_steps=4", "training.peak_tflops=1e-3")
    # One block of width 16, and its attention over 16 tokens; then the head.
    flops = 6 * (4 * 16 * 16 + 3 * 16 * runs.config("run").model.ffn_width) + 12 * 16 * 16 + 6 * 256 * 16
    rows = list(read_rows(runs.folder / "run"))
    for row in rows:
        assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e9, rel=1e-3)
    assert sum(row["data_wait"] * 8 * 16 / row["tokens_per_second"] for row in rows) > 0.18


def test_a_profile_holds_the_chosen_steps_and_changes_no_number(runs, backend):
    if backend == "mlx":
        with pytest.raises(InputError, match=r"`training.profile`.*Metal"):
            runs.train("run", "training.profile=[3, 4]")
        return
    runs.train("run", "training.profile=[3, 4]")
    runs.train("plain")
    runs.assert_identical("run", "plain", 12)
    folder = runs.folder / "run" / "profile" / "steps-3-4"
    if backend == "jax":
        [trace] = folder.rglob("perfetto_trace.json.gz")
        text, name = gzip.decompress(trace.read_bytes()), "ParseArguments"  # One for each call
    else:
        text, name = (folder / "trace.json").read_text(), "aten::embedding"
    count = sum(event.get("name") == name for event in json.loads(text)["traceEvents"])
    assert count == 2


def test_a_resumed_run_compiles_nothing(runs, backend, tmp_path):
    if backend != "jax":
        pytest.skip("Only JAX compiles for long by default.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {
        "UNIFIED_TRAINER_CACHE": str(tmp_path / "cache"),
        "JAX_LOG_COMPILES": "1",
    }
    (programs := tmp_path / "cache" / "compiled" / "jax").mkdir(parents=True)
    (programs / "jit_killed-cache").write_bytes(b"cut short")
    first, second = (
        cli("train", *runs.arguments("run"), f"--stop-at={end}", env=environment) for end in (2, 4)
    )
    hit = "cache hit for 'jit__pure_step'"
    assert (hit in first.stderr, hit in second.stderr) == (False, True), second.stderr
