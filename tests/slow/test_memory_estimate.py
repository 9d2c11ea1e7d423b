"""`--dry-run` against the measured peak, and its advice under a real limit."""

import os
import re
import sys

import pytest

from support import ON_CPU, ROOT, run_python, shell, write_text

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's memory")]

LIMITED = """\
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
from unified_trainer.cli import main
main()
"""


@pytest.mark.parametrize(("table", "cells"), [("estimate", 12), ("rwkv7", 2)])
def test_the_estimate_is_within_a_quarter_of_the_rise(backend, monkeypatch, table, cells):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    printed = shell(f"python benchmarks/memory.py --backends {backend} --only {table}", ROOT, 3600)
    errors = [int(percent) for percent in re.findall(r"\(([+-]\d+)%\)", printed)]
    assert len(errors) == cells and max(map(abs, errors)) <= 25, printed


def test_the_settings_that_a_refusal_names_do_fit(runs):
    text = write_text(runs.folder / "long.txt", 2**17)
    sizes = "model={layers: 4, width: 128}", "data.seq_len=512", "training={batch_size: 128, max_steps: 2}"
    command = "-c", LIMITED, "train", *runs.arguments("run", f"data.train={text}", *sizes)
    env = {name: value for name, value in (os.environ | ON_CPU).items() if not name.startswith("JAX_DISABLE")}
    refused = run_python(*command, env=env)
    assert refused.returncode == 2, refused.stderr
    [overrides] = re.findall("It would fit with `(.*?)`", refused.stderr)
    done = run_python(*command, *overrides.split(), env=env)
    assert done.returncode == 0 and "may run out" not in done.stderr, done.stderr
    assert run_python(
        *command, "output_dir=unchecked", "training.check_memory=false", env=env, cwd=runs.folder
    ).returncode
