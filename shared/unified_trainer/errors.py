"""The errors that the command line turns into one message and an exit code."""

import difflib
import errno
import os
import signal
from collections.abc import Iterable


class InputError(ValueError):
    """A bad config, file or argument. The message names the cause and the fix. Exit code 2."""


class RunError(RuntimeError):
    """A run could not go on, although its input was good: a save failed, say. Exit code 1."""


class Interrupted(SystemExit):
    """A signal stopped the run, which was saved first. Uncaught, it exits with 128 + the signal."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)
        self.step = step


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


def install_command(extra: str) -> str:
    """How to add an extra. The distribution is on no index, so it is named by its folder."""
    return f'`pip install ".[{extra}]"` in your checkout of unified-trainer'
