"""Packed documents through each kind of mixer, and a balanced router."""

import pytest

from documents import texts, write_jsonl
from unified_trainer.jobs.evaluate.evaluate import evaluate

WORDS = ["the loom", "weaves a long red thread at dawn.", "a", "red", "at dawn the", "long", "thread"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "rwkv7", "qwen3_5_moe"])
def test_a_document_scores_the_same_packed_as_alone(runs, family):
    path = texts(runs.folder / "a.jsonl", *WORDS)
    settings = (
        f"data.train={path}",
        f"model={{type: {family}, width: 32, heads: 1}}",
        "training.max_steps=3",
        "training.batch_size=8",
        "optimizer.learning_rate=0.05",
    )
    runs.train("packed", *settings)
    runs.train("alone", *settings, "data.packing=false")
    assert runs.column("packed") == pytest.approx(runs.column("alone"), abs=2e-4)


def test_a_mixture_with_a_stream_resumes_and_each_validation_source_has_its_loss(runs):
    plain = texts(runs.folder / "a.jsonl", *WORDS)
    pairs = write_jsonl(runs.folder / "b.jsonl", [{"q": word[:5], "a": "yes"} for word in WORDS])
    own = f"path: {plain}, content_field: text"
    settings = (
        f"data.train=[{{{own}, weight: 1, streaming: true, buffer_size: 3}}, {{path: {pairs}, weight: 2}}]",
        f"data.validation=[{{{own}, name: plain}}, {{path: {pairs}, name: pairs}}]",
        *("data.prompt_field=q", "data.response_field=a", "training.max_steps=5", "training.batch_size=3"),
        "evaluation.metric_for_best_model=pairs_loss",
    )
    runs.train("whole", *settings)
    runs.train("parts", *settings, stop_at=2)
    runs.train("parts", *settings)
    runs.assert_identical("whole", "parts", 5)
    row, targets = runs.rows("whole")[-1], (sum(map(len, WORDS)) - 7, 21)
    mean = (row["eval_plain_loss"] * targets[0] + row["eval_pairs_loss"] * targets[1]) / sum(targets)
    assert row["eval_loss"] == pytest.approx(mean)
    scores = evaluate(runs.folder / "whole", pairs)
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(row["eval_pairs_loss"]), 21)
