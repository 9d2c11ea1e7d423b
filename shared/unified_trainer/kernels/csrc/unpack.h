// Decodes the rows of packed matrices, which `unified_trainer.models.packed` defines. Scales and biases are
// finite.
#pragma once
#include "matrix.h"

#if (defined(__AVX512F__) && LANES == 16) || (defined(__AVX2__) && LANES == 8)
#define NATIVE_LANES LANES
#include <immintrin.h>
#endif

enum Type : int64_t { FLOAT32, FLOAT16, BFLOAT16 };

struct PackedMatrix {
    int64_t rows, columns, row_bytes;
    const uint8_t* data;
    int64_t bits, group_size;
    Type scale_type;
    const float* table;  // At least 16 entries, or null for the affine decoder
};

namespace {

typedef int32_t integers __attribute__((vector_size(4 * LANES)));

template <class T>
INLINE T read(const void* from) {
    T x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

// Widens finite fp16 numbers, of which each lane has the bits.
INLINE vec from_fp16(words half) {
    const words size = half & 0x7FFF;
    const words tiny = (words)(__builtin_convertvector((integers)size, vec) * 0x1p-24f);  // Without an exponent
    return (vec)((size < 0x400 ? tiny : (size << 13) + (112 << 23)) | half >> 15 << 31);
}

INLINE vec factor_at(const uint8_t* from, Type type) {
    if (type == FLOAT32) return splat(read<float>(from));
    const words half = words{} + read<uint16_t>(from);
#if defined(__F16C__) && NATIVE_LANES
    if (type == FLOAT16) return splat(_cvtsh_ss(read<uint16_t>(from)));
#endif
    return type == BFLOAT16 ? (vec)(half << 16) : from_fp16(half);
}

// A vector's codes, from the code `first` of a run of 16 on. Each lane takes a word that holds its code, and
// shifts it. A row's last word may reach a byte beyond the codes, into the scales.
template <int BITS>
INLINE words codes_at(const uint8_t* run, int first) {
#if NATIVE_LANES == 16
    if (BITS == 8) return (words)_mm512_cvtepu8_epi32(read<__m128i>(run));
#elif NATIVE_LANES == 8
    if (BITS == 8) return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)(run + first)));
#endif
    constexpr int PER_WORD = BITS == 2 ? 16 : BITS <= 4 ? 8 : 4;
    const auto byte_of = [first](int lane) { return (first + lane) / PER_WORD * PER_WORD * BITS / 8; };
    words lanes, shifts, held = words{} + read<uint32_t>(run + byte_of(0));
    UNROLLED for (int i = 0; i < LANES; i++) {
        lanes[i] = i;
        shifts[i] = (first + i) * BITS - 8 * byte_of(i);
    }
    UNROLLED for (int i = PER_WORD; i < LANES; i += PER_WORD)
        held = lanes < (uint32_t)i ? held : words{} + read<uint32_t>(run + byte_of(i));
    return held >> shifts & ((1 << BITS) - 1);
}

template <int BITS>
INLINE vec look_up(const float* table, words codes) {
#if NATIVE_LANES == 16
    if (BITS <= 4) return _mm512_permutexvar_ps((__m512i)codes, load(table));
    return _mm512_i32gather_ps((__m512i)codes, table, 4);
#elif NATIVE_LANES == 8
    if (BITS > 4) return _mm256_i32gather_ps(table, (__m256i)codes, 4);
    const vec low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
    const vec high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes);
    return _mm256_blendv_ps(low, high, (vec)(codes << 28));
#else
    vec values;
    UNROLLED for (int i = 0; i < LANES; i++) values[i] = table[codes[i]];
    return values;
#endif
}

template <int BITS, bool HAS_TABLE>
void unpack_rows_of(const PackedMatrix m, int64_t first, int64_t count, float* __restrict to) {
    const int64_t scale_bytes = m.scale_type == FLOAT32 ? 4 : 2, apart = m.columns / m.group_size * scale_bytes;
    for (int64_t row = first; row < first + count; row++) {
        const uint8_t *run = m.data + row * m.row_bytes, *const scales = run + m.columns / 8 * BITS;
        for (const uint8_t* at = scales; at < scales + apart; at += scale_bytes) {
            const vec scale = factor_at(at, m.scale_type);
            const vec bias = HAS_TABLE ? vec{} : factor_at(at + apart, m.scale_type);
            for (const float* end = to + m.group_size; to < end; to += 16, run += 2 * BITS)
                UNROLLED for (int i = 0; i < 16; i += LANES) {
                    const words codes = codes_at<BITS>(run, i);
                    store(to + i, HAS_TABLE ? look_up<BITS>(m.table, codes) * scale
                                            : __builtin_convertvector((integers)codes, vec) * scale + bias);
                }
        }
    }
}

template <int BITS = 2>
void unpack_rows(const PackedMatrix& m, int64_t first, int64_t count, float* to) {
    if (m.bits == BITS)
        (m.table ? unpack_rows_of<BITS, true> : unpack_rows_of<BITS, false>)(m, first, count, to);
    else if constexpr (BITS < 8)
        unpack_rows<BITS == 6 ? 8 : BITS + 1>(m, first, count, to);
}

}  // namespace
