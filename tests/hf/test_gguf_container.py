"""Reading GGUF files: exact weights from sound ones, and a quick refusal of any other."""

import os
import random
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from gguf_writing import write_gguf
from unified_trainer import InputError
from unified_trainer.models.packed import Packed
from unified_trainer_hf.gguf import container
from unified_trainer_hf.gguf.container import GgufFile

SCALES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()},
}
"""Where the blocks of each type have numbers in fp16."""
METADATA = {"count": 7, "eps": 1e-5, "flag": True, "words": ["a", "é\n", ""], "scores": [0.5, -2.0]}


def random_rows(kind, shape, seed=0):
    """Every bit is random, but that the scales stay below 512. Subnormal ones are among them."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    for start in SCALES.get(kind.name, ()):
        blocks[..., start + 1] &= 0xDF
    if kind == Type.MXFP4:
        blocks[..., 0] %= 250
    return blocks.reshape(*shape[:-1], -1), kind


@pytest.fixture
def sound(tmp_path):
    tensors = {"norm": np.arange(8, dtype=np.float32), "left": random_rows(Type.Q8_0, (3, 32))}
    return write_gguf(tmp_path / "model.gguf", METADATA, tensors | {"last": random_rows(Type.Q4_0, (8, 64))})


def read_all(path):
    return [tensor.read() for tensor in GgufFile.open(path).tensors.values()]


@pytest.mark.parametrize("name", SCALES)
def test_random_blocks_give_exactly_the_weights_of_the_gguf_package(name, tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_CHUNK_WEIGHTS", 5 * 768)
    shapes = {"experts": (3, 41, 768), "vector": (256,)}
    rows = {key: random_rows(Type[name], shape) for key, shape in shapes.items()}
    experts, vector = GgufFile.open(write_gguf(tmp_path / "model.gguf", tensors=rows)).tensors.values()
    packed = experts.read()
    assert (experts.shape, experts.dtype, experts.format) == (shapes["experts"], "float32", packed.format)
    assert packed.format.fits(768)
    assert np.array_equal(packed.decoded(), gguf.quants.dequantize(*rows["experts"]))
    assert vector.format is None
    assert np.array_equal(vector.read(), gguf.quants.dequantize(*rows["vector"]))


def test_dense_tensors_and_metadata_come_back_as_they_were(tmp_path):
    values = np.random.default_rng(0).standard_normal((3, 5))
    arrays = {np.dtype(kind).name: values.astype(kind) for kind in ("f4", "f2", ml_dtypes.bfloat16)}
    stored = arrays | {"bfloat16": (arrays["bfloat16"].view(np.uint8), Type.BF16)}
    file = GgufFile.open(write_gguf(tmp_path / "model.gguf", METADATA, stored))
    assert file.metadata == {"general.architecture": "llama", "general.name": "toy", **METADATA}
    for name, tensor in file.tensors.items():
        assert (tensor.dtype, tensor.format, tensor.read().dtype) == (name, None, name)
        assert np.array_equal(tensor.read(), arrays[name])


def test_another_type_is_refused_by_name_once_it_is_needed(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", tensors={"up": random_rows(Type.IQ2_XS, (2, 256))})
    tensor = GgufFile.open(file).tensors["up"]
    for use in (lambda: tensor.format, tensor.read):
        with pytest.raises(InputError, match="tensor `up`: the type IQ2_XS is not supported"):
            use()


def test_a_scale_whose_bias_fp16_cannot_hold_is_refused(tmp_path):
    rows = gguf.quants.quantize(np.full((1, 32), 70_000, np.float32), Type.Q8_0)
    with pytest.raises(InputError, match="a scale is larger than any model's"):
        read_all(write_gguf(tmp_path / "model.gguf", tensors={"up": (rows, Type.Q8_0)}))


def put(after, skip, code, value):
    """Return a change that writes a value so many bytes after a name."""

    def change(data):
        start, new = data.index(after) + len(after) + skip, struct.pack(code, value)
        return data[:start] + new + data[start + len(new) :]

    return change


DAMAGE = {
    "is no GGUF file": lambda data: b"<!DOCTYPE html>",
    "starts with b''": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "version 1 of GGUF": put(b"GGUF", 0, "<I", 1),
    "big-endian": put(b"GGUF", 0, ">I", 3),
    "claims 1,000,000,000 tensors": put(b"GGUF", 4, "<Q", 10**9),
    "claims 1,000,000,000 keys": put(b"GGUF", 12, "<Q", 10**9),
    "the name of a key is longer": put(b"GGUF", 20, "<Q", 2**63),
    "'general.name' is longer": put(b"general.name", 4, "<Q", 2**32),
    "'words' claims 1,000,000,000 items": put(b"words", 8, "<Q", 10**9),
    "'scores' is longer": put(b"scores", 8, "<Q", 4_000_000),
    "'words' has lists within a list": put(b"words", 4, "<I", 9),
    "'count' has the unknown type 77": put(b"count", 0, "<I", 77),
    "'words' has text that is not UTF-8": lambda data: data.replace("é\n".encode(), b"\xff\xff\n"),
    "the key 'count' twice": lambda data: data.replace(b"words", b"count"),
    "the tensor 'left' twice": lambda data: data.replace(b"last", b"left"),
    "'norm' claims 5 axes": put(b"norm", 0, "<I", 5),
    "'norm' has the unknown type 200": put(b"norm", 12, "<I", 200),
    "which F32 cannot have": put(b"norm", 4, "<Q", 0),
    "which Q8_0 cannot have": put(b"left", 4, "<Q", 33),
    "'last' ends at byte": put(b"last", 12, "<Q", 2**62),
    "'left' overlaps": put(b"left", 24, "<Q", 0),
    "'last' overlaps the one before it, or leaves a gap": put(b"last", 24, "<Q", 2**40),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_nothing_large_is_made(message, sound):
    sound.write_bytes(DAMAGE[message](sound.read_bytes()))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            GgufFile.open(sound)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere_is_refused(sound):
    for size in reversed(range(sound.stat().st_size)):
        os.truncate(sound, size)
        with pytest.raises(InputError, match=r"cut short|no GGUF file"):
            GgufFile.open(sound)


def test_a_header_with_random_changes_is_read_or_refused(sound):
    data, draw, refused = sound.read_bytes(), random.Random(0), 0
    end_of_header = GgufFile.open(sound).tensors["norm"].start
    for number in range(1500):
        changed = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            changed[draw.randrange(end_of_header)] = draw.choice([0, 1, 8, 9, 255, draw.randrange(256)])
        (file := sound.with_name(f"{number}.gguf")).write_bytes(changed)
        try:
            assert all(isinstance(tensor, np.ndarray | Packed) for tensor in read_all(file))
        except InputError:
            refused += 1
    assert 1000 < refused < 1500


def test_a_file_that_is_replaced_is_not_read_by_its_old_header(sound):
    old = GgufFile.open(sound)
    write_gguf(sound, tensors={"norm": np.ones(800, np.float32)})
    with pytest.raises(InputError, match="changed while it was in use"):
        old.tensors["norm"].read()
    assert GgufFile.open(sound).tensors["norm"].shape == (800,)


def test_a_split_file_is_named_by_its_first_part_and_needs_all_of_its_own(tmp_path):
    tensors = {str(number): np.full(8, number, np.float32) for number in range(5)}
    write_gguf(tmp_path / "model.gguf", METADATA, tensors, split_max_tensors=2)
    first, second, third = (tmp_path / f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3))
    assert np.array_equal(read_all(first), list(tensors.values()))
    assert GgufFile.open(first).metadata.items() >= METADATA.items()
    with pytest.raises(InputError, match=f"Name the first, {first.name}"):
        GgufFile.open(second)
    second.replace(third)
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        GgufFile.open(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(InputError, match="is not part 3 of"):
        GgufFile.open(first)
    with pytest.raises(InputError, match="is one of 3 parts, which are found by names"):
        GgufFile.open(first.rename(tmp_path / "renamed.gguf"))
