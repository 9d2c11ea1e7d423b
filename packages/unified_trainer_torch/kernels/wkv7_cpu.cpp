// WKV7 on a CPU. One task is one head of one row; wkv7.h explains the sweeps.
//
// Every sweep has the same form: a matrix decays, gains two outer products, and is summed along its rows
// with two sets of weights. Its columns lie in vector lanes, so no sum ever crosses a vector.
#include "cpu.h"
typedef SCALAR scalar;
#include "wkv7.h"

#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
typedef int32_t indices __attribute__((vector_size(16)));
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, indices{__VA_ARGS__})
#endif

namespace {

#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers
constexpr int VECTORS = N / LANES < 4 ? N / LANES : 4;
#else
constexpr int VECTORS = 2;
#endif
constexpr int TILE = VECTORS * LANES;

INLINE void transpose4(const float* from, int from_stride, float* to, int to_stride) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    const auto row = [=](int index) -> quad {
        return *reinterpret_cast<const quad*>(from + index * from_stride);
    };
    const quad a = row(0), b = row(1), c = row(2), d = row(3);
    const quad low = SHUFFLE(a, b, 0, 4, 1, 5), high = SHUFFLE(a, b, 2, 6, 3, 7);
    const quad next_low = SHUFFLE(c, d, 0, 4, 1, 5), next_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *reinterpret_cast<quad*>(to) = SHUFFLE(low, next_low, 0, 1, 4, 5);
    *reinterpret_cast<quad*>(to + to_stride) = SHUFFLE(low, next_low, 2, 3, 6, 7);
    *reinterpret_cast<quad*>(to + 2 * to_stride) = SHUFFLE(high, next_high, 0, 1, 4, 5);
    *reinterpret_cast<quad*>(to + 3 * to_stride) = SHUFFLE(high, next_high, 2, 3, 6, 7);
}

// Tiles of columns. A tile goes through a whole chunk on its own, in the first-level cache.
struct Matrix {
    vec tiles[N / TILE][N][VECTORS];

    float& at(int row, int column) {
        return reinterpret_cast<float*>(tiles[column / TILE][row])[column % TILE];
    }
    void read(const float* from) {
        for (int row = 0; row < N; row++)
            for (int c = 0; c < N; c += LANES) store(&at(row, c), load(from + row * N + c));
    }
    void write(float* to) {
        for (int row = 0; row < N; row++)
            for (int c = 0; c < N; c += LANES) store(to + row * N + c, load(&at(row, c)));
    }
    void read_transposed(const float* from) {
        for (int c = 0; c < N; c += 4)
            for (int row = 0; row < N; row += 4) transpose4(from + c * N + row, N, &at(row, c), TILE);
    }
    void write_transposed(float* to) {
        for (int c = 0; c < N; c += 4)
            for (int row = 0; row < N; row += 4) transpose4(&at(row, c), TILE, to + c * N + row, N);
    }
};

struct Outer {
    const float *by_row, *by_column;
};
struct Sum {
    const float* weights;
    float* result;
};
enum Keys { IN_ROWS, IN_COLUMNS };

template <Keys keys>
INLINE void advance(Matrix& matrix, int tile, const float* decay, Outer p, Outer q, Sum one, Sum two) {
    vec d[VECTORS], ps[VECTORS], qs[VECTORS], first[VECTORS] = {}, second[VECTORS] = {};
    for (int i = 0, c = tile * TILE; i < VECTORS; i++, c += LANES)
        d[i] = load(decay + c), ps[i] = load(p.by_column + c), qs[i] = load(q.by_column + c);
#pragma GCC unroll 4
    for (int row = 0; row < N; row++) {
        const float dr = decay[row], pr = p.by_row[row], qr = q.by_row[row];
        const float w1 = one.weights[row], w2 = two.weights[row];
        for (int i = 0; i < VECTORS; i++) {
            vec& cell = matrix.tiles[tile][row][i];
            const vec x = cell * (keys == IN_ROWS ? splat(dr) : d[i]) + pr * ps[i] + qr * qs[i];
            cell = x, first[i] += x * w1, second[i] += x * w2;
        }
    }
    for (int i = 0, c = tile * TILE; i < VECTORS; i++, c += LANES)
        store(one.result + c, first[i]), store(two.result + c, second[i]);
}

INLINE void sum_rows(Matrix& matrix, Sum sum) {
    vec totals[N / LANES] = {};
    for (int row = 0; row < N; row++)
        for (int i = 0; i < N / LANES; i++) totals[i] += load(&matrix.at(row, i * LANES)) * sum.weights[row];
    for (int i = 0; i < N / LANES; i++) store(sum.result + i * LANES, totals[i]);
}

// One more than a chunk, for a last step that changes nothing.
struct Steps {
    alignas(64) float values[CHUNK + 1][N];
    float* operator[](int step) { return values[step]; }
};

// Up to CHUNK steps of one head, in fp32.
struct Chunk {
    int length;
    int64_t start, stride;
    bool reset[CHUNK];
    Steps r, rate, d, k, v, a, b;  // d = exp(-rate)

    Chunk(const Inputs& in, int64_t task, int64_t index) {
        const int64_t token = task / in.heads * in.tokens + index * CHUNK, left = in.tokens - index * CHUNK;
        length = left < CHUNK ? left : CHUNK;
        start = (token * in.heads + task % in.heads) * N, stride = in.heads * N;
        read(r, in.r), read(rate, in.w), read(k, in.k), read(v, in.v), read(a, in.a), read(b, in.b);
        for (int t = 0; t < length; t++) {
            reset[t] = in.reset && in.reset[token + t];
            for (int c = 0; c < N; c += LANES) {
                store(rate[t] + c, exp(load(rate[t] + c)));
                store(d[t] + c, reset[t] ? vec{} : exp(-load(rate[t] + c)));
                if (reset[t]) store(a[t] + c, vec{});
            }
        }
        for (int c = 0; c < N; c += LANES) store(d[length] + c, splat(1));
    }

