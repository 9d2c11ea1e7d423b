"""Batched decoding against Transformers: SmolLM2, and a tiny model of each family, on each backend."""

import json
import signal
import subprocess
import sys
import time
from functools import cache

import pytest

from bases import BASES, NEWER_BASES
from documents import write_jsonl
from greedy import PROMPTS, our_texts, their_texts
from support import DEADLINE, FIXTURES, cli
from unified_trainer import generate

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ("a loom", "the tide", "a long red thread in a grey coat", "dawn", "rain on a tin roof", "salt")
QUESTIONS = [
    form.format(thing) for thing in THINGS for form in ("What is {}?", "Say {}.", "Is {} wet? Yes or no.")
]


@cache
def expected(folder):
    if folder == SMOLLM2:
        return their_texts(folder, QUESTIONS, 24, chat=True)
    return their_texts(folder, PROMPTS, 10)


@pytest.mark.parametrize("name", [*BASES, *NEWER_BASES])
def test_greedy_text_of_each_family_is_that_of_transformers(bases, backend, name):
    for batch_size in (1, 5, 16):
        assert our_texts(bases[name], PROMPTS, 10, backend, batch_size) == expected(bases[name])


@pytest.mark.parametrize("batch_size", [1, 5, 16])
def test_greedy_text_of_smollm2_is_that_of_transformers(backend, batch_size):
    assert our_texts(SMOLLM2, QUESTIONS, 24, backend, batch_size, chat=True) == expected(SMOLLM2)


def test_samples_of_smollm2_are_the_same_on_every_backend():
    options = {"max_tokens": 16, "temperature": 1.0, "top_p": 0.95, "seed": 0}
    sizes = {"torch": 5, "jax": 16, "mlx": 3}
    first, *others = (generate(SMOLLM2, QUESTIONS, backend=x, batch_size=sizes[x], **options) for x in sizes)
    assert others == [first, first]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_goes_on_with_another_backend(tmp_path, stop):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"the {at}"} for at in range(400)])
    command = ["generate", FIXTURES / "v1" / "run", "--input=in.jsonl", "--max-tokens=8", "--seed=1"]
    slowly = [sys.executable, "-m", "unified_trainer", *command, "--output=out.jsonl", "--batch-size=1"]
    partial, deadline = tmp_path / "out.jsonl.partial" / "records.jsonl", time.monotonic() + DEADLINE
    with subprocess.Popen([*slowly, "--backend=torch"], cwd=tmp_path) as process:
        while not (partial.exists() and partial.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGTERM)
    resumed, _ = (
        cli(*command, f"--output={x}.jsonl", "--backend=mlx", cwd=tmp_path) for x in ("out", "whole")
    )
    assert "Going on after" in resumed.stderr
    out, whole = ((tmp_path / f"{x}.jsonl").read_bytes().splitlines() for x in ("out", "whole"))
    assert (out, json.loads(out[-1])["prompt"]) == (whole, "the 399")
