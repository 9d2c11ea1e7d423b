"""Metrics of a user's own, and the settings of runs that are scored."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np

OFTEN = ("evaluation.eval_steps=4", "checkpoint.save_steps=4")
PROMPTS = ["the loom", "a long red", "at"]
SAMPLES = (f"evaluation.samples={json.dumps(PROMPTS)}", "evaluation.sample_tokens=6")
SCRIPT = []
"""What `scripted` gives at each of its calls to come. An exception is raised."""


def fingerprint(completion_ids):
    """Unlike an accuracy, this changes with every token of an untrained model."""
    return [sum(place * token for place, token in enumerate(ids, 1)) / 1000 for ids in completion_ids]


def restless(completions):
    """Draws from every global generator, and seeds them anew."""
    score = random.random() + np.random.rand()
    if torch := sys.modules.get("torch"):
        score += float(torch.rand(()))
        torch.manual_seed(0)
    if mx := sys.modules.get("mlx.core"):
        mx.random.normal()
        mx.random.seed(0)
    return [score] * len(completions)


def scripted(completions):
    if isinstance(SCRIPT[0], Exception):
        raise SCRIPT[0]
    return [SCRIPT.pop(0)] * len(completions)


error_rate = scripted


def fails_on_rank_1(completions):
    if os.environ["RANK"] == "1":
        raise KeyError("no judge")
    return [1] * len(completions)


def write_task(path, count=5):
    words = ["the", "loom", "weaves", "a", "long", "red", "thread"]
    rows = (
        {
            "prompt": " ".join(words[at % 5 : at % 5 + 1 + at % 2]),
            "answer": "a",
            "choices": ["a", "the", "red"],
        }
        for at in range(count)
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def tasks_setting(path, *metrics, name="words", **fields):
    tasks = [
        {"name": name, "path": str(path), "metric": metric}
        | ({} if metric == "choice" else {"max_tokens": 3})
        | fields
        for metric in metrics
    ]
    return f"evaluation.tasks={json.dumps(tasks)}"


def samples_of(folder):
    return [json.loads(line) for line in (folder / "eval_samples.jsonl").read_text().splitlines()]


def let_new_processes_import_this(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
