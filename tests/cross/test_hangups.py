"""Hang-ups among several processes and under `nohup`, and signals before the first step."""

import os
import signal
import sys

import pytest

from hangups import losing_its_output
from ranks import children_of, command_of, running, wait_for
from support import DEADLINE

ENDLESS = ("training.max_steps=1000000", "checkpoint.save_steps=null")


def steps_logged(runs):
    metrics = runs.folder / "run" / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


@pytest.mark.parametrize(("name", "how", "code"), [("torch", "terminal", 129), ("mlx", "pipe", 141)])
def test_several_processes_save_when_their_output_closes(runs, name, how, code):
    command = command_of(runs, "run", f"backend={name}", "parallel.devices=2", *ENDLESS)
    with losing_its_output(command, how, lambda: steps_logged(runs)) as process:
        assert process.wait(DEADLINE) == code
    assert runs.saved("run") == runs.column("run", "step")[-1:]


def test_under_nohup_a_run_outlives_its_terminal(runs):
    command = command_of(runs, "run", "backend=torch", "data.validation_fraction=0.1", *ENDLESS)
    command.append("evaluation.eval_steps=5")  # Each evaluation prints a line.
    with losing_its_output(command, "terminal", lambda: steps_logged(runs), nohup=True) as process:
        before = steps_logged(runs)
        wait_for(lambda: steps_logged(runs) > before + 30 or process.poll() is not None)
        process.terminate()
        assert process.wait(DEADLINE) == 143


@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
def test_ctrl_c_while_the_processes_start_is_a_clean_exit(runs):
    command = command_of(runs, "run", "backend=torch", "parallel.devices=2", *ENDLESS)
    with running(command, log := runs.folder / "log") as process:
        wait_for(lambda: len(children_of(process)) == 2)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(DEADLINE) == 130
    assert log.read_text() == ""
