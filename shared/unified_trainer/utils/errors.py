"""The errors that the command line turns into one message and an exit code."""

import difflib
import errno
import os
import signal
from collections.abc import Iterable
from typing import NamedTuple


class InputError(ValueError):
    """A bad config, file or argument. The message names the cause and the fix. Exit code 2."""


class DataflowError(InputError):
    """A bad dataflow option, or a batch or a loss that does not fit the options."""


class RunError(RuntimeError):
    """A run could not go on, although its input was good: a save failed, say. Exit code 1."""


class Interrupted(SystemExit):
    """A signal stopped the run, which was saved first. Uncaught, it exits with 128 + the signal."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)
        self.step = step


class Origin(NamedTuple):
    """Where a batch comes from. Epochs and batches count from 0."""

    kind: str
    epoch: int
    batch_index: int

    def __str__(self) -> str:
        return f"{self.kind} batch {self.batch_index} of epoch {self.epoch}"


def locate(error: Exception, where: object) -> None:
    """Say where an error arose: ours in their message, and any other in a note, so that it keeps its type."""
    if where is None:
        return
    if isinstance(error, DataflowError):
        error.args = (f"In {where}: {error}",)
    else:
        error.add_note(f"This happened in {where}.")


def write_failure(path: os.PathLike[str], error: Exception) -> InputError | RunError:
    """A path that can never be written is bad input, and a full or failing disk is not."""
    bad_path = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG)
    if isinstance(error, OSError) and error.errno in bad_path:
        return InputError(f"{path} cannot be written: {error}. Name another place.")
    return RunError(f"Could not write {path}: {error}. Free some space, and try again.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a wrong word, or else lists them all."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(choices)}."


def listed(names: Iterable[object], most: int = 20) -> str:
    """What was available, for a message."""
    shown = [f"`{name}`" for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def check_choice(what: str, word: object, choices: Iterable[str], kind: type[Exception] = InputError) -> None:
    """Refuse a word that is not among the choices, and list them all."""
    if word not in (choices := list(choices)):
        nearest = difflib.get_close_matches(str(word), choices, n=1)
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
        raise kind(f"Unknown {what} {word!r}.{hint} Available: {listed(choices, 40)}.")


def install_command(extra: str) -> str:
    """How to add an extra. The distribution is on no index, so it is named by its folder."""
    return f'`pip install ".[{extra}]"` in your checkout of unified-trainer'
