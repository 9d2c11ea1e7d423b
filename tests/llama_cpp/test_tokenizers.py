"""What llama.cpp's programs make of our tokenizers, against what Transformers makes of the same files."""

import json
import re

import pytest
from tokenizers import pre_tokenizers

from gguf_writing import write_gguf, write_tiny_llama
from tokenizer_kinds import (
    ADDED,
    KINDS,
    MARKS,
    SPECIAL,
    TEMPLATE,
    files_of,
    in_transformers,
    like_llama2,
    sentencepiece,
    untidy,
)
from unified_trainer.data.chats.jinja import with_prompt
from unified_trainer_hf.consumers import llama_cpp
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.tokenizer_kinds import SPLITTINGS
from unified_trainer_hf.gguf.tokenizer_reading import tokenizer_files
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata

SIZE = 1300
CHAT = [
    {"role": "user", "content": "the loom"},
    {"role": "assistant", "content": "22 café"},
    {"role": "user", "content": "it's"},
]


def read_back(file, folder):
    return in_transformers(tokenizer_files(GgufFile.open(file).metadata), folder / "back")


def text_for(kind):
    """For two kinds llama.cpp knows neither combining marks nor case beyond ASCII, and the export says so."""
    if kind in ("gpt-4o", "tekken"):
        return re.sub(r"(?<=[éßь机])(?=[A-Z])", " ", untidy(1, *SPECIAL, *ADDED))
    return untidy(1, *SPECIAL, *ADDED, *MARKS)


