// Decodes packed matrices, whose rows `unified_trainer.models.packed` defines. It is built without fused
// multiply-adds, so that each weight is rounded just as NumPy rounds it.
#include <algorithm>
#include <vector>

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

INLINE float factor_at(const uint8_t* from, Type type) {
    if (type == FLOAT32) return read<float>(from);
    const uint32_t half = read<uint16_t>(from), sign = half >> 15, size = half & 0x7FFF;
    if (type == FLOAT16 && size < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * size;  // It has no exponent.
    const uint32_t widened = sign << 31 | ((size << 13) + ((size < 0x7C00 ? 112 : 224) << 23));
    const uint32_t bits = type == BFLOAT16 ? half << 16 : widened;
    return read<float>(&bits);
}

// A vector's codes, from the code `first` of a run of 16 on. Each lane takes a word that holds its code, and
// shifts it. A row's last word may reach two bytes beyond the codes, into the scales.
template <int BITS>
INLINE words codes_at(const uint8_t* run, int first) {
#if NATIVE_LANES == 16
    if (BITS == 8) return (words)_mm512_cvtepu8_epi32(read<__m128i>(run));
#elif NATIVE_LANES == 8
    if (BITS == 8) return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)(run + first)));
#endif
    constexpr int PER_WORD = std::min(LANES, BITS == 2 ? 16 : BITS <= 4 ? 8 : 4);
    words lanes, shifts, held = words{} + read<uint32_t>(run + first * BITS / 8);
    UNROLLED for (int i = 0; i < LANES; i++) {
        lanes[i] = i;
        shifts[i] = (first + i / PER_WORD * PER_WORD) * BITS % 8 + i % PER_WORD * BITS;
    }
    UNROLLED for (int i = PER_WORD; i < LANES; i += PER_WORD)
        held = lanes < (uint32_t)i ? held : words{} + read<uint32_t>(run + (first + i) * BITS / 8);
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
void unpack_row_of(const PackedMatrix m, int64_t row, float* __restrict to) {
    const int64_t groups = m.columns / m.group_size, scale_bytes = m.scale_type == FLOAT32 ? 4 : 2;
    const uint8_t *run = m.data + row * m.row_bytes, *scales = run + m.columns / 8 * BITS;
    for (int64_t group = 0; group < groups; group++, scales += scale_bytes) {
        const vec scale = splat(factor_at(scales, m.scale_type));
        const vec bias = splat(HAS_TABLE ? 0 : factor_at(scales + groups * scale_bytes, m.scale_type));
        for (const float* end = to + m.group_size; to < end; to += 16, run += 2 * BITS)
            UNROLLED for (int i = 0; i < 16; i += LANES) {
                const words codes = codes_at<BITS>(run, i);
                store(to + i, HAS_TABLE ? look_up<BITS>(m.table, codes) * scale
                                        : __builtin_convertvector((integers)codes, vec) * scale + bias);
            }
    }
}

template <int BITS = 2>
void unpack_row(const PackedMatrix& m, int64_t row, float* to) {
    if (m.bits == BITS) return (m.table ? unpack_row_of<BITS, true> : unpack_row_of<BITS, false>)(m, row, to);
    if constexpr (BITS < 8) unpack_row<BITS == 6 ? 8 : BITS + 1>(m, row, to);
}

// Calls `task(row, room)` for each row, with room for its weights. A small matrix is not worth a second thread.
template <class Task>
int for_each_row(ParallelFor threads, const PackedMatrix& m, Task task) {
    const int64_t count = std::max<int64_t>(1, (1 << 15) / m.columns);
    return for_each(threads, (m.rows + count - 1) / count, [&](int64_t index) {
        static thread_local std::vector<vec> room;
        room.resize(std::max<size_t>(room.size(), m.columns / LANES));
        float* const weights = (float*)room.data();
        for (int64_t row = index * count; row < std::min(m.rows, (index + 1) * count); row++) task(row, weights);
    });
}

INLINE float dot(const float* a, const float* b, int64_t count) {
    vec even{}, odd{};
    for (int64_t i = 0; i < count; i += 2 * LANES) {
        even += load(a + i) * load(b + i);
        odd += load(a + i + LANES) * load(b + i + LANES);
    }
    return total(even + odd);
}

}  // namespace

struct Unpack {
    PackedMatrix matrix;
    Type type;  // FLOAT32 or BFLOAT16
    void* out;
};

extern "C" int unpack(const Unpack* p, ParallelFor threads) {
    const int64_t columns = p->matrix.columns;
    return for_each_row(threads, p->matrix, [=](int64_t row, float* room) {
        if (p->type == FLOAT32) return unpack_row(p->matrix, row, (float*)p->out + row * columns);
        unpack_row(p->matrix, row, room);
        bf16* const out = (bf16*)p->out + row * columns;
        for (int64_t i = 0; i < columns; i += LANES) store(out + i, load(room + i));
    });
}

// y = x @ matrix.T for a few tokens. A row is used while it is in the nearest cache, and never written out.
struct FewTokens {
    PackedMatrix matrix;
    int64_t tokens;
    const float* x;
    float* y;
};

extern "C" int multiply_few(const FewTokens* p, ParallelFor threads) {
    const int64_t rows = p->matrix.rows, columns = p->matrix.columns;
    return for_each_row(threads, p->matrix, [=](int64_t row, float* room) {
        unpack_row(p->matrix, row, room);
        for (int64_t t = 0; t < p->tokens; t++) p->y[t * rows + row] = dot(room, p->x + t * columns, columns);
    });
}
