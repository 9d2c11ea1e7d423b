"""An export's tokenizer and config open in Transformers, which needs no torch for that."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

transformers = pytest.importorskip("transformers")

from support import FIXTURES
from unified_trainer.jobs.export.export import export


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    export(FIXTURES / "v1" / "run", out, format="hf")
    return out


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@given(st.text())
@example("".join(map(chr, range(0x800))) + " naïve , 字 😀\r\n  <s>")
def test_a_tokens_id_is_its_byte(tokenizer, sample):
    ids = tokenizer(sample).input_ids
    assert ids == list(sample.encode())
    assert tokenizer.decode(ids) == sample


def test_there_are_no_special_tokens(folder, tokenizer):
    config = transformers.AutoConfig.from_pretrained(folder)
    assert (len(tokenizer), tokenizer.all_special_ids) == (256, [])
    assert (config.model_type, config.hidden_size, config.bos_token_id, config.eos_token_id) == (
        "llama",
        8,
        None,
        None,
    )
