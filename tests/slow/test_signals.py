"""A signal to the whole process group while torch compiles."""

import shutil
import sys

import pytest

from hangups import run_with_a_signalling_compiler
from ranks import command_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
]


@pytest.mark.parametrize("setting", ["training.jit_compile=true", "model={type: rwkv7, width: 64}"])
def test_sigterm_spares_the_compiler_and_the_run_saves(runs, setting):
    command = command_of(runs, "run", "backend=torch", setting)
    code, errors = run_with_a_signalling_compiler(command, runs.folder, runs.folder / "run" / "metrics.jsonl")
    assert (code, runs.saved("run")) == (143, [1]), errors
    assert "Traceback" not in errors and "Warning" not in errors
