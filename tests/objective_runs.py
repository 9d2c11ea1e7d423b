"""Tiny runs of each objective, with the rewards and the losses that they name. No framework is imported."""

import random
import re

import numpy as np

from documents import write_jsonl
from support import ROOT

WORDS = ["the", "loom", "weaves", "a", "long", "red", "thread", "at", "dawn"]


def write_pairs(path, count=12):
    pick = np.random.RandomState(0).choice
    prompts = (" ".join(pick(WORDS, 2)) + "?" for _ in range(count))
    rows = ({"prompt": one, "chosen": str(pick(WORDS)), "rejected": pick(WORDS).upper()} for one in prompts)
    return write_jsonl(path, list(rows))


def write_prompts(path, count=9):
    return write_jsonl(path, [{"prompt": f"{word}?", "level": at} for at, word in enumerate(WORDS[:count])])


def overrides(runs, kind, *more):
    """What makes a run of `runs` one of this objective. A teacher is trained for it."""
    common = ["training.max_steps=4", "training.batch_size=3", "data.seq_len=24"]
    if kind == "dpo":
        own = [f"data.train={write_pairs(runs.folder / 'pairs.jsonl')}", "objective.type=dpo"]
    elif kind == "distill":
        teacher = ["model={type: gpt2, width: 8, heads: 1}", "data.seq_len=24", "training.max_steps=2"]
        if not (runs.folder / "teacher").exists():
            runs.train("teacher", *teacher, "optimizer.learning_rate=0.1", "training.jit_compile=false")
        own = [f"objective={{type: distill, teacher: {runs.folder / 'teacher'}, next_token_weight: 0.1}}"]
    else:
        own = [f"data.train={write_prompts(runs.folder / 'prompts.jsonl')}", "objective.type=grpo"]
        own += ["objective.rewards=objective_runs:low_bytes", "objective.stop=[a, b, c, d, e, f, g, h]"]
        own += ["objective.num_generations=4", "objective.max_tokens=6"]
    return [*common, *own, *more]


def low_bytes(completion_ids, level, **_):
    """The share of ASCII, with some noise. The first prompt has no signal."""
    shares = (np.mean(np.array(ids) < 128) + random.random() / 100 for ids in completion_ids)
    return [share * bool(at) for share, at in zip(shares, level, strict=True)]


def constant(completions, **_):
    return [1] * len(completions)


def only_odd_levels(completions, level):
    return [len(text) if at % 2 else None for text, at in zip(completions, level, strict=True)]


def faulty(completions, level):
    """Goes wrong as `faulty.fault` says, on the fifth record."""
    fault = faulty.fault if level[0] == 4 else None
    if fault == "raises":
        raise KeyError("unit")
    scores = [float(len(text.encode())) for text in completions]
    return {None: scores, "nan": [float("nan")] * len(scores), "short": scores[1:]}[fault]


def files_in_the_docs():
    """The Python files that the page shows, by the names in their first lines."""
    page = (ROOT / "docs" / "objectives.md").read_text()
    return dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```", page, re.M | re.S))


exec(files_in_the_docs()["orpo.py"])


def own_dpo(xp, chosen, rejected, reference_chosen, reference_rejected):
    return -xp.log_sigmoid(0.1 * (chosen - reference_chosen - rejected + reference_rejected))


def own_cross_entropy(xp, logits, labels):
    return xp.log(xp.total(xp.exp(logits))) - xp.take(logits, labels)


def takes_a_mean(log_probs):
    return -log_probs.mean()
