"""Tokens that a run adds to its base, and those whose rows the base never trained."""

import json
import logging

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForImageTextToText, AutoTokenizer

pytest.importorskip("peft")

from adapters import CLOSE, LORA, in_peft
from bases import WITH_IMAGES, in_transformers, our_logits, their_logits
from toy_tokenizer import PLAIN, byte_pairs
from unified_trainer import load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.utils.errors import InputError

SPARE = ["<tool>", "red thread"]
"""The second is in the text. The tokenizer has 300 ids, and the bases 320 rows."""
MANY = [*(f"[T,{number}]" for number in range(20)), *SPARE]
EMBEDDING = "model.embed_tokens.weight"


def adding(tokens):
    return f"model.add_tokens={json.dumps(tokens)}"


@pytest.mark.parametrize(
    ("name", "tokens", "more"),
    [
        ("qwen3", SPARE, [LORA, "backend=mlx"]),
        ("qwen3", MANY, [LORA, "backend=jax"]),
        ("gpt2", MANY, ["backend=lightning"]),
        ("gemma4", MANY, []),
        ("gemma4", MANY, [LORA]),
        ("gemma4+images", MANY, [LORA, "model.lora.also_train=lm_head"]),
        ("gemma4", MANY, [LORA, "model.type=transformers"]),
        ("gemma3+images", MANY, ["model.type=transformers"]),
        ("qwen3", MANY, [LORA, "model.type=transformers"]),
    ],
)
def test_added_tokens_train_and_leave_with_the_model(bases, tunes, tmp_path, name, tokens, more):
    settings = f"model.pretrained={bases[name]}", adding(tokens), *more
    tunes.train("run", *settings, stop_at=1)
    tunes.train("run", *settings, stop_at=2)
    theirs = byte_pairs()
    theirs.add_tokens(tokens)
    ids = np.array([theirs.encode(f"a long red thread at {tokens[0]}dawn<tool>")], np.int32)
    assert ids.max() == len(theirs) - 1
    logits = our_logits(tmp_path / "run", ids=ids)
    assert logits.shape[-1] == max(len(theirs), 320)

    export(tmp_path / "run", tmp_path / "hf", format="hf")
    merged = in_transformers(tmp_path / "hf", *[AutoModelForImageTextToText] * (name in WITH_IMAGES))
    assert_allclose(their_logits(merged, ids), logits, **CLOSE)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").get_vocab() == theirs.get_vocab()
    if LORA in more:
        export(tmp_path / "run", tmp_path / "peft", format="peft")
        assert_allclose(their_logits(in_peft(tmp_path / "peft"), ids), logits, **CLOSE)
        assert_allclose(our_logits(tmp_path / "peft", ids=ids), logits, **CLOSE)
        assert AutoTokenizer.from_pretrained(tmp_path / "peft").get_vocab() == theirs.get_vocab()


@pytest.mark.parametrize("more", [["backend=mlx"], [LORA], ["model.type=transformers"]])
def test_a_new_row_starts_as_the_mean_of_those_that_spelled_it(bases, tunes, tmp_path, more):
    still = "optimizer.learning_rate=1e-12"
    tunes.train("run", f"model.pretrained={bases['qwen3']}", adding(MANY), still, *more, stop_at=1)
    weights, base = load_weights(tmp_path / "run"), in_transformers(bases["qwen3"]).state_dict()
    for name in (EMBEDDING, "lm_head.weight"):
        means = [base[name][byte_pairs().encode(token)].mean(0) for token in MANY]
        assert_allclose(weights[name], torch.cat([base[name][:300], torch.stack(means)]), rtol=0, atol=1e-6)


def test_a_run_from_a_run_keeps_its_tokens_and_may_add_more(bases, tunes, tmp_path):
    tunes.train("first", f"model.pretrained={bases['llama']}", adding(MANY), stop_at=2)
    tunes.train(
        "second", f"model.pretrained={tmp_path / 'first'}", adding(["<more>", "<s>"]), LORA, stop_at=1
    )
    model = tunes.manifest("second", 1)["config"]["model"]
    assert (model["add_tokens"], model["lora"]["train_tokens"]) == ([*MANY, "<more>", "<s>"], [0, 322])
    first, second = (load_weights(tmp_path / name)[EMBEDDING] for name in ("first", "second"))
    assert np.array_equal(first[1:], second[1:-1])
    assert_allclose(first[0], second[0], rtol=0, atol=0.011)  # One step
    export(tmp_path / "second", tmp_path / "peft", format="peft")
    assert_allclose(their_logits(in_peft(tmp_path / "peft")), our_logits(tmp_path / "second"), **CLOSE)
    with pytest.raises(InputError, match=r"`model.add_tokens` has new tokens, for which the adapter"):
        tunes.train("third", f"model.pretrained={tmp_path / 'second'}", adding(["<last>"]))
    with pytest.raises(InputError, match=r"`model.add_tokens` was"):
        tunes.train("first", f"model.pretrained={bases['llama']}", adding([*MANY, "<last>"]))


def test_a_token_that_only_the_tokenizer_had_gets_a_row_with_the_new_ones(bases, tunes, tmp_path):
    """Gemma 3 1B has such a token. PEFT would draw its row at random."""
    base, tokenizer = bases.copy("gemma3", tmp_path / "base"), byte_pairs()
    tokenizer.add_tokens(MANY[:21])
    tokenizer.save_pretrained(base)
    tunes.train("run", f"model.pretrained={base}", adding(["red thread"]), LORA, stop_at=1)
    export(tmp_path / "run", tmp_path / "peft", format="peft")
    ids = np.array([[5, 320, 321]], np.int32)
    assert_allclose(
        their_logits(in_peft(tmp_path / "peft"), ids), our_logits(tmp_path / "run", ids=ids), **CLOSE
    )


