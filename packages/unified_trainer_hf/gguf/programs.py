"""Runs llama.cpp's programs. None is a server, and none goes online."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE

from unified_trainer.utils.errors import RunError


def quantize(model: Path, copy: Path, kind: str) -> None:
    """Write a copy in a type such as Q4_K_M. One in F32 has the same values and metadata."""
    run("llama-quantize", None, "--allow-requantize", model.resolve(), copy, kind, *threads())


def threads() -> list[str]:
    """Return the number of threads that the user allows, if there is a limit."""
    return [count] if (count := os.environ.get("OMP_NUM_THREADS", "")).isdigit() else []


def start(program: str, model: Path | None, *arguments: object, stdout: int) -> subprocess.Popen[bytes]:
    """Start a program without llama.cpp's variables, which would act as flags."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    naming = ["--model", os.fspath(model.resolve())] if model else []
    command = [shutil.which(program) or program, *naming, *map(str, arguments)]
    try:
        return subprocess.Popen(command, stdin=PIPE, stdout=stdout, stderr=PIPE, env=environment)
    except OSError as error:
        raise RunError(f"{program} did not start: {error}") from error


def run(program: str, model: Path | None, *arguments: object, stdin: str = "") -> tuple[str, str]:
    """Return a program's output and its log."""
    with start(program, model, *arguments, stdout=PIPE) as process:
        try:
            output, log = (part.decode(errors="replace") for part in process.communicate(stdin.encode()))
        finally:
            process.kill()
    if process.returncode:
        raise RunError(f"{program} failed: {failure_in(log)}")
    return output, log


def failure_in(log: str) -> str:
    """Return the first error in a log, or else its last line."""
    lines = [re.sub(r"^[\d.]+ [DIWE] ", "", line) for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"error|failed|GGML_ASSERT|what\(\)", line, re.IGNORECASE)]
    return errors[0] if errors else lines[-1] if lines else "it gave no reason"
