"""Tokenizers, chats and data sets in a config, with no torch."""

import datetime
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoTokenizer

from documents import config_of, draws, opened, shown_with, stored, texts, write_jsonl
from support import snapshot
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import InputError, train
from unified_trainer.data.order import Position
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer_hf import fast_encoding

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", " Hello ü"),
    ("user", "More"),
    ("assistant", "No"),
]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
TOY = {"tokenizer": "toy", "seq_len": 256}
shown = shown_with(**TOY)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    byte_pairs(adds_bos=True).save_pretrained("toy")


def chats(*records):
    return write_jsonl(Path("chats.jsonl"), records)


def test_only_replies_train_with_their_end_of_turn_in_every_form():
    expected = [
        "<s>system\nBe brief.</s>\n<s>user\nHi</s>\n<s>assistant\n[ Hello "
        "ü</s>\n]<s>user\nMore</s>\n<s>assistant\n[No</s>\n]"
    ]
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    assert (
        shown(chats({"messages": [*CHAT, {"role": "user", "content": "Bye"}]}), content_field="messages")
        == expected
    )
    assert (
        shown(chats({"conversations": [{"from": speakers[role], "value": text} for role, text in TURNS]}))
        == expected
    )
    tagged = CHATML.replace(
        "{{ message.content }}", "{% generation %}{{ message.content }}{% endgeneration %}"
    )
    assert shown(chats({"messages": CHAT}), chat_template=tagged) == expected
    assert shown(chats({"messages": CHAT}), chat_template=CHATML.partition("{% if add_gen")[0]) == expected
    [ids] = opened(chats({"messages": CHAT}), **TOY).feed.windows.segments(np.array([0]))[0]
    assert ids.tokens.tolist() == byte_pairs().apply_chat_template(CHAT)["input_ids"]


def test_a_prompt_and_a_response_with_and_without_a_template():
    pairs = {"prompt_field": "q", "response_field": "a"}
    assert shown(chats({"q": "Sum?", "a": 18}), **pairs) == ["<s>user\nSum?</s>\n<s>assistant\n[18</s>\n]"]
    assert [one.count("[") for one in shown(chats({"q": CHAT[:4], "a": CHAT[4:]}), **pairs)] == [1]
    byte_pairs(template=None, adds_bos=True).save_pretrained("plain")
    assert shown(chats({"q": "Sum?", "a": "18"}), tokenizer="plain", **pairs) == ["<s>Sum?[18</s>]"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply():
    forgets = CHATML.replace(
        "{{ message.content }}", "{{ message.content if loop.last else message.content.split('|')[-1] }}"
    )
    chat = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["1?", "hm|one", "2?", "so|two"], strict=True)
    ]
    halves = opened(chats(*[{"messages": chat}] * 2), **TOY, chat_template=forgets, validation_fraction=0.1)
    assert halves.validation.windows.counts.documents == 2
    assert shown(chats({"messages": chat}), chat_template=forgets) == [
        "<s>user\n1?</s>\n<s>assistant\n[hm|one</s>\n]",
        "<s>user\n1?</s>\n<s>assistant\none</s>\n<s>user\n2?</s>\n<s>assistant\n[so|two</s>\n]",
    ]