def test_a_model_from_scratch_takes_tokens_too(bases, tunes, tmp_path):
    sizes = "model={type: llama, layers: 1, width: 16, heads: 2}"
    tunes.train("run", sizes, f"data.tokenizer={bases['llama']}", adding(SPARE), stop_at=1)
    export(tmp_path / "run", tmp_path / "hf", format="hf")
    assert in_transformers(tmp_path / "hf").config.vocab_size == 302
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode("red thread<tool>") == [301, 300]


def test_bad_tokens(bases, tunes):
    start = f"model.pretrained={bases['llama']}"
    for overrides, cause in (
        ([adding(SPARE)], "`model.add_tokens` needs a tokenizer of Transformers"),
        ([start, adding([" "])], "`model.add_tokens"),
        ([start, adding(SPARE), "model.lora.train_tokens=[300]"], r"must list .*`red thread`: \[301\]"),
        ([start, adding(MANY), "model.vocab_size=400"], "`model.vocab_size` was 322 and is now 400"),
    ):
        with pytest.raises(InputError, match=cause):
            tunes.train("run", *overrides)


MARKS = ["<open>", "<close>", *(f"<unused {number}>" for number in range(20))]
OPEN, CLOSE_TURN = 2, 3


@pytest.fixture
def chats(bases, tmp_path):
    """The overrides for a base whose 22 chat tokens have equal rows, and for conversations."""
    model, base = in_transformers(bases["qwen3"]), tmp_path / "base"
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data[2:24] = layer.weight.data.mean(0)
    model.save_pretrained(base)
    byte_pairs(template=PLAIN, extra=MARKS).save_pretrained(base)
    turns = [{"role": "user", "content": "a loom"}, {"role": "assistant", "content": "red"}]
    (file := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 8)
    return f"model.pretrained={base}", f"data.train={file}", "data.seq_len=32", "model.lora={}"


def chance_to_end(run):
    tokenizer = byte_pairs(template=PLAIN, extra=MARKS)
    ids = np.array([tokenizer.encode("<open>user\na loom<close><open>assistant\nred")], np.int32)
    return torch.tensor(our_logits(run, ids=ids)[0, -1]).softmax(0)[CLOSE_TURN]


def test_a_base_with_untrained_chat_tokens_learns_to_end_its_turn(chats, tunes, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        tunes.train("run", *chats, "training.max_steps=40")
    assert "never trained, so their rows train too: `<open>`, `<close>`." in caplog.text
    assert chance_to_end(tmp_path / "run") > 0.9
    assert "".join(generate(tmp_path / "run", "a loom", max_tokens=20, temperature=0)) == "red"
    shapes = {x.shape for (_, name), x in tunes.tensors("run", 40).items() if "lora_" not in name}
    assert shapes == {(2, 32)}
    tunes.train("frozen", *chats, "training.max_steps=40", "model.lora.train_tokens=[]")
    assert chance_to_end(tmp_path / "frozen") <= 1 / 22


def test_a_run_keeps_the_rows_that_it_had(chats, tunes, tmp_path):
    def stored(name, step):
        return tunes.manifest(name, step)["config"]["model"]["lora"]["train_tokens"]

    tunes.train("library", *chats, "model.type=transformers", stop_at=2)
    tunes.train("run", *chats, stop_at=1)
    tunes.train("run", *chats, stop_at=2)
    assert_allclose(tunes.column("library"), tunes.column("run"), **CLOSE)
    tunes.train(
        "branch", *chats, f"checkpoint.branch_from={tmp_path / 'run'}", f"data.train={tunes.text}", stop_at=3
    )
    assert stored("library", 2) == stored("run", 2) == stored("branch", 3) == [OPEN, CLOSE_TURN]
    with pytest.raises(InputError, match=r"`model.lora.train_tokens` was \[2, 3\] and is now \[\]"):
        tunes.train("run", *chats, "model.lora.train_tokens=[]")
    tunes.train("frozen", *chats, "model.lora.train_tokens=[]", stop_at=1)
    tunes.train("frozen", *chats, stop_at=2)
    assert stored("frozen", 2) == []


def test_tokens_beyond_ascii_in_a_byte_level_tokenizer(bases, tunes):
    base = f"model.pretrained={bases['qwen3']}"
    tunes.train("run", base, adding(["Müller"]), "optimizer.learning_rate=0", stop_at=1)
    tokenizer, rows = byte_pairs(), load_weights(tunes.folder / "run")[EMBEDDING]
    pieces = tokenizer.encode("Müller", add_special_tokens=False)
    assert_allclose(rows[len(tokenizer)], rows[pieces].mean(0), atol=1e-6)
    with pytest.raises(InputError, match="'§', which is the tokenizer's name for other bytes"):
        tunes.config("other", base, adding(["§"]))


def test_the_same_config_goes_on_from_its_adapter_for_peft(bases, tunes, tmp_path):
    tunes.train("run", f"model.pretrained={bases['qwen3']}", adding(SPARE), LORA, stop_at=1)
    export(tunes.folder / "run", tmp_path / "adapter", format="peft")
    settings = f"model.pretrained={tmp_path / 'adapter'}", LORA, "optimizer.learning_rate=0"
    tunes.train("next", *settings, adding(SPARE), stop_at=1)
    before, after = (load_weights(tunes.folder / name) for name in ("run", "next"))
    assert all(np.array_equal(before[name], after[name]) for name in before)
    with pytest.raises(InputError, match="has new tokens"):
        tunes.train("other", *settings, adding(["<other>"]))
