"""`train` as a notebook calls it: with data in memory, and with callbacks."""

import random

import numpy as np
import pytest

from in_memory import check_a_run_that_is_stopped_and_goes_on
from own_code import OwnRuns
from unified_trainer import InputError, train


def test_data_in_memory_and_callbacks_change_no_bit_of_a_run_that_is_stopped_and_goes_on(runs):
    check_a_run_that_is_stopped_and_goes_on(runs)


def test_a_callbacks_random_numbers_are_its_own_and_its_error_leaves_a_run_that_goes_on(tmp_path, backend):
    runs, drawn = OwnRuns(tmp_path, None, backend), []
    own = (
        "model.custom.data=in_memory:NoisyBatches",
        "checkpoint.save_steps=2",
        "checkpoint.save_async=true",
    )

    def draw(row):
        drawn.append((random.random(), np.random.rand()))
        if len(drawn) == 5:
            raise LookupError("mine")

    runs.train("whole", *own)
    with pytest.raises(LookupError, match=r"mine\n.*`on_log` at step 5"):
        train(runs.config("parts", *own), callbacks=draw, progress=False)
    assert runs.saved("parts") == [2, 4]
    train(runs.config("parts", *own), callbacks=draw, progress=False)
    runs.assert_identical("whole", "parts", 8, keys=("updates", "loop"))
    assert len(set(drawn[:5])) == 5
    with pytest.raises(InputError, match=r"`train_data` is given, but a function in `model.custom`"):
        train(runs.config("other"), train_data=["a"])
