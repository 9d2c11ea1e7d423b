// Decodes packed matrices, whose rows `unified_trainer.models.packed` defines. It is built without fused
// multiply-adds, so that each weight is rounded just as NumPy rounds it. Scales and biases are finite.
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

constexpr int64_t BAND = 4;                // The rows that are decoded at a time
constexpr int64_t TASK_WEIGHTS = 1 << 15;  // Fewer are not worth another thread.

typedef int32_t integers __attribute__((vector_size(4 * LANES)));

template <class T>
INLINE T read(const void* from) {
    T x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

INLINE vec factor_at(const uint8_t* from, Type type) {
    if (type == FLOAT32) return splat(read<float>(from));
    const words half = words{} + read<uint16_t>(from), size = half & 0x7FFF;
    if (type == BFLOAT16) return (vec)(half << 16);
    const words tiny = (words)(__builtin_convertvector((integers)size, vec) * 0x1p-24f);  // Without an exponent
    return (vec)((size < 0x400 ? tiny : (size << 13) + (112 << 23)) | half >> 15 << 31);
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

// Calls `task(first, count, room)` for each band of rows, with room for a whole band's weights.
template <class Task>
int for_each_band(ParallelFor threads, const PackedMatrix& m, Task task) {
    const int64_t height = (TASK_WEIGHTS / BAND / m.columns + 1) * BAND;
    return for_each(threads, (m.rows + height - 1) / height, [&](int64_t index) {
        static thread_local std::vector<vec> room;
        room.resize(std::max<size_t>(room.size(), BAND * m.columns / LANES));
        float* const weights = (float*)room.data();
        const int64_t end = std::min(m.rows, (index + 1) * height);
        for (int64_t row = index * height; row < end; row += BAND) task(row, std::min(BAND, end - row), weights);
    });
}

// Adds two vectors' upper halves to their lower ones. The sums of x and y then alternate.
INLINE vec folded(vec x, vec y) { return interleave<0>(x, y) + interleave<LANES / 2>(x, y); }

// Writes the products of some tokens with the first `count` rows of a band.
template <int TOKENS>
INLINE void multiply_band(int64_t columns, Matrix x, Matrix band, int64_t count, Matrix y) {
    vec sums[TOKENS][BAND] = {};
    for (int64_t k = 0; k < columns; k += LANES)
        UNROLLED for (int t = 0; t < TOKENS; t++)
            UNROLLED for (int i = 0; i < BAND; i++) sums[t][i] += load(x[t] + k) * load(band[i] + k);
    UNROLLED for (int t = 0; t < TOKENS; t++) {
        const vec parts = folded(folded(sums[t][0], sums[t][2]), folded(sums[t][1], sums[t][3]));
        float totals[BAND] = {};
        UNROLLED for (int i = 0; i < LANES; i++) totals[i % BAND] += parts[i];
        UNROLLED for (int i = 0; i < BAND; i++)
            if (i < count) y[t][i] = totals[i];
    }
}

}  // namespace

struct Unpack {
    PackedMatrix matrix;
    Type type;  // FLOAT32 or BFLOAT16
    void* out;
};

extern "C" int unpack(const Unpack* p, ParallelFor threads) {
    const int64_t columns = p->matrix.columns;
    return for_each_band(threads, p->matrix, [=](int64_t first, int64_t count, float* room) {
        if (p->type == FLOAT32) return unpack_rows(p->matrix, first, count, (float*)p->out + first * columns);
        unpack_rows(p->matrix, first, count, room);
        bf16* const out = (bf16*)p->out + first * columns;
        for (int64_t i = 0; i < count * columns; i += LANES) store(out + i, load(room + i));
    });
}

// y = x @ matrix.T for a few tokens. A band is used while it is in the nearest cache, and never written out.
struct FewTokens {
    PackedMatrix matrix;
    int64_t tokens;
    float *x, *y;
};

extern "C" int multiply_few(const FewTokens* p, ParallelFor threads) {
    constexpr int STEP = LANES == 8 ? 2 : 4;  // The sums stay in registers, of which AVX2 has only 16.
    const int64_t columns = p->matrix.columns;
    const Matrix x{p->x, columns}, y{p->y, p->matrix.rows};
    return for_each_band(threads, p->matrix, [=](int64_t first, int64_t count, float* room) {
        unpack_rows(p->matrix, first, count, room);
        int64_t t = 0;
        for (; t + STEP <= p->tokens; t += STEP)
            multiply_band<STEP>(columns, x.from(t), {room, columns}, count, y.from(t, first));
        for (; t < p->tokens; t++) multiply_band<1>(columns, x.from(t), {room, columns}, count, y.from(t, first));
    });
}
