"""Task scores, against lm-evaluation-harness on Transformers."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from harness_tasks import TASKS, assert_same, of_transformers, read_jsonl, write_tasks
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import evaluate

pytest.importorskip("lm_eval", reason="needs the eval extra")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def tiny_model(folder, **options):
    """It has no more ids than its tokenizer, or Transformers would sample those that stand for no text."""
    (tokenizer := byte_pairs(**options)).save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.3}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes, bos_token_id=0, eos_token_id=1)).save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize(
    ("tokenizer", "tasks", "theirs", "ours"),
    [
        ({}, TASKS, {}, {"batch_size": 3}),
        ({"adds_bos": True}, TASKS, {"num_fewshot": 1, "limit": 3}, {"num_fewshot": 1, "limit": 3}),
        (
            {"adds_bos": True, "template": CHATML.replace("message.content", "message.content | trim")},
            ["pick", "write", "go_on"],
            {"apply_chat_template": True, "num_fewshot": 1, "limit": 3, "system_instruction": "at dawn"},
            {"chat": True, "num_fewshot": 1, "limit": 3, "system": "at dawn"},
        ),
    ],
    ids=["plain", "bos and examples", "chat"],
)
def test_the_harness_gives_what_it_gives_on_transformers(folder, tmp_path, tokenizer, tasks, theirs, ours):
    model = tiny_model(tmp_path, **tokenizer)
    expected = of_transformers(model, folder, tasks, **theirs)
    assert len({sample["resps"][0][0] for sample in expected["samples"]["write"]}) > 1
    assert_same(expected, model, folder, tmp_path / "out.jsonl", backend="torch", **ours)


@pytest.mark.parametrize(
    ("task", "template", "chat"),
    [("pick", "{question}:", False), ("pick_spaced", "{question} ", False), ("pick", "{question}:", True)],
)
def test_choices_are_scored_as_the_harness_scores_them(folder, tmp_path, task, template, chat):
    model, output = tiny_model(tmp_path, adds_bos=True), tmp_path / "out.jsonl"
    expected = of_transformers(model, folder, [task], limit=4, apply_chat_template=chat)
    options = {"prompt_template": template, "chat": chat, "limit": 4, "output": output, "backend": "torch"}
    scores, theirs = (
        evaluate(model, folder / "questions.jsonl", metric="choice", **options),
        expected["results"][task],
    )
    assert scores == pytest.approx(
        {"choice": theirs["acc,none"], "stderr": theirs["acc_stderr,none"], "count": 4}
    )
    for row, sample in zip(read_jsonl(output), expected["samples"][task], strict=True):
        np.testing.assert_allclose(
            row["log_probabilities"], [one[0][0] for one in sample["resps"]], rtol=1e-4
        )
