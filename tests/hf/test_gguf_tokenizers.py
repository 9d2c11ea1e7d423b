"""Tokenizers on their way into a GGUF file and back. `tests/llama_cpp` asks llama.cpp about them."""

import json
from importlib.util import find_spec
from pathlib import Path

import gguf
import pytest
from gguf import TokenType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from documents import write_jsonl
from gguf_writing import write_gguf
from tokenizer_kinds import (
    ADDED,
    KINDS,
    MARKS,
    O200K,
    SPECIAL,
    TEMPLATE,
    by,
    byte_level,
    files_of,
    in_transformers,
    sentencepiece,
    untidy,
)
from unified_trainer import InputError, load_config, train
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.jobs.export.export import export
from unified_trainer_hf.gguf.tokenizer_reading import tokenizer_files
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata
from unified_trainer_hf.tokenizer import from_files

SIZE = 1300
KEY = "tokenizer.ggml."


@pytest.fixture(scope="module")
def files():
    return files_of(KINDS["qwen2"](), template={"default": TEMPLATE, "tool_use": "tools"})


@pytest.fixture(scope="module")
def metadata(files):
    return tokenizer_metadata(files, SIZE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_that_is_read_back_has_the_same_ids_and_texts(kind, tmp_path):
    files = files_of(KINDS[kind]())
    metadata = tokenizer_metadata(files, SIZE)
    models = {"llama2": "llama", "gemma3": "llama", "gemma4": "gemma4"}
    assert metadata[KEY + ("model" if kind in models else "pre")] == models.get(kind, kind)
    original, back = (
        in_transformers(files, tmp_path),
        in_transformers(tokenizer_files(metadata), tmp_path / "b"),
    )
    text = untidy(3, *SPECIAL, *ADDED, *MARKS, "e\u0301")
    assert back.encode(text) == original.encode(text)
    assert back.get_vocab() == original.get_vocab()
    assert (back.special_tokens_map, back.chat_template) == (original.special_tokens_map, TEMPLATE)
    assert back.decode(original.encode(plain := untidy(4)), skip_special_tokens=True) == plain


def test_the_file_has_the_types_that_llama_cpp_reads(metadata, tmp_path):
    fields = gguf.GGUFReader(write_gguf(tmp_path / "model.gguf", metadata)).fields
    types = {name.removeprefix(KEY): field.types[-1].name for name, field in fields.items()}
    assert (types["token_type"], types["eos_token_id"], types["add_bos_token"]) == ("INT32", "UINT32", "BOOL")
    kinds = dict(zip(fields[KEY + "tokens"].contents(), fields[KEY + "token_type"].contents(), strict=True))
    found = [kinds[token] for token in ("a", "<|stop|>", "Müller", f"[PAD{SIZE - 1}]")]
    assert found == [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]
    assert fields["tokenizer.chat_templates"].contents() == ["tool_use"]
    assert tokenizer_files(metadata)["additional_chat_templates/tool_use.jinja"] == b"tools"


def test_only_added_tokens_may_lie_beyond_the_embedding(files, metadata):
    size = metadata[KEY + "tokens"].index(ADDED[0])
    assert tokenizer_metadata(files, size)[KEY + "tokens"] == metadata[KEY + "tokens"][:size]
    with pytest.raises(InputError, match="more ids than the model's 300"):
        tokenizer_metadata(files, 300)


ESCAPED = normalizers.Replace(" ", "▁")
UNLIKE_LLAMA_CPP = {
    "is a WordPiece": lambda: Tokenizer(models.WordPiece({"[UNK]": 0})),
    "splits text by `x": lambda: byte_level(by("x+")),
    "does not split text": byte_level,
    "normalizes text with `Lowercase`": lambda: byte_level(
        use_regex=True, normalizer=normalizers.Lowercase()
    ),
    "Punctuation": lambda: byte_level(pre_tokenizers.Punctuation(), use_regex=True),
    "Metaspace": lambda: sentencepiece(splitter=pre_tokenizers.Metaspace(split=True)),
    "does not fall back to bytes": lambda: sentencepiece(ESCAPED, byte_fallback=False),
    "other merges": lambda: sentencepiece(splitter=pre_tokenizers.Metaspace(split=False), every_merge=False),
}


@pytest.mark.parametrize("reason", UNLIKE_LLAMA_CPP)
def test_what_llama_cpp_cannot_reproduce_is_refused_by_name(reason):
    with pytest.raises(InputError, match=f"llama.cpp cannot reproduce .*{reason}"):
        tokenizer_metadata(files_of(UNLIKE_LLAMA_CPP[reason]()), SIZE)


def test_small_differences_from_llama_cpp_are_named(caplog):
    tokenizer_metadata(files_of(byte_level(by(O200K), whole_words=True), strips=["<|stop|>"]), SIZE)
    for words in ("`ignore_merges`", "`warp`", "combining mark", "white space around `<|stop|>`"):
        assert words in caplog.text


def test_a_model_without_a_tokenizer_or_with_too_many_stops_is_refused(files):
    with pytest.raises(InputError, match="needs a tokenizer"):
        tokenizer_metadata({"config.json": b"{}"}, 257)
    with pytest.raises(InputError, match="at most 5 tokens"):
        tokenizer_metadata(files | {"generation_config.json": b'{"eos_token_id": [1, 2, 3, 4, 5, 6]}'}, SIZE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "t5"}, "is a `t5`"),
        ({"pre": "jais"}, "splits text as `jais`"),
        ({"tokens": [1, 2]}, "wrong type"),
        ({"tokens": ["a", "a"]}, "twice"),
        ({"token_type": [1]}, "has 1 items for 1,300 tokens"),
        ({"merges": ["z z"]}, "makes no token"),
        ({"eos_token_id": "a"}, "must be a number"),
        ({"model": "llama", "tokens": ["a" * 100_000]}, "more than 1,024 characters"),
    ],
)
def test_a_damaged_or_unknown_tokenizer_is_refused(change, message, metadata):
    with pytest.raises(InputError, match=message):
        tokenizer_files(metadata | {KEY + key: value for key, value in change.items()})


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_no_value_of_a_wrong_type_ends_in_a_traceback(kind, metadata):
    sound = metadata | {KEY + "model": kind, KEY + "scores": [0.0] * SIZE}
    for key in [*sound, "general.name"]:
        for value in ("", "a", -1, 2**40, 0.5, True, [], ["a"], [1], [0.5]):
            try:
                files = tokenizer_files(sound | {key: value})
            except InputError:
                continue
            assert Tokenizer.from_str(files["tokenizer.json"].decode()).get_vocab_size()


