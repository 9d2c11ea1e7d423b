"""Published models, which are downloaded, against Transformers, PEFT and mlx-lm."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bases import in_transformers, our_logits, their_logits
from unified_trainer import RunConfig, load_config, train
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.loggers.files import read_rows

pytestmark = pytest.mark.slow

INSTRUCT, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is a loom for?"
TEXT = (
    "A loom holds the warp under tension, so that the weft can pass over and under it: 3 × 12 = 36 threads."  # noqa: RUF001
)


def assert_close(ours, theirs):
    difference = np.abs(ours - theirs).max()
    print(f"The logits differ by at most {difference:.1e}.")
    assert difference < 1e-3


def ids_of(name):
    return np.array([AutoTokenizer.from_pretrained(name)(TEXT).input_ids], np.int32)


def greedy(model, name):
    tokenizer, text = AutoTokenizer.from_pretrained(name), QUESTION
    if tokenizer.chat_template:
        asked = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def our_greedy(model, backend):
    return "".join(generate(model, QUESTION, max_tokens=16, temperature=0, backend=backend))


@pytest.fixture(scope="module", params=[INSTRUCT, GPT2], ids=["smollm2", "distilgpt2"])
def name(request):
    return request.param


def test_logits_and_a_greedy_sample(name, backend):
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids_of(name)
    logits, sample = their_logits(model, ids), greedy(model, name)
    del model
    assert_close(our_logits(Path(name), backend, ids), logits)
    assert our_greedy(Path(name), backend) == sample


def test_exports_of_a_fine_tune(name, tmp_path):
    import mlx.core as mx
    import mlx_lm
    from peft import AutoPeftModelForCausalLM

    run, ids, rows = tmp_path / "run", ids_of(name), tmp_path / "rows.jsonl"
    rows.write_text(f"{json.dumps({'question': QUESTION, 'answer': TEXT})}\n" * 4)
    config = RunConfig(
        output_dir=run,
        backend="torch",
        model={"pretrained": name, "lora": {}},
        data={"train": rows, "prompt_field": "question", "response_field": "answer", "seq_len": 96},
        optimizer={"learning_rate": 1e-3, "warmup_steps": 0},
        training={"max_steps": 3, "batch_size": 1},
    )
    train(config, progress=False)
    logits, sample = our_logits(run, "torch", ids), our_greedy(run, "torch")
    assert np.abs(logits - our_logits(Path(name), "torch", ids)).max() > 0.1

    export(run, tmp_path / "peft", format="peft")
    export(run, tmp_path / "exact", format="hf")
    for folder, load in (
        (tmp_path / "peft", lambda path: AutoPeftModelForCausalLM.from_pretrained(path, dtype=torch.float32)),
        (tmp_path / "exact", in_transformers),
    ):
        model = load(folder)
        assert_close(their_logits(model, ids), logits)
        assert greedy(model, folder) == sample
        del model
    assert_close(np.array(mlx_lm.load(str(tmp_path / "exact"))[0](mx.array(ids))), logits)

    export(run, tmp_path / "plain", format="hf", dtype="bf16")
    settings = AutoConfig.from_pretrained(tmp_path / "plain")
    assert (settings.base_model, settings.dtype) == (name, torch.bfloat16)
    plain, exact = (in_transformers(tmp_path / one).state_dict() for one in ("plain", "exact"))
    for key, weight in exact.items():
        assert torch.equal(plain[key], weight.to(settings.dtype).float()), key


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A text, and Transformers' loss on it and on the token that ends it."""
    (rows := tmp_path_factory.mktemp("granite") / "rows.jsonl").write_text(f"{json.dumps({'text': TEXT})}\n")
    tokenizer, model = AutoTokenizer.from_pretrained(GRANITE), in_transformers(GRANITE)
    ids = torch.tensor([[*tokenizer(TEXT).input_ids, tokenizer.eos_token_id]])
    with torch.no_grad():
        return rows, model(ids, labels=ids).loss.item()


def test_granite_has_the_loss_of_transformers_and_lora_lowers_it(granite, backend, tmp_path):
    rows, expected = granite
    config = RunConfig(
        output_dir=tmp_path,
        backend=backend,
        model={"pretrained": GRANITE, "lora": {}},
        data={"train": rows, "seq_len": 64},
        optimizer={"learning_rate": 1e-3, "warmup_steps": 0},
        training={"max_steps": 4, "batch_size": 1, "log_interval": 1, "precision": "fp32"},
    )
    train(config, progress=False)
    assert load_config(tmp_path).model.type == "granite"
    losses = [row["loss"] for row in read_rows(tmp_path)]
    print(f"Transformers: {expected:.6f}. Ours, step by step: {losses}")
    assert losses[0] == pytest.approx(expected, abs=1e-4)
    assert losses[-1] < losses[0] - 0.5
