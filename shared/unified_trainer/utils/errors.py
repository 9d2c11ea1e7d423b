"""The errors that the command line turns into one message and an exit code."""

import difflib
import errno
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from unified_trainer.utils.installation import pip_command, requirements_for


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


class BatchOrigin(NamedTuple):
    """The split, epoch and index of a batch, for error messages. Epochs and batches count from 0."""

    kind: str
    epoch: int
    batch_index: int

    def __str__(self) -> str:
        return f"{self.kind} batch {self.batch_index} of epoch {self.epoch}"


def add_context(error: Exception, where: object) -> None:
    """Add to an error where it arose: to the message of a `DataflowError`, and as a note to any other."""
    if where is None:
        return
    if isinstance(error, DataflowError):
        error.args = (f"In {where}: {error}",)
    else:
        error.add_note(f"This happened in {where}.")


def write_failure(path: os.PathLike[str], error: Exception) -> InputError | RunError:
    """Return the error for a failed write. An unwritable path is bad input, and a full disk is not."""
    bad_path = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG)
    if isinstance(error, OSError) and error.errno in bad_path:
        return InputError(f"{path} cannot be written: {error}. Name another place.")
    return RunError(f"Could not write {path}: {error}. Free some space, and try again.")


def disk_failure(action: str, reason: object) -> RunError:
    """Return the error for a failed write during a run, which a resume can make up for."""
    return RunError(
        f"Could not {action}: {reason}. Earlier checkpoints are untouched. Free some space or repair the "
        "disk, then run the same command again."
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a wrong word, or else lists them all."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(choices)}."


def quoted(names: Iterable[object], most: int = 20) -> str:
    """Return the names in backticks and with commas, for a message."""
    shown = [f"`{name}`" for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"


def check_choice(what: str, word: object, choices: Iterable[str], kind: type[Exception] = InputError) -> None:
    """Refuse a word that is not among the choices, and list them all."""
    choices = list(choices)
    if word not in choices:
        nearest = difflib.get_close_matches(str(word), choices, n=1)
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
        raise kind(f"Unknown {what} {word!r}.{hint} Available: {quoted(choices, 40)}.")


def option_name(keyword: str) -> str:
    """Return the command line's name for a keyword or a field, as in `--seq-len` for `seq_len`."""
    return f"--{keyword.replace('_', '-')}"


def install_command(extra: str) -> str:
    """Return the command that adds an extra to this installation, in backticks."""
    return f"`{pip_command('install', *requirements_for(extra))}`"


@contextmanager
def prefix_errors(where: str) -> Iterator[None]:
    """Start the message of any `InputError` with `where`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote it within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def in_words(counts: Mapping[str, int]) -> str:
    """Return counts by reason as a list, as in `2 empty, 1 without a reply`."""
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
