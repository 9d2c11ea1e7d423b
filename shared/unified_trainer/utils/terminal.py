"""Keeps the control characters in users' data, names and models from reaching a terminal."""

import re
import sys
import threading
import traceback
import warnings
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes but for tab and newline, marks that reorder text, and the undecodable bytes of file names."""


def escaped(text: str) -> str:
    r"""Return the text with each character that a terminal would obey written out, as in `\x1b`."""
    return _CONTROL.sub(lambda match: _escape_code(match[0]), text)


def escape_unprintable(text: str) -> str:
    """Return the text with all that cannot be seen written out, newlines and tabs too."""
    return "".join(character if character.isprintable() else _escape_code(character) for character in text)


def _escape_code(character: str) -> str:
    return character.encode("unicode_escape").decode()


def show(result: object = "", *, end: str = "\n") -> None:
    """Print a command's result on standard output. Commands use this instead of `print`."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = escaped(str(result)).encode(encoding, "backslashreplace").decode(encoding)
    print(text, end=end, flush=True)  # noqa: T201


def escape_tracebacks_and_warnings() -> None:
    """Pass what Python itself reports through `escaped`. Only a process that we started may call this."""

    def print_traceback(*exc_info: Any) -> None:
        sys.stderr.write(escaped("".join(traceback.format_exception(*exc_info))))

    def print_traceback_of_thread(failure: threading.ExceptHookArgs) -> None:
        if not issubclass(failure.exc_type, SystemExit):
            sys.stderr.write(f"Exception in thread {threading.current_thread().name}:\n")
            print_traceback(failure.exc_type, failure.exc_value, failure.exc_traceback)

    def format_warning(*args: Any, **kwargs: Any) -> str:
        return escaped(format_plain_warning(*args, **kwargs))

    format_plain_warning = warnings.formatwarning
    sys.excepthook = print_traceback
    threading.excepthook = print_traceback_of_thread
    warnings.formatwarning = format_warning
