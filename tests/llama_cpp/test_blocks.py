"""Files that llama.cpp's own programs wrote, read here and by the `gguf` package."""

import subprocess

import gguf
import numpy as np
import pytest

from gguf_writing import write_tiny_llama
from unified_trainer.models.packed import dense
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata

TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return write_tiny_llama(
        tmp_path_factory.mktemp("exact") / "f32.gguf", tokenizer_metadata({}, 256), width=256
    )


def assert_same_tensors(ours, file):
    theirs = gguf.GGUFReader(file).tensors
    assert ours.keys() == {tensor.name for tensor in theirs}
    for tensor in theirs:
        expected = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(dense(ours[tensor.name].read()).astype(np.float32), expected), tensor.name


@pytest.mark.parametrize("kind", [*TYPES, "MXFP4", "F16", "BF16"])
def test_each_type_gives_exactly_the_same_weights(kind, exact, tmp_path):
    file = tmp_path / "model.gguf"
    flags, mixture = (["--token-embedding-type", "mxfp4"], "Q8_0") if kind == "MXFP4" else (["--pure"], kind)
    subprocess.run(["llama-quantize", *flags, exact, file, mixture, "1"], check=True, capture_output=True)
    tensors = GgufFile.open(file).tensors
    assert kind in {tensor.type.name for tensor in tensors.values()}
    assert_same_tensors(tensors, file)


def test_a_file_that_llama_cpp_split_is_read_whole(exact, tmp_path):
    command = ["llama-gguf-split", "--split-max-tensors", "4", exact, tmp_path / "model"]
    subprocess.run(command, check=True, capture_output=True)
    assert_same_tensors(GgufFile.open(tmp_path / "model-00001-of-00003.gguf").tensors, exact)
