import io
import math
import os
import platform
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from golden import EXPECTED, TOKENS, WEIGHTS_FILE
from kernel_paths import needs_compiler
from support import FIXTURES, cli, flip_a_byte, lively_weights
from unified_trainer import InputError, load_weights
from unified_trainer.jobs.compress import code_file
from unified_trainer.jobs.export.export import export
from unified_trainer.kernels.compilers import VECTOR_FLAGS
from unified_trainer.model_io.rwkv_file import RWKVFile, write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer_torch.kernels.native import vector_flags
from unified_trainer_torch.rwkv.compressor import arithmetic, predictor
from unified_trainer_torch.rwkv.compressor.coder import Coder
from unified_trainer_torch.rwkv.compressor.predictor import FixedModel, NumpyPredictor

CONFIG, WEIGHTS = RWKVFile.open(WEIGHTS_FILE).config, load_weights(WEIGHTS_FILE)
PLAIN, ARCHIVE = FIXTURES / "v1" / "text.txt", FIXTURES / "v1" / "text.utrz"
FILES = {
    "empty": b"",
    "one byte": b"\x00",
    "all values": bytes(range(256)),
    "random": np.random.RandomState(0).bytes(700),
    "a segment and a byte": b"ab\r\n" * 4 + b"c",
    "a block and a byte": b"\xef\xbb\xbf." * 256 + b"!",
}


@pytest.fixture(scope="module")
def coder():
    return Coder(CONFIG, WEIGHTS)


def compressed(coder, data, segment_bytes=16):
    coder.compress(io.BytesIO(data), archive := io.BytesIO(), segment_bytes=segment_bytes)
    return archive.getvalue()


def restored(coder, archive):
    coder.decompress(io.BytesIO(archive), plain := io.BytesIO())
    return plain.getvalue()


@pytest.mark.parametrize("name", FILES)
def test_round_trips(coder, name):
    assert restored(Coder(CONFIG, WEIGHTS), compressed(coder, FILES[name])) == FILES[name]


@settings(max_examples=20)
@given(st.binary(max_size=150), st.integers(1, 40))
def test_any_bytes_in_any_layout_come_back(coder, data, segment_bytes):
    assert restored(coder, compressed(coder, data, segment_bytes)) == data


def test_the_commands_in_new_processes(tmp_path):
    data = b"".join(FILES.values()) * 2
    (tmp_path / "in").write_bytes(data)
    packed = cli("compress", WEIGHTS_FILE, "in", "new/archive", cwd=tmp_path)
    size = (tmp_path / "new" / "archive").stat().st_size
    assert f"{len(data):,} bytes to {size:,}, {8 * size / len(data):.3f} bits per byte" in packed.stdout
    assert "100%" in packed.stderr
    export(WEIGHTS_FILE, tmp_path / "same.pth", format="rwkv")
    four_threads = os.environ | {"OMP_NUM_THREADS": "4"}
    assert cli("decompress", "same.pth", "new/archive", "out", cwd=tmp_path, env=four_threads).returncode == 0
    assert (tmp_path / "out").read_bytes() == data


def test_the_probabilities_are_the_official_models():
    """Rounding to 16 bits moves a log probability by about 1e-3, and a wrong epsilon by 0.09."""
    predict = NumpyPredictor(FixedModel(CONFIG, WEIGHTS), 2)
    counts = np.stack([predict(column) for column in TOKENS.T], 1)
    assert (counts.sum(-1) == 2**24 - 256).all()
    expected = torch.log_softmax(torch.tensor(EXPECTED["logits"]), -1).numpy()
    assert_allclose(np.log(counts / 2**24 + 1e-9)[expected > -9], expected[expected > -9], atol=0.01)


def test_the_payload_is_the_information_content(coder):
    data, predict = PLAIN.read_bytes(), NumpyPredictor(FixedModel(CONFIG, WEIGHTS), 1)
    counts = [
        predict(np.array([before]))[0, byte] + 1 for before, byte in zip(b"\0" + data, data, strict=False)
    ]
    bits = sum(24 - math.log2(count) for count in counts)
    assert (
        bits
        <= 8 * coder.compress(io.BytesIO(data), io.BytesIO(), segment_bytes=10_000).payload_bytes
        <= bits + 64
    )


def test_the_fixed_exponential_is_accurate():
    x = np.linspace(-30, 30, 10_001, dtype=np.float32)
    assert_allclose(arithmetic.exp(x), np.exp(x.astype(np.float64)), rtol=3e-6)


def test_products_cannot_overflow_at_their_worst():
    for row in (np.ones((1, 4096), np.float32), np.eye(1, 4096, dtype=np.float32) * 1e15):
        assert (arithmetic.Rounded.from_floats(row).integers.astype(np.int64) ** 2).sum() < 2**30


