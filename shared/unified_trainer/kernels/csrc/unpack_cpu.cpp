// Decodes packed matrices. It is built without fused multiply-adds, so that each weight is rounded just as
// NumPy rounds it.
#include <algorithm>
#include <vector>

#include "unpack.h"

namespace {

constexpr int64_t BAND = 4;                // The rows that are decoded at a time
constexpr int64_t TASK_WEIGHTS = 1 << 15;  // Fewer are not worth another thread.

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
