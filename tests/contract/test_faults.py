"""Signals, kills and full disks, in real processes."""

import signal
import subprocess
import sys
import time

import pytest

from support import DEADLINE, cli, run_python, snapshot

SETTINGS = ("model.dropout=0.1", "training.ema_decay=0.9")

KILLED_IN_A_SAVE = """
import os, signal
from unified_trainer.checkpoint import tensor_files
from unified_trainer.cli import main

def save_half_and_die(path, arrays, save=tensor_files.save_tensors):
    save(path, arrays)
    if "checkpoint-4" in path.parent.name and path.name.startswith("ema"):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

tensor_files.save_tensors = save_half_and_die
main()
"""

OUT_OF_SPACE = """
import resource
from unified_trainer.checkpoint import tensor_files
from unified_trainer.cli import main

def write_with_little_room(path, *rest, write=tensor_files.write_group):
    if "checkpoint-4" in path.name:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return write(path, *rest)

tensor_files.write_group = write_with_little_room
main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl-c"])
def test_a_signal_saves_and_exits_with_its_code(runs, number):
    settings = (*SETTINGS, "training.max_steps=1000000", "checkpoint.save_steps=null")
    command = [sys.executable, "-m", "unified_trainer", "train", *runs.arguments("run", *settings)]
    metrics, deadline = runs.folder / "run" / "metrics.jsonl", time.monotonic() + DEADLINE
    with (runs.folder / "stderr").open("w+") as stderr:
        process = subprocess.Popen(command, stderr=stderr)
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
            process.send_signal(number)
            assert process.wait(DEADLINE) == 128 + number
        finally:
            process.kill()
    [step] = runs.saved("run")
    assert f"saved at step {step}." in (runs.folder / "stderr").read_text()
    runs.train("run", *settings, stop_at=step + 3)
    runs.train("whole", *settings, stop_at=step + 3)
    runs.assert_identical("run", "whole", step + 3)


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_a_kill_during_a_save_loses_only_that_save(runs, background):
    settings = (*SETTINGS, "checkpoint.save_steps=2", f"checkpoint.save_async={background}")
    killed = run_python("-c", KILLED_IN_A_SAVE, "train", *runs.arguments("run", *settings))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert runs.saved("run") == [2]
    assert list((runs.folder / "run").glob(".*partial"))
    runs.train("run", *settings)
    runs.train("whole", *settings)
    runs.assert_identical("run", "whole", 12)
    assert runs.saved("run") == [2, 4, 6, 8, 10, 12]
    assert not list((runs.folder / "run").glob(".*partial"))


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_a_failed_save_fails_the_run_and_loses_nothing(runs, background):
    settings = (
        "checkpoint.save_steps=2",
        "checkpoint.save_total_limit=1",
        f"checkpoint.save_async={background}",
    )
    runs.train("run", *settings, stop_at=2)
    before = snapshot(runs.folder / "run" / "checkpoint-2")
    failed = run_python("-c", OUT_OF_SPACE, "train", *runs.arguments("run", *settings))
    assert failed.returncode == 1
    assert "Could not save" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert runs.saved("run") == [2]
    assert snapshot(runs.folder / "run" / "checkpoint-2") == before
    assert not list((runs.folder / "run").glob(".*partial"))


def test_without_a_terminal_progress_is_plain_lines(runs):
    done = cli("train", *runs.arguments("run", "training.log_interval=6"))
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"Finished at step 12. Model: {runs.folder / 'run' / 'checkpoint-12'}\n"
    [first, _] = [line for line in done.stderr.splitlines() if line.startswith("step ")]
    assert first.startswith(f"step 6/12  loss {runs.column('run')[0]:.4f}  ")
    assert "tokens/s" in first
    assert first.endswith(" left")
    assert "\x1b" not in done.stderr