@needs_compiler
@pytest.mark.parametrize("build", ["default", "narrow-unoptimised"])
def test_the_kernel_gives_the_bits_of_the_definition(build):
    odd = RWKV7Config(layers=2, width=30, head_size=10, ffn_width=37, a_low_rank=3, norm_eps=1e-3)
    wide = VECTOR_FLAGS["AVX2"] if vector_flags() and platform.machine() == "x86_64" else ()
    for model in (FixedModel(CONFIG, WEIGHTS), FixedModel(odd, lively_weights(odd))):
        ours = predictor.NativeModel(model, wide if build == "default" else ["-O0"]).predictor(7)
        definition = NumpyPredictor(model, 7)
        for tokens in np.random.RandomState(0).randint(256, size=(60, 7)).astype(np.int32):
            assert np.array_equal(ours(tokens), definition(tokens))


@pytest.mark.parametrize("how", ["1 thread", "4 threads", "subnormals flushed", "no compiler"])
def test_the_frozen_archive_is_read_and_written_alike_everywhere(how, monkeypatch, caplog):
    if how == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    torch.set_num_threads(4 if how == "4 threads" else 1)
    torch.set_flush_denormal(how == "subnormals flushed")
    try:
        coder = Coder(CONFIG, WEIGHTS)
        assert restored(coder, ARCHIVE.read_bytes()) == PLAIN.read_bytes()
        assert compressed(coder, PLAIN.read_bytes(), 50) == ARCHIVE.read_bytes()
    finally:
        torch.set_num_threads(1)
        torch.set_flush_denormal(False)
    assert how != "no compiler" or "Coding with NumPy" in caplog.text


@needs_compiler
def test_a_kernel_that_rounds_otherwise_is_not_used(monkeypatch, tmp_path, caplog):
    (tmp_path / "other.cpp").write_text(predictor.SOURCE.read_text().replace("0.6931472f", "0.6931473f"))
    monkeypatch.setattr(predictor, "SOURCE", tmp_path / "other.cpp")
    assert restored(Coder(CONFIG, WEIGHTS), ARCHIVE.read_bytes()) == PLAIN.read_bytes()
    assert "not those that define the format" in caplog.text


def test_every_cut_and_every_altered_byte_is_found_before_decoding(coder):
    archive, sink = compressed(coder, b"a" * 70, 1), io.BytesIO()
    damaged = [archive[:size] for size in range(len(archive))] + [archive + b"\0"]
    damaged += [archive[:at] + bytes([archive[at] ^ 0x10]) + archive[at + 1 :] for at in range(len(archive))]
    for content in damaged:
        with pytest.raises(InputError, match="damaged"):
            coder.decompress(io.BytesIO(content), sink)
    assert not sink.getvalue()


def test_wrong_bytes_behind_right_checksums_are_found(coder):
    archive = compressed(coder, b"some text to alter")
    records, crc = [archive[:13], bytearray(archive[17:-34]), archive[-30:-4]], 0
    records[1][12] ^= 1
    content = b"".join(record + struct.pack("<I", crc := zlib.crc32(record, crc)) for record in records)
    with pytest.raises(InputError, match="does not decode to the file"):
        restored(coder, content)


def test_a_later_version_is_refused_by_name(coder):
    header = b"UTRZ\x02" + bytes(8)
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        restored(coder, header + struct.pack("<I", zlib.crc32(header)))


@pytest.mark.parametrize("fault", ["weight", "epsilon", "archive", "llama", "diverged", "exists"])
def test_a_refusal_leaves_no_output(tmp_path, fault):
    config = CONFIG.model_copy(update={"norm_eps": 1e-4}) if fault == "epsilon" else CONFIG
    weights = {name: x.copy() for name, x in WEIGHTS.items()}
    weights["head.weight"][3, 3] += {"weight": 1e-6, "diverged": np.nan}.get(fault, 0)
    write_rwkv_file(model := tmp_path / "model.safetensors", ".safetensors", config, weights)
    (archive := tmp_path / "archive").write_bytes(ARCHIVE.read_bytes())
    if fault == "archive":
        flip_a_byte(archive)
    message = {
        "archive": "damaged",
        "llama": "needs RWKV-7",
        "diverged": "not finite",
        "exists": "never overwrites",
    }
    with pytest.raises(InputError, match=message.get(fault, "another model")):
        out = archive if fault == "exists" else tmp_path / "out"
        code_file(
            "decompress", FIXTURES / "v1" / "run" if fault == "llama" else model, archive, out, ema=False
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive", "model.safetensors"]


def test_an_output_that_can_never_be_written_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        code_file("compress", WEIGHTS_FILE, PLAIN, tmp_path / "file" / "archive", ema=False)
