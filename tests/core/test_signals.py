"""A signal ends a command cleanly at whatever moment it comes."""

import signal
import subprocess
import sys

import pytest

from support import run_python
from unified_trainer.utils.signals import signals_blocked, stop_on_signals

COMMAND = """
import signal, time
from unified_trainer.cli import app, main
from unified_trainer.utils.signals import stop_on_signals
signal.signal(signal.SIGHUP, signal.SIG_DFL)

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@app.command()
def in_a_destructor():
    Garbage()
    time.sleep(60)

@app.command()
def in_an_import():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        raise ImportError("initialization failed")

@app.command()
def swallowed():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass
    with stop_on_signals() as request:
        print("asked to stop:", request())
        raise SystemExit(128 + request.signal_number)

@app.command()
def twice():
    try:
        signal.raise_signal(signal.SIGHUP)
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")

main()
"""


@pytest.mark.parametrize(
    ("moment", "code", "output"),
    [
        ("in-a-destructor", 143, ""),
        ("in-an-import", 143, ""),
        ("swallowed", 143, "asked to stop: True\n"),
        ("twice", 129, "cleaned up\n"),
    ],
)
def test_a_signal_during_start_up_is_a_clean_exit(moment, code, output):
    done = run_python("-c", COMMAND, moment)
    assert (done.returncode, done.stdout) == (code, output)
    assert "Traceback" not in done.stderr


def test_a_held_signal_spares_a_program_and_still_reaches_the_loop():
    with stop_on_signals() as request:
        with signals_blocked():
            subprocess.run([sys.executable, "-c", "import os; os.kill(os.getpid(), 15)"], check=True)
            signal.raise_signal(signal.SIGTERM)
        assert request.signal_number == signal.SIGTERM