    template <class T>
    void read(Steps& steps, const T* from) {
        for (int t = 0; t < length; t++)
            for (int c = 0; c < N; c += LANES) store(steps[t] + c, load(from + start + t * stride + c));
        std::memset(steps[length], 0, sizeof(float[N]));
    }

    template <class T>
    void write(T* to, Steps& steps) {
        for (int t = 0; t < length; t++)
            for (int c = 0; c < N; c += LANES) store(to + start + t * stride + c, load(steps[t] + c));
    }
};

int64_t chunks_of(const Inputs& in) { return (in.tokens + CHUNK - 1) / CHUNK; }

void forward(const Forward& f, int64_t task) {
    Matrix state;
    Steps u = {}, y;
    state.read_transposed(f.state + task * N * N);
    for (int64_t index = 0; index < chunks_of(f); index++) {
        Chunk c(f, task, index);
        Saved* saved = f.saved ? f.saved + task * chunks_of(f) + index : nullptr;
        if (saved) state.write_transposed(*saved->state);
        sum_rows(state, {c.a[0], u[0]});
        for (int tile = 0; tile < N / TILE; tile++)
            for (int t = 0; t < c.length; t++)
                advance<IN_ROWS>(state, tile, c.d[t], {c.b[t], u[t]}, {c.k[t], c.v[t]}, {c.r[t], y[t]},
                                 {c.a[t + 1], u[t + 1]});
        c.write(f.y, y);
        if (saved) std::memcpy(saved->u, u.values, sizeof saved->u);
    }
    state.write_transposed(f.end_state + task * N * N);
}

void backward(const Backward& g, int64_t task) {
    Matrix by_value, by_key, state;
    Steps dy, h, dr, dw, dk, dv, da, db;
    alignas(64) float zero[N] = {}, unused[N];
    by_value.read_transposed(g.d_end_state + task * N * N);
    by_key.read(g.d_end_state + task * N * N);
    for (int64_t index = chunks_of(g) - 1; index >= 0; index--) {
        Chunk c(g, task, index);
        const Saved& saved = g.saved[task * chunks_of(g) + index];
        c.read(dy, g.dy);
        std::memset(h[c.length], 0, sizeof(float[N]));
        const Sum none = {zero, unused};
        for (int tile = 0; tile < N / TILE; tile++) {
            for (int t = c.length - 1; t >= 0; t--)
                advance<IN_ROWS>(by_value, tile, c.d[t + 1], {c.a[t + 1], h[t + 1]}, {c.r[t], dy[t]},
                                 {c.b[t], h[t]}, {c.k[t], dv[t]});
            advance<IN_ROWS>(by_value, tile, c.d[0], {c.a[0], h[0]}, {zero, zero}, none, none);
        }
        for (int tile = 0; tile < N / TILE; tile++) {
            for (int t = c.length - 1; t >= 0; t--)
                advance<IN_COLUMNS>(by_key, tile, c.d[t + 1], {h[t + 1], c.a[t + 1]}, {dy[t], c.r[t]},
                                    {c.v[t], dk[t]}, {saved.u[t], db[t]});
            advance<IN_COLUMNS>(by_key, tile, c.d[0], {h[0], c.a[0]}, {zero, zero}, none, none);
        }
        state.read(*saved.state);
        vec running[N / LANES] = {};
        for (int row = 0; row < N; row++)
            for (int i = 0; i < N / LANES; i++)
                running[i] += load(&state.at(row, i * LANES)) * load(&by_key.at(row, i * LANES));
        sum_rows(state, {h[0], da[0]});
        for (int tile = 0; tile < N / TILE; tile++)
            for (int t = 0; t < c.length; t++)
                advance<IN_COLUMNS>(state, tile, c.d[t], {saved.u[t], c.b[t]}, {c.v[t], c.k[t]},
                                    {dy[t], dr[t]}, {h[t + 1], da[t + 1]});
        for (int t = 0; t < c.length; t++) {
            if (c.reset[t]) std::memset(da[t], 0, sizeof(float[N]));
            for (int i = 0; i < N / LANES; i++) {
                const auto at = [&](Steps& steps) { return load(steps[t] + i * LANES); };
                // Where d is 0, so is this sum, but for rounding that a large rate would blow up.
                running[i] = at(c.d) == 0.0f ? vec{} : running[i] - at(c.a) * at(da);
                store(dw[t] + i * LANES, -at(c.rate) * running[i]);
                running[i] += at(c.b) * at(db) + at(c.k) * at(dk) - at(c.r) * at(dr);
            }
        }
        c.write(g.dr, dr), c.write(g.dw, dw), c.write(g.dk, dk);
        c.write(g.dv, dv), c.write(g.da, da), c.write(g.db, db);
    }
    by_key.write(g.d_state + task * N * N);
}

}  // namespace

extern "C" int wkv7_forward(const Forward* f, ParallelFor threads) {
    return for_each(threads, f->rows * f->heads, [&](int64_t task) { forward(*f, task); });
}

extern "C" int wkv7_backward(const Backward* g, ParallelFor threads) {
    return for_each(threads, g->rows * g->heads, [&](int64_t task) { backward(*g, task); });
}
