"""Repacks GGUF's blocks of quantized weights into the core's format, with no change to any weight.

Each function below takes blocks [count, bytes] and returns their codes, scales and biases. A type that stores
`scale * (code - middle)` gets the bias `-middle * scale`. That is exact, since the middle is a power of two
and `code * scale` fits the 24 bits of fp32. Only the sign of a zero can differ from llama.cpp's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from unified_trainer.models.packed import MXFP4_TABLE, Packed, PackedFormat, pack_codes
from unified_trainer.utils.errors import InputError

Bytes = NDArray[np.uint8]
Parts = tuple[Bytes, NDArray[Any], NDArray[Any] | None]

DENSE_TYPES = {
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
}
_IQ4_TABLE = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


def byte_count(kind: GGMLQuantizationType, weights: int) -> int:
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    return weights // block_weights * block_bytes


def packed_format(kind: GGMLQuantizationType) -> PackedFormat | None:
    """Return the format that holds this type exactly, or None for a dense type. Any other is refused."""
    if kind in DENSE_TYPES:
        return None
    if kind not in _LAYOUTS:
        known = ", ".join(known.name for known in (*DENSE_TYPES, *_LAYOUTS))
        raise InputError(
            f"the type {kind.name} is not supported. Name a file such as Q4_K_M or Q8_0, with only {known}."
        )
    return _LAYOUTS[kind].format


def repack(kind: GGMLQuantizationType, rows: Bytes) -> Packed:
    """Return GGUF's rows [count, bytes] as packed ones. Give it few enough to stay in the cache."""
    format, split = _LAYOUTS[kind]
    try:
        with np.errstate(over="raise", invalid="ignore"):
            codes, scales, biases = split(rows.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    except FloatingPointError:
        raise InputError("a scale is larger than any model's. The file is damaged: fetch it again.") from None
    stream = _stream(codes.reshape(len(rows), -1), format.bits)
    factors = (factor.reshape(len(rows), -1) for factor in (scales, biases) if factor is not None)
    return Packed.of(format, stream, *factors)


def _stream(codes: Bytes, bits: int) -> Bytes:
    if bits == 4:  # Most weights of most files. Whole words are several times as fast as every other byte.
        pairs = codes.view("<u2")
        return (pairs | (pairs >> 4)).astype(np.uint8)
    return codes if bits == 8 else pack_codes(codes, bits)


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Return the fields of `bits` bits in each byte. A run of bytes gives all its lowest fields first."""
    runs = np.ascontiguousarray(data)
    mask = (1 << bits) - 1
    fields = [((runs >> shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, -1).view(np.uint8).reshape(len(data), -1)


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view("<f2")


def _times(factor: NDArray[np.float16], integers: NDArray[Any]) -> NDArray[np.float32]:
    return factor.astype(np.float32) * integers.astype(np.float32)


def _centered(codes: Bytes, scales: NDArray[Any], middle: int) -> Parts:
    return codes, scales, scales * -middle


def _five_bits(blocks: Bytes) -> Bytes:
    """Return the codes of the last 20 bytes: 32 high bits, and then the nibbles."""
    high = np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return _fields(blocks[:, -16:], 4, 16) | (high * 16)


def _q8_0(blocks: Bytes) -> Parts:
    return _centered(blocks[:, 2:] ^ np.uint8(0x80), _half(blocks, 0), 128)


def _q4_0(blocks: Bytes) -> Parts:
    return _centered(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8)


def _q4_1(blocks: Bytes) -> Parts:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Bytes) -> Parts:
    return _centered(_five_bits(blocks), _half(blocks, 0), 16)


def _q5_1(blocks: Bytes) -> Parts:
    return _five_bits(blocks), _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Bytes) -> Parts:
    scales = _times(_half(blocks, 80), blocks[:, :16] & 15)
    minima = _times(_half(blocks, 82), blocks[:, :16] >> 4)
    return _fields(blocks[:, 16:80], 2, 32), scales, -minima


def _q3_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | (_fields(blocks[:, :32], 1, 32) * 4)
    steps = _fields(blocks[:, 96:104], 4, 8) | (_fields(blocks[:, 104:108], 2, 4) * 16)
    return _centered(codes, _times(_half(blocks, 108), steps.view(np.int8) - 32), 4)


def _k_factors(blocks: Bytes) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the scales and biases of Q4_K or Q5_K, from 16 numbers of 6 bits in 12 bytes.

    The first four of each kind have a byte. The others have a nibble, and the two bits that those leave.
    """
    scales, minima, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scales & 63, (nibbles & 15) | (scales >> 6 << 4)])
    minima = np.hstack([minima & 63, (nibbles >> 4) | (minima >> 6 << 4)])
    return _times(_half(blocks, 0), scales), -_times(_half(blocks, 2), minima)


