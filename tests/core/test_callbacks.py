"""The forms that a callback may have."""

import re
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from in_memory import PAIRS, Diary, settings
from unified_trainer import InputError, load_config, train
from unified_trainer.jobs.train.callbacks import Callbacks

ROW = {"step": 1, "loss": 2.0}


def after_a_row(given, tmp_path):
    callbacks = Callbacks(given)
    callbacks.begin(load_config(settings(tmp_path)), 0, 6)
    callbacks.log(ROW)
    return callbacks.run


def test_a_hook_gets_the_run_the_value_or_both(tmp_path, capsys):
    seen = deque()
    functions = [seen.append, lambda row, more=0: seen.append(row), lambda a, b: seen.append((a, b)), print]
    methods = [lambda logs: seen.append(logs), lambda run: seen.append(run), lambda *both: seen.append(both)]
    objects = [SimpleNamespace(on_log=method) for method in methods]
    run = after_a_row(
        [SimpleNamespace(on_train_begin=lambda: seen.append("begin")), *functions, *objects], tmp_path
    )
    assert list(seen) == ["begin", ROW, ROW, (run, ROW), ROW, run, (run, ROW)]
    assert capsys.readouterr().out == f"{ROW}\n" and not run.is_stopping


@pytest.mark.parametrize(("answer", "stops"), [(True, True), (np.True_, True), (False, False), (1, False)])
def test_only_true_stops_the_run(tmp_path, answer, stops):
    assert after_a_row(lambda row: answer, tmp_path).is_stopping == stops


async def later(row): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Diary, "`callbacks[1]` is the class Diary. Give an instance"),
        (object(), "`callbacks[1]` is a value of type object, which has no method that is called"),
        ("print", "has no method that is called"),
        (SimpleNamespace(on_log=print, on_evalute=print), "never calls. Did you mean `on_evaluate`?"),
        (SimpleNamespace(on_step=print), "Did you mean `on_step_end`?"),
        (SimpleNamespace(on_end=print), "Did you mean `on_train_end`?"),
        (SimpleNamespace(on_log=lambda args, state, control, logs=None: 0), "Make it take (run, logs)."),
        (lambda: None, "`callbacks[1]` takes ()."),
        (later, "would never run"),
    ],
)
def test_what_would_not_be_called_is_refused_before_the_run_starts(tmp_path, callback, message):
    with pytest.raises(InputError, match=re.escape(message)):
        train(load_config(settings(tmp_path)), train_data=PAIRS, callbacks=[print, callback])
    assert not list(tmp_path.iterdir())
