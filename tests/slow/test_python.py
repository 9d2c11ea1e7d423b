"""The Python interface with launched processes, and the memory that it leaves."""

import gc
import signal
from contextlib import nullcontext

import pytest

from in_memory import PAIRS, check_a_run_that_is_stopped_and_goes_on, settings
from unified_trainer import Interrupted, load_config, train
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.engine.protocol import LanguageEngine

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


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_run_leaves_no_engine_behind_even_while_its_error_is_kept(runs, backend, is_interrupted):
    def engines():
        return [one for one in gc.get_objects() if LanguageEngine in type(one).__mro__]

    def look(row):
        counts.append(len(engines()))
        if is_interrupted:
            signal.raise_signal(signal.SIGINT)

    counts = []
    overrides = (f"backend={backend}", "model.width=320", "training={max_steps: 2, batch_size: 1}")
    config = load_config(settings(runs.folder), *overrides)
    gc.collect()
    before = len(engines())
    with pytest.raises(Interrupted) if is_interrupted else nullcontext() as kept:
        train(config, train_data=PAIRS, callbacks=look, progress=False)
    assert (counts[0], len(engines()), kept is not None) == (before + 1, before, is_interrupted)
