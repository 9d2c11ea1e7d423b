"""The Modelfile for Ollama. `tests/slow/test_gguf_tokenizers.py` runs its template in Go."""

import pytest

from tokenizer_kinds import TEMPLATE
from unified_trainer import InputError
from unified_trainer_hf.gguf.modelfile import modelfile

METADATA = {
    "tokenizer.ggml.tokens": ["<s>", "</s>", "<|stop|>", "a"],
    "tokenizer.ggml.token_type": [3, 3, 3, 1],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.ggml.eot_token_id": 2,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": TEMPLATE,
}


def test_it_names_the_file_the_stops_and_the_system_prompt():
    head, _, template = modelfile("tuned.gguf", METADATA, system="Be\nbrief {{ .X }}").partition("TEMPLATE")
    stops = 'PARAMETER stop "</s>"\nPARAMETER stop "<|stop|>"\n'
    assert head.startswith(f'FROM ./tuned.gguf\n{stops}SYSTEM """Be\nbrief {{{{ .X }}}}"""\n')
    assert r'"<|stop|>\n<think>assistant\n"' in template
    assert "<s>" not in template
    assert "<s>" in modelfile("a.gguf", METADATA | {"tokenizer.ggml.add_bos_token": False}, system=None)


def test_an_adapter_follows_its_base():
    assert (
        modelfile("my lora.gguf", {}, system=None, base="qwen3:8b")
        == 'FROM qwen3:8b\nADAPTER "./my lora.gguf"\n'
    )


@pytest.mark.parametrize("system", ['a"""\nFROM other\n', "a\rFROM other", "no\u00a0break"])
def test_a_system_prompt_that_a_modelfile_cannot_quote_goes_into_the_template(system, caplog):
    text = modelfile("a.gguf", METADATA, system=system)
    assert text.count('"""') == 2
    assert [line for line in text.splitlines() if line.startswith(("FROM", "SYSTEM"))] == ["FROM ./a.gguf"]
    literal = text.partition("{{- else -}}")[2].split('"')[1]
    assert literal.encode().decode("unicode_escape") == f"<think>system\n{system}<|stop|>\n<think>user\n"
    assert not caplog.text
    assert "has no SYSTEM" in modelfile("a.gguf", {}, system=system)
    assert "has no SYSTEM" in caplog.text


@pytest.mark.parametrize("name", ["a\nFROM other.gguf", 'a""".gguf'])
def test_a_name_that_would_break_out_is_refused(name):
    with pytest.raises(InputError, match="cannot hold the name"):
        modelfile(name, METADATA, system=None)


@pytest.mark.parametrize(
    "content",
    [
        "message.content | upper",
        "message.content | e",
        "message.content }}{{ loop.index",
        "raise_exception('no')",
    ],
)
def test_a_template_that_go_would_not_equal_is_left_out_aloud(content, caplog):
    other = {"tokenizer.chat_template": TEMPLATE.replace("message.content", content)}
    assert (
        modelfile("a.gguf", METADATA | other, system=None)
        .splitlines()[-1]
        .startswith("# This file has no TEMPLATE")
    )
    assert "has no TEMPLATE" in caplog.text
