"""World models: the `rwkv` package's ids, and a small random checkpoint through every command."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

from unified_trainer.data.tokenizing import rwkv_world

rwkv = pytest.importorskip("rwkv", reason="needs the rwkv extra")

from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from support import cli, lively_weights
from unified_trainer import InputError, load_config, train
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.generate import generate
from unified_trainer.models import RWKV7Config
from unified_trainer_torch.rwkv import RWKV7

SAMPLE = "Naïve 世界, hello 😀!\n\n\tdef f(x):  return x" + " " * 300 + "-" * 200


@pytest.fixture(scope="module")
def theirs():
    return TRIE_TOKENIZER(str(Path(rwkv.__file__).with_name("rwkv_vocab_v20230424.txt")))


def save_world_model(path, likeliest=()):
    weights = lively_weights(RWKV7Config(layers=1, width=32, head_size=32, vocab_size=65536))
    for rank, token in enumerate(likeliest):
        weights["ln_out.bias"][0], weights["head.weight"][token, 0] = 10, 100 - 10 * rank
    torch.save({name: torch.from_numpy(x).bfloat16() for name, x in weights.items()}, path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_world_model(tmp_path_factory.mktemp("world") / "world.pth")


def encode(data):
    return [
        token for part in load_tokenizer("rwkv_world").encode(np.frombuffer(data, np.uint8)) for token in part
    ]


@given(st.binary() | st.text().map(str.encode))
@example(SAMPLE.encode())
def test_the_ids_are_the_packages(theirs, data):
    assert encode(data) == theirs.encodeBytes(data)


def test_every_piece_is_the_packages(theirs):
    assert list(load_tokenizer("rwkv_world").pieces[1:]) == [theirs.idx2token[id] for id in range(1, 65530)]


def test_a_piece_may_span_two_blocks(theirs, monkeypatch):
    monkeypatch.setattr(rwkv_world, "_BLOCK_BYTES", 7)
    assert encode(SAMPLE.encode()) == theirs.encode(SAMPLE)


def test_a_document_ends_with_0(runs, theirs):
    config = runs.config("run", "model.type=rwkv7", "data.tokenizer=rwkv_world")
    assert config.model.vocab_size == 65536
    assert open_data(config).feed.windows.tokens.tolist() == [*theirs.encode(runs.text.read_text()), 0]


def test_eval_counts_tokens_and_bytes(model, theirs, tmp_path):
    (tmp_path / "text.txt").write_text(SAMPLE, encoding="utf-8")
    done = cli("eval", model, "--data", tmp_path / "text.txt", "--json", "--backend=torch")
    ids = torch.tensor([*theirs.encode(SAMPLE), 0])
    nats = F.cross_entropy(RWKV7.from_file(model)(ids[None, :-1])[0], ids[1:], reduction="sum").item()
    size = len(SAMPLE.encode()) - len(theirs.idx2token[ids[0].item()])
    found = json.loads(done.stdout)
    assert (found["tokens"], found["loss"]) == (len(ids) - 1, pytest.approx(nats / (len(ids) - 1), rel=1e-5))
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_generation_is_greedy_decoding_of_the_whole_model(model, theirs):
    ids, reference = theirs.encode("Hello world"), RWKV7.from_file(model)
    for _ in range(6):
        ids.append(reference(torch.tensor([ids]))[0, -1, :65530].argmax().item())
    text = "".join(generate(model, "Hello world", max_tokens=6, temperature=0, backend="torch"))
    assert "Hello world" + text == theirs.decodeBytes(ids).decode(errors="replace")


@pytest.mark.parametrize(("likeliest", "text"), [((0,), ""), ((65535, 66), "AAA")], ids=["end", "unused-id"])
def test_generation_ends_at_0_and_skips_ids_without_text(tmp_path, likeliest, text):
    path = save_world_model(tmp_path / "world.pth", likeliest)
    assert "".join(generate(path, "", max_tokens=3, temperature=0, backend="torch")) == text


def test_a_checkpoint_fine_tunes_and_then_needs_neither_the_file_nor_the_package(
    model, text, tmp_path, monkeypatch
):
    base = shutil.copy(model, tmp_path / "base.pth")
    settings = {"output_dir": str(tmp_path / "run"), "backend": "torch", "model": {"pretrained": str(base)}}
    settings |= {"data": {"train": str(text), "seq_len": 16}, "training": {"max_steps": 8, "batch_size": 2}}
    settings |= {"optimizer": {"learning_rate": 0.02, "warmup_steps": 0}}
    (path := tmp_path / "tune.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"`data\.tokenizer` is missing.*rwkv_world"):
        load_config(path)
    train(load_config(path, "data.tokenizer=rwkv_world"), stop_at=4, progress=False)
    before = evaluate(model, text, seq_len=16, backend="torch")["loss"]
    Path(base).unlink()
    monkeypatch.setattr(rwkv_world, "find_spec", lambda name: None)
    result = train(load_config(path, "data.tokenizer=rwkv_world"), progress=False)
    assert evaluate(result.checkpoint, text)["loss"] < before - 2
    with pytest.raises(InputError, match=r"pip install .*\[rwkv\]"):
        evaluate(model, text)