def test_tool_calls_train_and_their_results_do_not_also_from_parquet():
    def record(name, arguments):
        """Its keys are in alphabetical order, which older Arrow gives them anyway."""
        call = {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"arguments": arguments, "name": name}}],
        }
        return {
            "messages": [CHAT[1], call, {"role": "tool", "content": "7"}, CHAT[4]],
            "tools": [{"name": name}],
        }

    expected = [
        f'<s>tools\n[{{"name": "{name}"}}]</s>\n<s>user\nHi</s>\n<s>assistant\n'
        f'[{{"arguments": {{"{name}": 1}}, "name": "{name}"}}</s>\n]'
        "<s>tool\n7</s>\n<s>assistant\n[No</s>\n]"
        for name in "ab"
    ]
    assert shown(chats(record("a", '{"a": 1}'), record("b", {"b": 1}))) == expected
    datasets.Dataset.from_list([record(name, {name: 1}) for name in "ab"]).to_parquet("a.parquet")
    assert shown("a.parquet") == expected
    with pytest.raises(InputError, match=r"a.parquet, row 1: The chat template leaves out the call of `a`"):
        shown("a.parquet", chat_template=CHATML.replace("message.tool_calls or ", ""))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"speaker": "me"}]}, "Message 1 is a mapping with the keys `speaker`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "a message holds more than text"),
        ({"text": "plain"}, "plain text and examples with replies are mixed"),
        ({"messages": [CHAT[2], CHAT[2]]}, "The chat template fails: Start with the system"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(record, message):
    strict = (
        "{% if messages[0].role != 'system' %}{{ raise_exception('Start with the system') }}{% endif %}"
        + CHATML
    )
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: {message}"):
        shown(chats({"messages": CHAT}, record), chat_template=strict)


def test_pad_may_equal_eos_and_the_mask_follows_the_length():
    path = write_jsonl(Path("a.jsonl"), [{"token_ids": [5, 6]}, {"token_ids": [7, 1, 8, 1]}])
    [batch] = opened(path, tokenizer="toy", seq_len=4, packing=False).feed.windows.in_order(2)
    assert batch["labels"].tolist() == [[6, 1, -100, -100], [1, 8, 1, -100]]


def test_bos_fim_and_token_files_in_a_config():
    path = texts(Path("a.jsonl"), "the loom", "weaves")
    assert stored(path, **TOY) == ["<s>the loom</s>", "<s>weaves</s>"]
    assert stored(path, **TOY, bos_rate=0) == ["the loom</s>", "weaves</s>"]
    for spm, start in ((0, "<fim_prefix>"), (1, "<fim_prefix><fim_suffix>")):
        text = stored(path, **TOY, bos_rate=0, fim_rate=1, fim_spm_rate=spm)[0].removesuffix("</s>")
        before, rest = text.removeprefix("<fim_prefix>").split("<fim_suffix>")
        assert (text.startswith(start), before + "".join(rest.split("<fim_middle>")[::-1])) == (
            True,
            "the loom",
        )
    opened(path, **TOY).feed.windows.store.tokens.tofile("a.bin")
    assert opened("a.bin", **TOY).feed.identity == opened(path, **TOY).feed.identity


def test_an_edited_vocabulary_is_not_served_from_the_cache(tmp_path):
    def first_id():
        return int(opened(texts(Path("a.jsonl"), "q", "z"), **TOY).feed.windows.store.tokens[1])

    file = Path("toy/tokenizer.json")
    spec = json.loads(file.read_text())
    vocabulary = spec["model"]["vocab"]
    assert first_id() == vocabulary["q"]
    before = snapshot(tmp_path / "cache")
    assert (first_id(), snapshot(tmp_path / "cache")) == (vocabulary["q"], before)
    vocabulary["q"], vocabulary["z"] = vocabulary["z"], vocabulary["q"]
    file.write_text(json.dumps(spec))
    assert first_id() == vocabulary["q"]


def sentence_piece():
    """It marks a text's start, and its merges may span spaces."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.train_from_iterator(
        ["the loom  é.\n the the"], trainers.BpeTrainer(vocab_size=20, show_progress=False)
    )
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer", [byte_pairs().backend_tokenizer, sentence_piece()], ids=["byte-level", "prefixed"]
)
@given(parts=st.lists(st.sampled_from(["the", "loom", " ", " ", "\n", "é", "."]), max_size=30))
def test_a_long_text_gets_the_ids_that_it_would_whole(tokenizer, parts):
    text = "".join(parts) * 300
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_encoding, "_CHUNK", 256)
        patch.setattr(fast_encoding, "_BLOCK", 1001)
        parts = list(
            fast_encoding.encode_long(
                tokenizer,
                lambda texts: [np.array(one.ids) for one in tokenizer.encode_batch(texts)],
                np.frombuffer(text.encode(), np.uint8),
            )
        )
    assert np.concatenate(parts).tolist() == tokenizer.encode(text).ids


@pytest.mark.parametrize("pattern", [None, *sorted(fast_encoding._SPLITS)], ids=["gpt2", "llama3", "qwen2"])
@given(
    parts=st.lists(st.sampled_from([*" \t\n\r\xa0\x1c\0'.1é\u0301", " ", "the", "s", "</s>"]), max_size=40)
)
def test_a_text_gets_the_same_ids_word_by_word(pattern, parts):
    """Its merges are learnt from this very text, so a token that could span a cut would."""
    text, tokenizer = "".join(parts), Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else [pre_tokenizers.Digits()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)]
    )
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    assert fast_encoding.ends_tokens_at_spaces(tokenizer) and not fast_encoding.ends_tokens_at_spaces(
        sentence_piece()
    )
    assert [ids.tolist() for ids in fast_encoding.WordCache(tokenizer).encode([text] * 2)] == [
        tokenizer.encode(text).ids
    ] * 2


def test_saved_folders_parquet_and_hub_layouts_give_the_same_rows():
    lines = [f"number {at}" for at in range(12)]
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"Text": lines}),
        Valid=datasets.Dataset.from_dict({"Text": ["held", "out"]}),
    )
    splits.save_to_disk("saved")
    splits["train"].to_parquet("hub/data/train-00000-of-00001.parquet")
    assert (
        stored("saved") == stored("hub/data/*.parquet") == stored({"path": "hub", "split": "train"}) == lines
    )
    assert opened("saved", validation="saved").validation.windows.counts.documents == 2
    assert [stored({"path": "hub", "split": f"train[{part}]"}) for part in (":5", "5:")] == [
        lines[:5],
        lines[5:],
    ]
    Path("cells").mkdir()
    Path("cells/train.csv").write_text("text\n007\nNA\n010\n")
    assert stored({"path": "cells", "split": "train"}) == ["007", "NA", "010"]
    with pytest.raises(InputError, match="no split `dev`, only `train`, `Valid`"):
        opened({"path": "saved", "split": "dev"})
    with pytest.raises(InputError, match="no column `body`, only `Text`"):
        opened("saved", content_field="body")
    for path in ("hub", "saved"):
        stream = {"path": path, "split": "train", "streaming": True, "buffer_size": 5}
        whole = draws(opened(stream, packing=False).feed, 20)
        rows = [draw.micro_batches[0]["labels"].tolist() for draw in whole]
        assert len({str(row) for row in rows[:12]}) == 12
        for stop in (3, 7, 12):
            position = Position(0, stop, json.loads(json.dumps(whole[stop - 1].position.state)))
            again = draws(opened(stream, packing=False).feed, 20 - stop, position)
            assert [draw.micro_batches[0]["labels"].tolist() for draw in again] == rows[stop:]


@pytest.mark.skipif(not (find_spec("jax") and find_spec("mlx")), reason="needs the jax and mlx extras")
def test_a_chat_run_keeps_its_date_and_tokenizer_from_mlx_to_jax_and_into_an_export(monkeypatch):
    Path("dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }} {{ mood }}" + CHATML)
    settings = {
        "chat_template": "dated.jinja",
        "chat_template_kwargs": {"mood": "calm"},
        "validation": "chats.jsonl",
    }

    def run(backend, steps, **more):
        config = config_of(
            chats({"messages": CHAT}, {"messages": CHAT[:3]}), tokenizer="toy", seq_len=96, **settings, **more
        )
        training = config.training.model_copy(update={"max_steps": 2})
        return config, train(
            config.model_copy(update={"backend": backend, "training": training}),
            stop_at=steps,
            progress=False,
        )

    assert config_of("chats.jsonl", tokenizer="toy", **settings).data.chat_date == datetime.date.today()
    run("mlx", 1, chat_date="2001-02-03")
    shutil.move("toy", "gone")
    config, result = run("jax", None)
    assert config.data.chat_date == datetime.date(2001, 2, 3)
    assert describe_data(config, progress=False).samples[0][0][0][0].startswith("2001-02-03 calm<s>")
    assert evaluate(Path("run"), Path("chats.jsonl"), backend="mlx")["loss"] == pytest.approx(
        result.best_metric, rel=1e-5
    )
    assert "".join(generate(Path("run"), "the", max_tokens=9, temperature=1, seed=0, backend="mlx"))
    export(Path("run"), Path("out"), format="hf")
    assert AutoTokenizer.from_pretrained("out").chat_template == Path("dated.jinja").read_text()
    assert (AutoConfig.from_pretrained("out").eos_token_id, AutoConfig.from_pretrained("out").vocab_size) == (
        1,
        len(byte_pairs()),
    )
