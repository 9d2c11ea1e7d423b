"""Wording that the messages of the data pipeline have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from unified_trainer.utils.errors import InputError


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
