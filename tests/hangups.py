"""Commands whose terminal closes, whose pipe breaks, or whose whole process group gets a signal."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from ranks import wait_for
from support import DEADLINE

AS_A_LOGIN = """
import fcntl, os, signal, sys, termios
signal.signal(signal.SIGHUP, signal.Handlers[sys.argv[1]])
if os.isatty(2):
    fcntl.ioctl(2, termios.TIOCSCTTY, 0)
os.execv(sys.argv[2], sys.argv[2:])
"""

# bash keeps the signal mask that it was started with, as g++ does. dash clears it.
SIGNALLING_COMPILER = """#!/bin/bash
case "$*" in *-shared*) if [ -e "{trigger}" ] && mkdir "{fired}" 2>/dev/null; then
    "{python}" -c "import os; os.killpg(int(open('{group}').read()), 15)"
fi;; esac
exec "{compiler}" "$@"
"""


@contextmanager
def losing_its_output(command, how, has_started, *, nohup=False):
    """Yield the process after its `terminal` or `pipe` has closed, which happens once it has started."""
    ours, theirs = pty.openpty() if how == "terminal" else os.pipe()
    command = [sys.executable, "-c", AS_A_LOGIN, "SIG_IGN" if nohup else "SIG_DFL", *map(str, command)]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, start_new_session=True, env=environment)
    os.close(theirs)
    process.shown = b""

    def is_ready():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0] and (text := os.read(ours, 65536)):
                process.shown += text
        assert process.poll() is None, process.shown.decode()
        return has_started()

    try:
        wait_for(is_ready)
        os.close(ours)  # The kernel hangs up on the session's leader,
        if how == "terminal":
            os.killpg(process.pid, signal.SIGHUP)  # and a shell on all processes of its jobs.
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_with_a_signalling_compiler(command, folder, trigger):
    """Run the command with empty caches. The first g++ after `trigger` exists sends SIGTERM to its group."""
    (programs := folder / "bin").mkdir()
    (scratch := folder / "tmp").mkdir()
    names = {"trigger": trigger, "fired": folder / "fired", "group": folder / "group"}
    script = SIGNALLING_COMPILER.format(python=sys.executable, compiler=shutil.which("g++"), **names)
    (programs / "g++").write_text(script)
    (programs / "g++").chmod(0o755)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "CXX": str(programs / "g++")}
    environment |= dict.fromkeys(("TMPDIR", "UNIFIED_TRAINER_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(scratch))
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "env": environment}
    with subprocess.Popen(command, **options) as process:
        names["group"].write_text(str(process.pid))
        try:
            errors = process.communicate(timeout=DEADLINE)[1]
        finally:
            process.kill()
    assert names["fired"].exists(), errors
    return process.returncode, errors
