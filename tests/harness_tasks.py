"""Local tasks for lm-evaluation-harness, and a comparison with its own class for Transformers."""

import json

import numpy as np
import pytest

from documents import write_jsonl
from unified_trainer import evaluate

WORDS = ["the", "loom", "weaves", "a", "long", "red", "thread", "at", "dawn"]
_SCORED = {"doc_to_text": "{{question}}:", "doc_to_target": "answer", "doc_to_choice": "choices"}
_WRITTEN = {"doc_to_text": "{{question}}:", "doc_to_target": "{{choices[answer]}}"}
_WRITTEN |= {
    "output_type": "generate_until",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean"}],
}
_FIRST_WORD = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
TASKS = {
    "pick": {**_SCORED, "output_type": "multiple_choice"},
    "pick_spaced": {
        **_SCORED,
        **{"output_type": "multiple_choice", "doc_to_text": "{{question}} ", "target_delimiter": ""},
    },
    "unprompted": {"output_type": "loglikelihood", "doc_to_text": "", "doc_to_target": "{{choices[0]}} at"},
    "write": {**_WRITTEN, "generation_kwargs": {"until": ["e", " a", "\n"], "max_gen_toks": 8}},
    "go_on": {
        **_WRITTEN,
        **{"gen_prefix": "the red", "filter_list": [{"name": "word", "filter": _FIRST_WORD}]},
        "generation_kwargs": {"until": [], "max_gen_toks": 4},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
}


def write_tasks(folder, lengths=(2, 3, 5, 9, 70), tasks=TASKS):
    """Write tasks over questions with so many words. A tiny model has no room for the last."""
    random, data = np.random.RandomState(0), folder / "questions.jsonl"
    choices = ["red thread", "loom", "at dawn"]
    records = [
        {"question": " ".join(random.choice(WORDS, length)), "choices": choices[at % 2 :], "answer": at % 2}
        for at, length in enumerate(lengths)
    ]
    folder.mkdir(exist_ok=True)
    write_jsonl(data, records)
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, settings in tasks.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"fewshot_split": "test"} | settings))
    return folder


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def of_transformers(model, folder, tasks, **options):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "add_env_info", lambda results: None)  # It takes seconds to list packages.
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setenv("DISABLE_MULTIPROC", "1")
        return evaluator.simple_evaluate(
            HFLM(str(model), dtype="float32", device="cpu"),
            tasks=list(tasks),
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            bootstrap_iters=1000,
            **options,
        )


def assert_same(theirs, model, folder, output, **options):
    """Compare each score, prompt, text and log-probability. Sums in fp32 differ by rounding."""
    ours = evaluate(model, tasks=list(theirs["results"]), include_path=folder, output=output, **options)
    assert ours.keys() == theirs["results"].keys()
    for task, scores in theirs["results"].items():
        expected = {name.removesuffix(",none"): value for name, value in scores.items() if "," in name}
        near = {
            name: None if one == "N/A" else pytest.approx(one, rel=1e-3) for name, one in expected.items()
        }
        assert ours[task] == near | {"count": scores["sample_len"]}
    samples = [sample for of_task in theirs["samples"].values() for sample in of_task]
    for row, sample in zip(read_jsonl(output), samples, strict=True):
        assert [one[0] for one in row["requests"]] == [one[0] for one in sample["arguments"]]
        if isinstance(sample["resps"][0][0], str):
            assert row["responses"] == sample["resps"], (row, sample["resps"])
        else:
            np.testing.assert_allclose(row["responses"], sample["resps"], rtol=1e-4, atol=1e-4)
