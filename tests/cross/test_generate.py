"""Sampling and chats, against Transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from typer.testing import CliRunner

from decoding import NUMPY
from greedy import PROMPTS, our_texts, their_texts
from loader_kit import chat
from support import Runs
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer.cli import app
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.generation.stops import Ending, TextStream
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.utils.errors import InputError

TEMPLATES = {
    "special": CHATML.replace("</s>", "<end>"),  # The turn's end is not the tokenizer's EOS.
    "text": CHATML.replace("</s>", " ###").replace("<s>", ">"),
    "open": CHATML.replace("</s>", "").replace("<s>", ">"),  # Only the next turn ends a reply.
}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, None, 1), (2, 3, 1), (0.5, None, 0.8), (2, 5, 0.7), (1, 99, 1e-6)],
)
def test_draws_follow_the_warpers_of_transformers(temperature, top_k, top_p):
    logits = np.array([0.3, 2.0, -0.5, 1.2, 1.0, 0.0, 1.6, -0.2], np.float32)
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits)[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 8)(None, scores))
    expected, draw = scores.softmax(-1)[0].numpy(), Draw(Sampler(temperature, top_k, top_p), 8)
    noise = np.stack([draw.noise(np.random.Philox(key=seed)) for seed in range(4000)])
    shares = np.bincount(draw(NUMPY, np.tile(logits, (4000, 1, 1)), noise), minlength=8) / 4000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)  # Four standard deviations


@pytest.mark.parametrize(
    ("pieces", "text"), [(["a#", "#", "#b"], "a"), (["a#", "#b#"], "a##b#"), (["a###b###"], "a"), ([], "")]
)
def test_a_stop_text_is_found_across_pieces(pieces, text):
    stream, parts = TextStream(Ending(end_of_turn="###")), []
    for piece in [*pieces, ""]:
        if not stream.has_stopped:
            parts.append(stream.add(piece.encode(), is_last=not piece))
    assert "".join(parts) == text


@pytest.fixture(scope="module", params=TEMPLATES)
def chatty(request, tmp_path_factory):
    """A run that knows three chats by heart as plain text, so that it would go on after a reply."""
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = byte_pairs(template=TEMPLATES[request.param], extra=["<end>"])
    tokenizer.save_pretrained(folder / "tokenizer")
    system = [{"role": "system", "content": "the"}]
    chats = [chat("loom", "red", "a"), chat("dawn", "long", "a"), system + chat("loom", "thread", "a")]
    texts = (tokenizer.apply_chat_template(one, tokenize=False) for one in chats)
    (data := folder / "chats.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in texts))
    sizes = "model.width=32", "data.seq_len=64", "training.batch_size=3", "training.max_steps=100"
    return (
        Runs(folder, data, "torch").train("run", f"data.tokenizer={folder / 'tokenizer'}", *sizes).checkpoint
    )


def printed(model, *options):
    result = CliRunner().invoke(app, ["generate", str(model), *options], catch_exceptions=False)
    return result.stdout


def test_a_reply_is_asked_for_with_the_template_and_ends_with_its_turn(chatty):
    asked = (["--prompt=loom"], ["--prompt=dawn"], ["--prompt=loom", "--system=the"])
    replies = [printed(chatty, "--chat", "--temperature=0", *options) for options in asked]
    assert replies == ["red\n", "long\n", "thread\n"]


def test_a_run_on_plain_text_goes_on_from_the_prompt_as_in_transformers(chatty, tmp_path):
    export(chatty, tmp_path / "hf", format="hf")
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "hf") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    ids = model.generate(**tokenizer("the loom", return_tensors="pt"), max_new_tokens=9, do_sample=False)
    sample = printed(chatty, "--prompt=the loom", "--temperature=0", "--max-tokens=9")
    assert sample == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"


def test_a_seed_repeats_a_sample_and_the_filters_narrow_it(chatty):
    def hot(*options):
        return printed(chatty, "--chat", "--prompt=loom", "--temperature=50", "--max-tokens=8", *options)

    assert hot("--seed=1") == hot("--seed=1") != hot("--seed=2")
    assert hot("--top-k=1") == hot("--top-p=0.001") == "red\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0}, "`--top-p` is 0"),
        ({"top_p": float("nan")}, "`--top-p` is nan"),
        ({"top_k": -1}, "`--top-k` is -1"),
        ({"chat": True}, "has no chat template"),
        ({"chat": False, "system": "Hi"}, "Leave out `--no-chat`"),
    ],
)
def test_bad_options_are_refused(runs, options, message):
    run = runs.train("run", "backend=torch", stop_at=1).checkpoint
    with pytest.raises(InputError, match=message):
        generate(run, "the", max_tokens=1, temperature=1, **options)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5-moe"])
def test_greedy_text_in_batches_is_that_of_transformers(bases, name):
    """`slow/test_generation.py` has every family on every backend."""
    expected = their_texts(bases[name], PROMPTS, 4)
    assert [our_texts(bases[name], PROMPTS, 4, "torch", size) for size in (1, 5, 16)] == 3 * [expected]
