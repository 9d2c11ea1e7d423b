"""SIGTERM, Ctrl-C, a closed terminal and a broken pipe ask the loop to save and stop."""

import errno
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TextIO, TypeVar, cast

T = TypeVar("T")

_ECHO_SECONDS = 1.0
"""A wrapper or a shell that passes a signal on makes it arrive twice, within this time."""
_HANGUP: int | None = getattr(signal, "SIGHUP", None)  # Windows has none of these.
_CHILD_ENDED: int | None = getattr(signal, "SIGCHLD", None)
_BROKEN_PIPE: int = getattr(signal, "SIGPIPE", signal.SIGTERM)


class Stopped(SystemExit):
    """A signal ended the process at a time when it could not save. It exits with 128 + the signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


@dataclass
class StopRequest:
    """A signal handler that remembers the first signal. Calling it returns whether one has come."""

    signal_number: int | None = None
    exits: bool = False
    """True if there is no loop to ask, so that a signal raises `Stopped` at once."""
    since: float = 0.0
    count: int = 0
    """The number of signals so far."""
    replaced: dict[int, Any] = field(default_factory=dict)
    """The handlers to put back, by signal."""

    def __call__(self) -> bool:
        return self.signal_number is not None

    def handle(self, number: int, _frame: FrameType | None = None) -> None:
        """Note the first signal. A later Ctrl-C does not wait for the save."""
        self.count += 1
        if self.signal_number is None:
            self.signal_number, self.since = number, time.monotonic()
            self._mute_child_handler()
        elif number == _BROKEN_PIPE or time.monotonic() - self.since <= _ECHO_SECONDS:
            return
        elif number == signal.SIGINT and not self.exits:
            raise KeyboardInterrupt
        if self.exits and _in_main_thread():
            raise Stopped(number)

    def _mute_child_handler(self) -> None:
        """Keep torch from raising within a step if the signal has killed a `DataLoader`'s workers."""
        if _CHILD_ENDED and _in_main_thread() and callable(signal.getsignal(_CHILD_ENDED)):
            self.replaced[_CHILD_ENDED] = signal.signal(_CHILD_ENDED, signal.SIG_DFL)


_requests: list[StopRequest] = []
"""The requests whose blocks are open. The last one gets the signals."""


def stop_signals() -> list[int]:
    """Return the signals that stop a run. Under `nohup`, which ignores SIGHUP, that is not among them."""
    numbers: list[int] = [signal.SIGTERM, signal.SIGINT]
    if _HANGUP and signal.getsignal(_HANGUP) is not signal.SIG_IGN:
        numbers.append(_HANGUP)
    return numbers


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Yield a request that a signal or a broken pipe sets, for the loop to read between steps.

    Only the main thread receives signals, so in any other the request is never set.
    """
    if not _in_main_thread():
        yield StopRequest()
        return
    outer = _requests[-1] if _requests else StopRequest()
    request = StopRequest(outer.signal_number, since=outer.since)  # A library may have caught `Stopped`.
    try:
        with _handlers_installed(request):
            yield request
    finally:
        outer.signal_number, outer.since = request.signal_number, request.since


@contextmanager
def exit_on_signals() -> Iterator[StopRequest]:
    """Make a signal raise `Stopped`, so that scratch files are removed. Wrap a process's `main` in it."""
    request, previous_hook = StopRequest(exits=True), sys.unraisablehook

    def send_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Repeat the signal if Python has dropped its `Stopped`, as in a destructor or the collector."""
        if not isinstance(unraisable.exc_value, Stopped):
            previous_hook(unraisable)
            return
        request.signal_number = None
        timer = threading.Timer(0.05, os.kill, (os.getpid(), unraisable.exc_value.signal_number))
        timer.daemon = True
        timer.start()

    sys.unraisablehook = send_again
    try:
        with _handlers_installed(request):
            if hasattr(signal, "pthread_sigmask"):  # The launcher starts its processes with signals held.
                signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
            yield request
    finally:
        sys.unraisablehook = previous_hook
        if request():  # A copy of the signal must not change the exit code.
            for number in stop_signals():
                signal.signal(number, signal.SIG_IGN)


@contextmanager
def _handlers_installed(request: StopRequest) -> Iterator[None]:
    _requests.append(request)
    try:
        for number in stop_signals():
            request.replaced[number] = signal.signal(number, request.handle)
        with redirect_stdout(guard_stream(sys.stdout)), redirect_stderr(guard_stream(sys.stderr)):
            yield
    finally:
        _requests.pop()
        for number, handler in list(request.replaced.items()):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the stop signals in this thread, and so in the programs that it starts meanwhile.

    A terminal and a scheduler signal the whole process group, which would kill a compiler in the middle of a
    step. This process still gets the signal, at the end of the block at the latest.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def retry_after_signal(function: Callable[..., T], *args: Any) -> T:
    """Call the function, and again if it raises `RuntimeError` as a stop signal arrives.

    This is for work that starts a compiler through a shell, which undoes `signals_blocked`.
    """

    def signal_count() -> int:  # A call, since Python runs a pending handler only at a call or a loop.
        return _requests[-1].count if _requests else 0

    while True:
        before = signal_count()
        try:
            return function(*args)
        except RuntimeError:
            if signal_count() == before:
                raise


def until_stopped(feed: Iterable[T], request: StopRequest) -> Iterator[T]:
    """Yield the feed's items, and end early if the signal that asks for a stop has killed its workers."""
    try:
        yield from feed
    except Exception:  # A queue whose writer has died can raise nearly anything.
        if not request():
            raise


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def guard_stream(stream: TextIO) -> TextIO:
    """Return a stream that survives the loss of its reader: from then on it writes to nowhere.

    A broken pipe counts as the signal SIGPIPE. A closed terminal does not count, since it sends SIGHUP to the
    jobs that are meant to end with it.
    """
    if stream is None or isinstance(stream, _GuardedStream):  # Python has None for a closed descriptor.
        return stream
    return cast(TextIO, _GuardedStream(stream))


class _GuardedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._detach(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._detach(error)

    def _detach(self, error: OSError) -> None:
        descriptor = self._stream.fileno()
        is_pipe = isinstance(error, ConnectionError)
        is_terminal = error.errno == errno.EIO and stat.S_ISCHR(os.fstat(descriptor).st_mode)
        if not (is_pipe or is_terminal):
            raise error
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), descriptor)
        if is_pipe and _requests:
            _requests[-1].handle(_BROKEN_PIPE)
