"""`export --verify` in llama.cpp: no type fails a right file, and none hides a wrong one."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from bases import FineTunes, our_logits, save_published
from gguf_models import edited, save_model, to_gguf
from llama_cpp_logits import llama_cpp_logits
from support import snapshot
from toy_tokenizer import CHATML
from unified_trainer.jobs.export.export import export
from unified_trainer_hf.consumers import llama_cpp
from verified import LORA, RIGHT, WRONG, verified

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
"""A K-quant's blocks are so wide."""


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    tunes = FineTunes(tmp_path_factory.mktemp("verify"), text, "torch")
    base = save_published("llama", tunes.folder / "base", **SIZES)
    tunes.train("run", f"model.pretrained={base}", LORA, "data.validation_fraction=0.2")
    return tunes.folder / "run"


def plant(file, fault):
    """Change a few bytes of the header."""
    old, new = {
        "template": (
            CHATML.encode(),
            CHATML.replace("{{ message.content }}", "{{message.content}}  ").encode(),
        ),
        "rotary base": (
            b"freq_base\6\0\0\0" + np.float32(100).tobytes(),
            b"freq_base\6\0\0\0" + np.float32(110).tobytes(),
        ),
        "stop token": (b"eos_token_id\4\0\0\0\1", b"eos_token_id\4\0\0\0\3"),
    }[fault]
    assert len(old) == len(new) and old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize("dtype", ["auto", "F16", "bf16", "q8_0", "q4_0", "Q4_K_M"])
def test_a_right_file_passes_in_each_type(run, tmp_path, dtype):
    report = verified(run, tmp_path / "model.gguf", dtype=dtype)
    assert report.error is None, report.text
    assert report.row("llama.cpp") == RIGHT
    assert bool(re.search(r"the loss on \d+ held-out tokens", report.text)) == (dtype != "auto")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "model.gguf"]


@pytest.mark.parametrize("fault", WRONG)
def test_a_planted_fault_is_caught_despite_the_noise_of_4_bits(run, tmp_path, fault):
    export(run, file := tmp_path / "model.gguf", dtype="q4_0")
    plant(file, fault)
    before, report = snapshot(tmp_path), verified(run, file)
    assert report.row("llama.cpp") == WRONG[fault]
    assert report.error.endswith("in llama.cpp.") and snapshot(tmp_path) == before


def test_a_model_of_bytes_must_not_stop_at_a_letter(tmp_path):
    file = to_gguf(model := save_model("llama", tmp_path / "model"))
    assert verified(model, file).row("llama.cpp") == RIGHT
    wrong = edited(file, tmp_path / "wrong.gguf", {"tokenizer.ggml.eos_token_id": ord("e")})
    assert verified(model, wrong).row("llama.cpp") == WRONG["stop token"]


@pytest.mark.parametrize("dtype", ["bf16", "q8_0", "q4_0"])
def test_rounding_does_not_hide_that_the_adapter_is_missing(run, tmp_path, dtype):
    export(run.parent / "base", file := tmp_path / "model.gguf", dtype=dtype)
    assert re.search(f"differs by more than {dtype} explains", verified(run, file).error or "")


def test_a_build_without_a_blas_is_held_to_the_same_limit(run, tmp_path, monkeypatch):
    """Batches of under 32 tokens go to llama.cpp's own products, which round their inputs to 8 bits."""
    monkeypatch.setattr(llama_cpp, "_EXACT", (*llama_cpp._EXACT, "--ubatch-size", "16"))
    report = verified(run, file := tmp_path / "model.gguf", dtype="q8_0")
    assert report.error is None and "(limit 0.002)" in report.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    report = verified(run, file)
    assert report.error is None and "(limit 0.3)" in report.text and "no room for a copy" in report.text


def test_an_adapter_is_verified_on_its_base(run, tunes, tmp_path):
    report = verified(run, file := tmp_path / "a, b" / "adapter.gguf", adapter=True)
    assert (report.error, report.row("llama.cpp")) == (None, RIGHT)
    export(run.parent / "base", base := tmp_path / "base.gguf", dtype="q4_0")
    tunes.train("other", f"model.pretrained={base}", LORA)
    assert verified(tmp_path / "other", tmp_path / "other.gguf", adapter=True, dtype="f16").error is None
    assert verified(tmp_path / "other", file).row("llama.cpp") == ["same", "DIFFER", "same"]


def test_any_ids_get_our_logits(run, tmp_path):
    export(run, file := tmp_path / "model.gguf")
    ids = [0, 1, 319, 7, 7, 200, 1]
    np.testing.assert_allclose(
        llama_cpp_logits(file, ids), our_logits(run, ids=np.int32([ids]))[0], atol=1e-3
    )
