"""The commands that need a backend."""

import json
import math

import numpy as np
import pytest

from support import FIXTURES, cli, cross_entropy, write_text
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model

RUN = FIXTURES / "v1" / "run"


def test_demo_learns_and_prints_a_sample(backend, tmp_path):
    small = ("model.layers=1", "model.width=48", "data.seq_len=16", "training.log_interval=10")
    done = cli("demo", f"backend={backend}", "training.max_steps=40", *small, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in (tmp_path / "runs/demo/metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["eval_loss"] < 4
    assert len(done.stdout.split("\nThe ", 1)[1]) > 200


def test_eval_scores_each_token_but_the_first_once(backend, tmp_path):
    path = write_text(tmp_path / "held-out.txt", 20)
    done = cli("eval", RUN, "--data", path, "--seq-len", 8, "--batch-size", 2, "--backend", backend, "--json")
    assert done.returncode == 0, done.stderr
    engine, tokens = (
        load_engine(open_model(RUN), backend, ema=False),
        np.fromfile(path, np.uint8).astype(np.int32),
    )
    windows = [tokens[None, start : start + 9] for start in (0, 8, 16)]
    loss = np.concatenate([cross_entropy(engine.logits(w[:, :-1]), w[:, 1:]) for w in windows]).mean()
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2), "tokens": 19}
    assert json.loads(done.stdout) == pytest.approx(expected, rel=1e-5)
    assert evaluate(RUN, path, seq_len=8, backend=backend, ema=True)["loss"] > loss + 0.01  # It lags behind.


def test_generate_prints_the_prompt_and_a_repeatable_sample(backend):
    def sample(seed):
        return "".join(generate(RUN, "é ", max_tokens=30, temperature=0.1, seed=seed, backend=backend))

    options = ("--max-tokens", 30, "--temperature", 0.1, "--seed", 1, "--backend", backend)
    done = cli("generate", RUN, "--prompt", "é ", *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == f"é {sample(1)}\n".splitlines()
    assert sample(1) != sample(2)


def test_doctor_finds_the_backend_and_its_device(backend):
    done = cli("doctor")
    assert done.returncode == 0
    assert "device: " in done.stdout.split(f"\n{backend}: ready\n")[1].split("\n\n")[0]