def ids_of_chat(tokenizer, **variables):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **variables)["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_same_ids_and_so_does_the_tokenizer_that_is_read_back(kind, tmp_path):
    files = files_of(KINDS[kind](), adds_bos=kind not in ("gpt-2", "qwen2", "tekken"))
    file = write_gguf(tmp_path / "model.gguf", tokenizer_metadata(files, SIZE))
    text = text_for(kind)
    expected = in_transformers(files, tmp_path).encode(text)
    assert llama_cpp.tokenize(file, text) == expected
    assert read_back(file, tmp_path).encode(text) == expected


@pytest.mark.parametrize("splitting", SPLITTINGS, ids=lambda splitting: splitting.names[0])
def test_each_name_of_a_kind_is_read_as_llama_cpp_reads_it(splitting, tmp_path):
    metadata = tokenizer_metadata(files_of(KINDS[splitting.names[0]]()), SIZE)
    del metadata["tokenizer.ggml.add_bos_token"]
    text = text_for(splitting.names[0])
    for name in splitting.names:
        file = write_gguf(tmp_path / f"{name}.gguf", metadata | {"tokenizer.ggml.pre": name})
        assert read_back(file, tmp_path).encode(text) == llama_cpp.tokenize(file, text), name


def test_the_text_tells_all_kinds_apart():
    ids = {tuple(make().encode(untidy(1, *MARKS)).ids) for make in KINDS.values()}
    assert len(ids) == len(KINDS)


def test_the_byte_tokenizer_gives_bytes_and_stops_at_none_that_a_text_has(tmp_path):
    file, text = (
        write_gguf(tmp_path / "model.gguf", tokenizer_metadata({}, 256)),
        untidy(2, "ÿ", "\v", "<no>"),
    )
    assert llama_cpp.tokenize(file, text) == list(text.encode()) == read_back(file, tmp_path).encode(text)
    assert llama_cpp.stop_ids(file) == {255}


@pytest.mark.parametrize(
    ("more", "stops", "expected"),
    [
        ("<a> <b> <c> <d> <|im_end|>", "<|im_end|> <a> <b> <c> <d>", "</s> <|im_end|> <a> <b> <c> <d>"),
        (
            "<|endoftext|> <|fim_pad|> <|file_sep|>",
            "<think>",
            "</s> <think> <|endoftext|> <|fim_pad|> <|file_sep|>",
        ),
        ("<|end|> <|return|> <|call|>", "<|return|>", "</s> <|return|> <|call|>"),
    ],
)
def test_llama_cpp_stops_at_the_runs_stop_tokens_and_reading_finds_the_same(more, stops, expected, tmp_path):
    backend = KINDS["gpt-2"]()
    files = files_of(backend, special=[*SPECIAL, *more.split()])
    settings = json.dumps({"eos_token_id": list(map(backend.token_to_id, stops.split()))}).encode()
    metadata = tokenizer_metadata(files | {"generation_config.json": settings}, SIZE)
    stopping = llama_cpp.stop_ids(write_gguf(tmp_path / "model.gguf", metadata))
    assert stopping == set(map(backend.token_to_id, expected.split()))
    assert stopping == set(json.loads(tokenizer_files(metadata)["generation_config.json"])["eos_token_id"])


@pytest.mark.parametrize("strips", [(), ("</s>", "<|stop|>", *ADDED)], ids=["plain", "as Phi-3"])
@pytest.mark.parametrize("name", ["tuned", "my-Phi-3"])
def test_white_space_after_tokens_is_dropped_as_by_the_tokenizer_whatever_the_name(strips, name, tmp_path):
    files = files_of(like_llama2(), special=[*SPECIAL, "<|endoftext|>"], strips=strips)
    file = write_gguf(tmp_path / "model.gguf", tokenizer_metadata(files, SIZE), name=name)
    text = "<s> the<|stop|>\n loom</s>\n<think>  22<|endoftext|>\n"
    expected = in_transformers(files, tmp_path).encode(text)
    assert llama_cpp.tokenize(file, text) == expected == read_back(file, tmp_path).encode(text)


@pytest.mark.parametrize(
    ("make", "template", "warning"),
    [
        (KINDS["llama-bpe"], TEMPLATE, ""),
        (KINDS["llama-bpe"], TEMPLATE.removeprefix("{{ bos_token }}"), "start a plain prompt with BOS"),
        (like_llama2, TEMPLATE, ""),
        (
            lambda: sentencepiece(splitter=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
            TEMPLATE,
            "start a plain prompt with a space",
        ),
    ],
    ids=["BOS in both", "BOS in plain text only", "a space in both", "a space in plain text only"],
)
def test_a_chat_gets_the_ids_of_training(make, template, warning, tmp_path, caplog):
    files = files_of(make(), template=template)
    file = write_tiny_llama(tmp_path / "model.gguf", tokenizer_metadata(files, SIZE))
    assert llama_cpp.chat_ids(file, CHAT) == ids_of_chat(in_transformers(files, tmp_path))
    assert warning in caplog.text if warning else not caplog.text


def test_the_prompt_that_training_showed_replaces_one_beyond_ascii(tmp_path):
    def asking(prompt):
        return TEMPLATE + "{% if add_generation_prompt %}" + prompt + "{% endif %}"

    files = files_of(KINDS["qwen2"](), template=with_prompt(asking("◁think▷"), "◁think▷", "so"))
    file = write_tiny_llama(tmp_path / "model.gguf", tokenizer_metadata(files, SIZE))
    tokenizer = in_transformers(files, tmp_path)
    expected = ids_of_chat(tokenizer, chat_template=asking("so"))
    assert llama_cpp.chat_ids(file, CHAT) == ids_of_chat(tokenizer) == expected


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": False}])
def test_the_runs_variables_and_date_hold_in_llama_cpp(thinking, tmp_path):
    start = (
        "{{ bos_token }}{{ strftime_now('%d %b %Y年') }}{{ unk_token }}{{ who.names[1] }}{{ who.age + 1 }}"
        "{% if 0 < tiny and tiny < 0.001 %}tiny{% endif %}"
        "{% if who.pet is none %}no pet{% endif %}{% if enable_thinking %}think{% endif %}"
        "{% if date_string is not defined %}{% set date_string = 'then' %}{% endif %}{{ date_string }}"
    )
    variables = {"who": {"names": ["a", 'é "b" \\ %}\n{{ c }}'], "age": 3, "pet": None}, **thinking}
    variables["tiny"] = 1e-5
    prompting = {"chat_date": "2021-03-04", "chat_template_kwargs": variables}
    files = files_of(KINDS["qwen2"](), template=start + TEMPLATE, prompting=prompting)
    file = write_tiny_llama(tmp_path / "model.gguf", tokenizer_metadata(files, SIZE))
    tokenizer = in_transformers(files, tmp_path)
    tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%d %b %Y年')", "'04 Mar 2021年'")
    expected = ids_of_chat(tokenizer, **variables)
    assert llama_cpp.chat_ids(file, CHAT) == expected
    back = read_back(file, tmp_path)
    assert ids_of_chat(back) == expected
    assert ids_of_chat(back, enable_thinking=True) == ids_of_chat(
        tokenizer, **variables | {"enable_thinking": True}
    )
