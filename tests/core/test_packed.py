"""The packed format against its definition, and the quantizer's cache."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from packed_models import FORMATS, random_packed
from support import flip_a_byte
from unified_trainer.model_io.quantized_cache import QuantizedCache
from unified_trainer.models.packed import Packed, PackedFormat
from unified_trainer.models.quantizer import quantize
from unified_trainer.utils.dtypes import numpy_dtype

MATRIX = np.random.RandomState(0).normal(size=(3, 5, 128)).astype(np.float32)
FOUR_BITS = PackedFormat(4, 64, "float32")


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_a_stream_of_bits_then_scales_then_biases(name):
    format = FORMATS[name]
    packed, groups = random_packed(format, (2, 3, 96)), 96 // format.group_size
    row = packed.rows[1, 2].tobytes()
    stream = int.from_bytes(row[: 12 * format.bits], "little")
    factors = np.frombuffer(row[12 * format.bits :], numpy_dtype(format.scale_dtype)).astype(float)
    assert len(factors) == groups * (1 if format.table else 2)
    expected = []
    for column in range(96):
        code, group = stream >> (column * format.bits) & (2**format.bits - 1), column // format.group_size
        scale = factors[group]
        expected.append(
            format.table[code] * scale if format.table else code * scale + factors[groups + group]
        )
    assert packed.shape == (2, 3, 96)
    assert_array_equal(packed.decoded()[1, 2], np.float32(expected))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_keeps_zero_and_the_largest_weight_and_errs_by_less_than_a_step(bits):
    matrix = MATRIX.copy()
    matrix[0, 0], matrix[0, 1], matrix[1, 1, ::3] = 0, 7, 0
    groups = matrix.reshape(-1, 64)
    decoded = quantize(matrix, PackedFormat(bits, 64, "float32")).decoded().reshape(-1, 64)
    steps = np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    assert (np.abs(decoded - groups) <= steps + 1e-6).all()
    assert np.abs(decoded[groups == 0]).max() < 1e-6
    assert_array_equal(np.abs(decoded).max(1), np.abs(groups).max(1))


def test_what_is_not_finite_is_found():
    matrix = MATRIX.copy()
    matrix[2, 4, 100] = np.inf
    assert quantize(MATRIX, FOUR_BITS).is_finite() and not quantize(matrix, FOUR_BITS).is_finite()
    format = PackedFormat(8, 32, "float32", (*[1.0] * 255, np.nan))
    for code in (254, 255):
        packed = Packed.of(format, np.full((1, 32), code, np.uint8), np.ones((1, 1)))
        assert packed.is_finite() == (code == 254)


def test_the_cache_spares_a_second_reading_and_survives_damage(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(tmp_path))
    reads, expected = [], quantize(MATRIX, FOUR_BITS).rows

    def load():
        packed = QuantizedCache("abc").packed("w", MATRIX.shape, FOUR_BITS, lambda: reads.append(1) or MATRIX)
        assert_array_equal(packed.rows, expected)
        return len(reads)

    assert (load(), load()) == (1, 1)
    [file] = QuantizedCache("abc").folder.glob("[!.]*")
    flip_a_byte(file)
    assert (load(), load()) == (2, 2)
    file.write_bytes(file.read_bytes()[:100])
    assert (load(), load()) == (3, 3)
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(file))  # No folder can be made there.
    assert load() == 4
    assert "cannot be kept" in caplog.text
