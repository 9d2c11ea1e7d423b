"""Stored runs on quantized bases go on. Each knows its base by a fingerprint of the repacked matrices."""

import json
import shutil

import pytest

from support import FIXTURES
from unified_trainer import load_config, train
from unified_trainer.loggers.files import read_rows
from unified_trainer.model_io.saved_model import fingerprint_of
from unified_trainer_hf.gguf.container import GgufFile

FOLDER = FIXTURES / "qlora-v2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_a_paused_run_goes_on(name, tmp_path, monkeypatch):
    pytest.importorskip("mlx")
    monkeypatch.chdir(copy := shutil.copytree(FOLDER, tmp_path / "copy"))
    train(load_config(f"runs/{name}"), progress=False)
    losses = [row["loss"] for row in read_rows(copy / "runs" / name)]
    assert losses == pytest.approx(EXPECTED["losses"][name], abs=1e-5)


def test_each_type_of_gguf_is_repacked_as_it_was():
    tensors = GgufFile.open(FOLDER / "blocks.gguf").tensors
    assert fingerprint_of((name, tensor.read()) for name, tensor in tensors.items()) == EXPECTED["blocks"]
