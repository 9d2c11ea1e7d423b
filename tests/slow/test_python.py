"""The Python interface with launched processes."""

import pytest

from in_memory import PAIRS, check_a_run_that_is_stopped_and_goes_on, settings
from unified_trainer import load_config, train
from unified_trainer.checkpoint.folder import Checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["mlx", "torch"])
def test_launched_processes_find_the_data_and_report_to_the_callers_callbacks(runs, name):
    pytest.importorskip(name)
    runs.backend = name
    check_a_run_that_is_stopped_and_goes_on(runs, "parallel.devices=2")


def test_an_error_in_a_callback_ends_the_launched_processes(runs):
    def fail(row):
        return 1 / (3 - row["step"])

    overrides = ("backend=mlx", "parallel.devices=2", "checkpoint.save_steps=2")
    config = load_config(settings(runs.folder), *overrides)
    with pytest.raises(ZeroDivisionError):
        train(config, train_data=PAIRS, callbacks=[fail], progress=False)
    assert runs.saved("run") == [2]
    Checkpoint(runs.folder / "run" / "checkpoint-2").verify()
    assert train(config, train_data=PAIRS, progress=False).finished  # No process still has the lock.