def test_an_end_of_turn_that_an_old_file_calls_plain_text_stays_whole(metadata, tmp_path):
    tokens = [token.replace("<|stop|>", "<|im_end|>") for token in metadata[KEY + "tokens"]]
    old = {KEY + "tokens": tokens, KEY + "token_type": [1] * SIZE, "tokenizer.chat_template": "a<|im_end|>"}
    tokenizer = in_transformers(tokenizer_files(metadata | old), tmp_path)
    assert tokenizer.tokenize("a<|im_end|>") == ["a", "<|im_end|>"]


def test_the_tokenizer_in_use_counts_where_the_models_type_would_choose_another():
    files = files_of(KINDS["smollm"]())
    with_config = files | {"config.json": b'{"model_type": "qwen2"}'}
    assert tokenizer_metadata(with_config, SIZE, from_files(files))[KEY + "pre"] == "smollm"


def test_a_file_without_a_tokenizer_gives_none(tmp_path):
    assert tokenizer_files({}) == tokenizer_files({KEY + "model": "no_vocab"}) == {}
    with pytest.raises(InputError, match="holds no tokenizer"):
        load_tokenizer(str(write_gguf(tmp_path / "bare.gguf")))
    with pytest.raises(InputError, match=r"models/missing\.gguf does not exist"):
        load_tokenizer("models/missing.gguf")


@pytest.mark.skipif(not find_spec("mlx"), reason="needs the mlx extra")
def test_a_run_takes_its_tokenizer_from_a_file_and_keeps_a_copy(files, metadata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = [{"role": "user", "content": "the loom 1234"}, {"role": "assistant", "content": "Weaves"}]
    write_jsonl(Path("chats.jsonl"), [{"messages": chat}])
    settings = {
        "backend": "mlx",
        "output_dir": "run",
        "model": {"layers": 1, "width": 16, "heads": 2, "context_length": 64},
        "data": {"train": "chats.jsonl", "tokenizer": "base.gguf"},
        "optimizer": {"warmup_steps": 0},
        "training": {"max_steps": 2, "batch_size": 1, "jit_compile": False},
    }
    Path("run.yaml").write_text(json.dumps(settings))
    base = write_gguf(Path("base.gguf"), metadata)
    train(load_config("run.yaml"), stop_at=1, progress=False)
    base.unlink()
    train(load_config("run.yaml"), progress=False)
    export(Path("run"), Path("out"), format="hf")
    exported, original = in_transformers({}, Path("out")), in_transformers(files, Path("original"))
    assert exported.apply_chat_template(chat) == original.apply_chat_template(chat)