def _q4_k(blocks: Bytes) -> Parts:
    return _fields(blocks[:, 16:], 4, 32), *_k_factors(blocks)


def _q5_k(blocks: Bytes) -> Parts:
    return _fields(blocks[:, 48:], 4, 32) | (_fields(blocks[:, 16:48], 1, 32) * 16), *_k_factors(blocks)


def _q6_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) * 16)
    return _centered(codes, _times(_half(blocks, 208), blocks[:, 192:208].view(np.int8)), 32)


def _mxfp4(blocks: Bytes) -> Parts:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127)
    return _fields(blocks[:, 1:], 4, 16), scales, None


def _iq4_nl(blocks: Bytes) -> Parts:
    return _fields(blocks[:, 2:], 4, 16), _half(blocks, 0), None


def _iq4_xs(blocks: Bytes) -> Parts:
    steps = _fields(blocks[:, 4:8], 4, 1) | (_fields(blocks[:, 2:4], 2, 1) * 16)
    return _fields(blocks[:, 8:], 4, 16), _times(_half(blocks, 0), steps.view(np.int8) - 32), None


class _Layout(NamedTuple):
    format: PackedFormat
    split: Callable[[Bytes], Parts]


# A scale that is the product of an fp16 and a small integer needs fp32.
_LAYOUTS = {
    GGMLQuantizationType.Q8_0: _Layout(PackedFormat(8, 32, "float16"), _q8_0),
    GGMLQuantizationType.Q4_0: _Layout(PackedFormat(4, 32, "float16"), _q4_0),
    GGMLQuantizationType.Q4_1: _Layout(PackedFormat(4, 32, "float16"), _q4_1),
    GGMLQuantizationType.Q5_0: _Layout(PackedFormat(5, 32, "float16"), _q5_0),
    GGMLQuantizationType.Q5_1: _Layout(PackedFormat(5, 32, "float16"), _q5_1),
    GGMLQuantizationType.Q2_K: _Layout(PackedFormat(2, 16, "float32"), _q2_k),
    GGMLQuantizationType.Q3_K: _Layout(PackedFormat(3, 16, "float32"), _q3_k),
    GGMLQuantizationType.Q4_K: _Layout(PackedFormat(4, 32, "float32"), _q4_k),
    GGMLQuantizationType.Q5_K: _Layout(PackedFormat(5, 32, "float32"), _q5_k),
    GGMLQuantizationType.Q6_K: _Layout(PackedFormat(6, 16, "float32"), _q6_k),
    GGMLQuantizationType.MXFP4: _Layout(PackedFormat(4, 32, "bfloat16", MXFP4_TABLE), _mxfp4),
    GGMLQuantizationType.IQ4_NL: _Layout(PackedFormat(4, 32, "float16", _IQ4_TABLE), _iq4_nl),
    GGMLQuantizationType.IQ4_XS: _Layout(PackedFormat(4, 32, "float32", _IQ4_TABLE), _iq4_xs),
}
