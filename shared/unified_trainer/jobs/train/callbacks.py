"""The user's functions and objects that `train` calls at its events."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.config.schema import RunConfig
from unified_trainer.dataflow import global_rng
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.utils.errors import InputError, add_context, quoted, suggest
from unified_trainer.utils.trees import describe

HOOKS = {
    "on_train_begin": (),
    "on_step_end": ("logs",),
    "on_log": ("logs",),
    "on_evaluate": ("metrics",),
    "on_samples": ("samples",),
    "on_save": ("checkpoint_path",),
    "on_train_end": (),
}
"""The methods that a callback may have, each with what it gets after the run."""
_MEANT = {"on_begin": "on_train_begin", "on_start": "on_train_begin", "on_end": "on_train_end"}
_NAMES_OF_THE_RUN = ("run", "trainer")

Hook = Callable[..., Any]
"""A function of the run and an event's values."""


class RunControl:
    """What a callback knows of the run, and its way to stop it."""

    config: RunConfig
    """The resolved config."""
    step: int
    """The last step that has been run."""
    last_step: int
    """The step at which the run will be finished."""
    is_stopping = False

    def stop(self) -> None:
        """Save and return after the step that is under way. The same call of `train` then goes on."""
        self.is_stopping = True


class Callbacks(Logger):
    """Calls a user's callbacks in their order. As a logger, it gets each row once the files have it."""

    def __init__(self, given: Any = None) -> None:
        """Check one callback, or several."""
        self.run = RunControl()
        self.has_begun = False
        self.hooks: dict[str, list[Hook]] = {}
        """The hooks of each event. An event without a hook has no entry."""
        is_one = callable(given) or _methods_of(given) or not isinstance(given, Iterable)
        several = [] if given is None else [given] if is_one or isinstance(given, str | Mapping) else given
        for index, callback in enumerate(several):
            for event, hook in _hooks_of(callback, f"`callbacks[{index}]`").items():
                self.hooks.setdefault(event, []).append(hook)
        self._random = global_rng.capture(None) if self.hooks else {}

    def begin(self, config: RunConfig, step: int, last_step: int) -> None:
        self.run.config, self.run.step, self.run.last_step = config, step, last_step
        self.has_begun = True
        self.call("on_train_begin")

    def listen_to(self, recorder: RunRecorder, checkpoints: CheckpointManager[Any]) -> None:
        """Take the steps, the rows and the saves of a run. Only its main process may call this."""
        recorder.loggers = [*recorder.loggers, self]
        checkpoints.on_save = lambda path: self.call("on_save", path)
        if "on_step_end" in self.hooks:  # It makes the host wait for the device.
            recorder.on_step = self._stepped

    def advance(self, step: int, weight: float) -> None:
        self.run.step = step

    def log(self, row: Row) -> None:
        self.call("on_log", dict(row))
        if "loss" not in row:
            self.call("on_evaluate", dict(row))

    def log_samples(self, rows: Sequence[Row]) -> None:
        self.call("on_samples", list(map(dict, rows)))

    def call(self, event: str, *values: Any) -> None:
        """Call the hooks of an event, each with its own copy of the values. One that returns True stops."""
        run = self.run
        for hook in self.hooks.get(event, ()):
            try:
                with self._own_random_numbers() if run.config.model.type == "custom" else nullcontext():
                    answer = hook(run, *copy.deepcopy(values))
            except Exception as error:
                add_context(error, f"a callback's `{event}` at step {run.step}. Checkpoints are untouched")
                raise
            if answer is True or answer is np.True_:
                run.stop()

    def _stepped(self, step: Step, result: StepResult) -> None:
        loss, grad_norm = float(result.loss), float(result.grad_norm)
        logs = {"step": step.number, "loss": loss, "learning_rate": step.learning_rate}
        self.call("on_step_end", logs | {"grad_norm": grad_norm})

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Keep the callbacks' draws from the global generators apart from those of a user's data or model."""
        with global_rng.preserved():
            global_rng.restore(self._random, None)
            yield
            self._random = global_rng.capture(None)


def _methods_of(callback: Any) -> list[str]:
    return [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]


def _hooks_of(callback: Any, name: str) -> dict[str, Hook]:
    """Return a callback's hooks by event. A plain function is one for `on_log`."""
    if isinstance(callback, type):
        raise InputError(f"{name} is the class {callback.__name__}. Give an instance of it.")
    methods = _methods_of(callback)
    if not methods and callable(callback):
        return {"on_log": _as_hook(callback, "on_log", name, prefers_run=False)}
    if not methods:
        fix = f"Give a function that takes a row, or an object with any of {quoted(HOOKS)}."
        raise InputError(f"{name} is {describe(callback)}, which has no method that is called. {fix}")
    for method in methods:
        if method not in HOOKS:
            fix = suggest(_MEANT.get(method, method), HOOKS)
            raise InputError(f"{name} has `{method}`, which `train` never calls. {fix}")
    return {
        method: _as_hook(getattr(callback, method), method, f"`{method}` of {name}") for method in methods
    }


def _as_hook(function: Hook, event: str, name: str, *, prefers_run: bool = True) -> Hook:
    """Adapt a function that takes the run and the event's value, or only one of the two."""
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(f"{name} would never run, as it is `async` or yields. Give a plain function.")
    count = len(HOOKS[event])
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions, such as a deque's `append`, tell nothing.
        return lambda run, *values: function(*values)

    def takes(number: int) -> bool:
        try:
            signature.bind(*[None] * number)
        except TypeError:
            return False
        return True

    first = next(iter(signature.parameters), None)
    names_run = first in _NAMES_OF_THE_RUN
    if takes(count + 1) and (names_run or not takes(count) or (prefers_run and first not in HOOKS[event])):
        return function
    if takes(count):
        return (lambda run, *values: function(run)) if names_run else lambda run, *values: function(*values)
    raise InputError(f"{name} takes {signature}. Make it take ({', '.join(('run', *HOOKS[event]))}).")
