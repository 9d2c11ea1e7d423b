"""Faults among several processes, and limits of time."""

import os
import signal
import sys

import pytest

from ranks import ENDLESS, children_of, command_of, finish, has_ended, running, wait_for, wait_for_a_save
from support import DEADLINE

NOTE_PROFILED_RANKS = """\
import os, pathlib, sys
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith("operators.txt"):
        pathlib.Path(os.environ["TMPDIR"], "profiled-" + os.environ["RANK"]).touch()
sys.addaudithook(note)
"""


def test_max_time_pauses_and_save_every_saves(runs):
    result = runs.train("run", "backend=torch", "training.max_time=1e-6")
    assert (result.step, result.finished, runs.saved("run")) == (1, False, [1])
    assert runs.train("run", "backend=torch", "checkpoint.save_every=1e-6", "training.max_time=1h").finished
    runs.train("whole", "backend=torch", "checkpoint.save_every=1h")
    assert (runs.saved("run"), runs.saved("whole")) == (list(range(1, 13)), [12])
    runs.assert_identical("run", "whole", 12)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
def test_a_killed_rank_ends_all_and_a_signal_to_one_saves(runs):
    command, log = (
        command_of(runs, "run", "backend=torch", "parallel.devices=2", *ENDLESS),
        runs.folder / "log",
    )
    for number, code, message in (
        (signal.SIGKILL, 1, "rank 1 was ended by SIGKILL"),
        (signal.SIGTERM, 143, "saved at"),
    ):
        with running(command, log) as process:
            wait_for_a_save(runs, "run", process)
            os.kill((ranks := children_of(process))[1], number)
            assert process.wait(DEADLINE) == code, log.read_text()
            wait_for(lambda ranks=ranks: all(map(has_ended, ranks)))
        assert message in log.read_text()
    assert runs.column("run", "step") == list(range(1, runs.saved("run")[-1] + 1))


def test_ranks_meet_in_a_folder_of_any_name_and_only_the_first_is_profiled(runs, monkeypatch):
    (scratch := runs.folder / "a b é").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("PYTHONPATH", str(scratch), prepend=os.pathsep)
    (scratch / "sitecustomize.py").write_text(NOTE_PROFILED_RANKS)
    finish(runs, "run", "backend=torch", "parallel.devices=2", "training.profile=[1, 1]", "--stop-at=1")
    assert [path.name for path in scratch.glob("profiled-*")] == ["profiled-0"]
