"""A run saves when its terminal closes or `tee` dies."""

import pytest

from hangups import losing_its_output
from ranks import command_of
from support import DEADLINE

ENDLESS = ("training.max_steps=1000000", "checkpoint.save_steps=null")


@pytest.mark.parametrize(("how", "code"), [("terminal", 129), ("pipe", 141)])
def test_a_run_saves_when_its_output_closes(runs, how, code):
    metrics = runs.folder / "run" / "metrics.jsonl"
    has_started = lambda: metrics.exists() and metrics.stat().st_size  # noqa: E731
    with losing_its_output(command_of(runs, "run", *ENDLESS), how, has_started) as process:
        assert process.wait(DEADLINE) == code
    assert runs.saved("run") == runs.column("run", "step")[-1:]
