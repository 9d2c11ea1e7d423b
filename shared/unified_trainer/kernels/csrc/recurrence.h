// RWKV-7's recurrence over one head of one row, on a CPU. wkv7.h explains the sweeps. The includer
// defines CHUNK_STEPS.
//
// Every sweep has the same form: a matrix gains two outer products, and is summed along its rows with two
// sets of weights. Its columns lie in vector lanes, so no sum ever crosses a vector.
//
// The decay is put off. With g the product of the decays that the matrix has not yet had, a step takes r g,
// a g / d, k / g and b / g. The matrix catches up at the end of a chunk, and wherever g gets too small.
#pragma once
#include <algorithm>
#include <memory>

#include "head.h"
#include "matrix.h"
#include "upcoming.h"

namespace {  // Each includer has its own, with its own length of a chunk.
namespace recurrence {

constexpr int N = HEAD_SIZE;
constexpr int CHUNK = CHUNK_STEPS;
constexpr float LEAST_PUT_OFF = 0x1p-30f;  // The model's own decays stay above it for a whole chunk.

#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers
constexpr int VECTORS = std::min(N / LANES, 4);
#else
constexpr int VECTORS = 2;
#endif
constexpr int TILE = VECTORS * LANES, TILES = N / TILE;

struct Outer {
    const Head &by_row, &by_column;
};
struct Sum {
    const Head& weights;
    Head& result;
};
enum Keys { IN_ROWS, IN_COLUMNS };

// A state or its gradient, in tiles of columns. A tile goes through a whole chunk on its own, in the
// first-level cache.
struct State {
    vec tiles[TILES][N][VECTORS];

    INLINE vec& at(int row, int part) { return tiles[part / VECTORS][row][part % VECTORS]; }
    Matrix tile(int index) { return {reinterpret_cast<float*>(tiles[index]), TILE}; }

    // `from` is [value channel][key channel], or null for zeros.
    void read(Keys keys, const float* from) {
        if (!from) return void(std::memset(tiles, 0, sizeof tiles));
        const Matrix whole{const_cast<float*>(from), N};
        for (int i = 0; i < TILES; i++)
            copy(N, TILE, (keys == IN_ROWS ? whole.turned() : whole).from(0, i * TILE), tile(i));
    }

    void write(Keys keys, float* to) {
        for (int i = 0; to && i < TILES; i++)
            if (keys == IN_ROWS)
                copy(TILE, N, tile(i).turned(), {to + i * TILE * N, N});
            else
                copy(N, TILE, tile(i), {to + i * TILE, N});
    }

    Head sum_rows(const Head& weights) {
        Head totals = 0.0f;
        for (int row = 0; row < N; row++)
            for (int i = 0; i < Head::PARTS; i++) totals.parts[i] += at(row, i) * weights[row];
        return totals;
    }

    Head sum_rows_times(State& other) {
        Head totals = 0.0f;
        for (int row = 0; row < N; row++)
            for (int i = 0; i < Head::PARTS; i++) totals.parts[i] += at(row, i) * other.at(row, i);
        return totals;
    }

    void decay(Keys keys, int tile, const Head& d) {
        for (int row = 0; row < N; row++)
            for (int i = 0; i < VECTORS; i++)
                tiles[tile][row][i] *= keys == IN_ROWS ? splat(d[row]) : d.parts[tile * VECTORS + i];
    }

    void add(int tile, Outer p) {
        for (int row = 0; row < N; row++)
            for (int i = 0; i < VECTORS; i++)
                tiles[tile][row][i] += p.by_row[row] * p.by_column.parts[tile * VECTORS + i];
    }

    // One piece of `upcoming` is fetched for every ROWS rows.
    template <int ROWS>
    INLINE void advance(int tile, Outer p, Outer q, Sum one, Sum two, Upcoming& upcoming) {
        vec ps[VECTORS], qs[VECTORS], first[VECTORS] = {}, second[VECTORS] = {};
        for (int i = 0; i < VECTORS; i++)
            ps[i] = p.by_column.parts[tile * VECTORS + i], qs[i] = q.by_column.parts[tile * VECTORS + i];
        _Pragma("GCC unroll 1") for (int start = 0; start < N; start += ROWS) {
            upcoming.fetch();
            UNROLLED for (int row = start; row < start + ROWS; row++) {
                // Before any store, or the compiler would not broadcast these straight from memory.
                const vec pr = splat(p.by_row[row]), qr = splat(q.by_row[row]);
                const vec w1 = splat(one.weights[row]), w2 = splat(two.weights[row]);
                UNROLLED for (int i = 0; i < VECTORS; i++) {
                    vec& cell = tiles[tile][row][i];
                    const vec x = cell + pr * ps[i] + qr * qs[i];
                    cell = x, first[i] += x * w1, second[i] += x * w2;
                }
            }
        }
        for (int i = 0; i < VECTORS; i++)
            one.result.parts[tile * VECTORS + i] = first[i], two.result.parts[tile * VECTORS + i] = second[i];
    }
};

// The inputs of a step, or their gradients. `d` is the decay, and its gradient is that of log d.
struct Step {
    Head r, d, k, v, a, b;
};

// Up to CHUNK steps within one document. Each pass sets the steps, sweeps, and reads the results, in order.
class Chunk {
   public:
    Head u[CHUNK + 1], y[CHUNK], dy[CHUNK];

    void start(int steps) {
        length = steps, put_off[0] = 1.0f, catches_up[length] = false;
        a[length] = h[length] = 0.0f;  // For the sums that look one step ahead
    }

    INLINE void set(int t, const Step& step) {
        const Head g = put_off[t] * step.d;
        catches_up[t] = t + 1 == length || any_below(g, LEAST_PUT_OFF);
        if (catches_up[t]) owed[t] = g;
        put_off[t + 1] = catches_up[t] ? 1.0f : g, growth[t] = 1.0f / put_off[t + 1];
        r[t] = step.r * put_off[t + 1], a[t] = step.a * put_off[t];
        k[t] = step.k * growth[t], b[t] = step.b * growth[t];
        d[t] = step.d, v[t] = step.v;
    }

    // Computes u and y. The state has its keys in rows.
    void forward(State& state, Upcoming& upcoming) {
        u[0] = state.sum_rows(a[0]);
        for (int tile = 0; tile < TILES; tile++)
            for (int t = 0; t < length; t++) {
                if (catches_up[t]) state.decay(IN_ROWS, tile, owed[t]);
                state.advance<4>(tile, {b[t], u[t]}, {k[t], v[t]}, {r[t], y[t]}, {a[t + 1], u[t + 1]},
                                 upcoming);
            }
    }

    // Takes u, dy and the state before the chunk. The state's gradient, in both layouts, goes back to there.
    void backward(State& state, State& by_value, State& by_key, Upcoming& upcoming) {
        for (int tile = 0; tile < TILES; tile++) {
            for (int t = length - 1; t >= 0; t--) {
                if (catches_up[t + 1]) by_value.decay(IN_ROWS, tile, owed[t + 1]);
                by_value.advance<8>(tile, {a[t + 1], h[t + 1]}, {r[t], dy[t]}, {b[t], h[t]}, {k[t], dv[t]},
                                    upcoming);
            }
            if (catches_up[0]) by_value.decay(IN_ROWS, tile, owed[0]);
            by_value.add(tile, {a[0], h[0]});
        }
        for (int tile = 0; tile < TILES; tile++) {
            for (int t = length - 1; t >= 0; t--) {
                if (catches_up[t + 1]) by_key.decay(IN_COLUMNS, tile, owed[t + 1]);
                by_key.advance<8>(tile, {h[t + 1], a[t + 1]}, {dy[t], r[t]}, {v[t], dk[t]}, {u[t], db[t]},
                                  upcoming);
            }
            if (catches_up[0]) by_key.decay(IN_COLUMNS, tile, owed[0]);
            by_key.add(tile, {h[0], a[0]});
        }
        running = state.sum_rows_times(by_key), da[0] = state.sum_rows(h[0]);
        for (int tile = 0; tile < TILES; tile++)
            for (int t = 0; t < length; t++) {
                if (catches_up[t]) state.decay(IN_COLUMNS, tile, owed[t]);
                state.advance<8>(tile, {u[t], b[t]}, {v[t], k[t]}, {dy[t], dr[t]}, {h[t + 1], da[t + 1]},
                                 upcoming);
            }
    }

    INLINE Step gradients(int t) {
        // Where d is 0, so is this sum, but for rounding that a large w would blow up.
        const Head of_log_d = masked(running - a[t] * da[t], d[t]);
        running = of_log_d + b[t] * db[t] + k[t] * dk[t] - r[t] * dr[t];
        return {dr[t] * put_off[t + 1], of_log_d,         dk[t] * growth[t], dv[t],
                da[t] * put_off[t],     db[t] * growth[t]};
    }

   private:
    int length;
    bool catches_up[CHUNK + 1];
    Head put_off[CHUNK + 1], growth[CHUNK], owed[CHUNK];  // g before each step, 1 / g after it, and g in full
    Head r[CHUNK], d[CHUNK], k[CHUNK], v[CHUNK], a[CHUNK + 1], b[CHUNK];
    Head h[CHUNK + 1], dr[CHUNK], dk[CHUNK], dv[CHUNK], da[CHUNK + 1], db[CHUNK], running;
};

// What the forward pass keeps of every CHUNK tokens.
struct Saved {
    float state[N][N];
    float u[CHUNK][N];
};

// The tokens of a chunk. Sequences are [rows][tokens][heads][N].
struct Span {
    int64_t task, first;  // A task is one head of one row.
    int length;
    bool restarts;
    int64_t start, stride;

    INLINE int64_t at(int t) const { return start + t * stride; }
    template <class... T>
    void expect(Upcoming& upcoming, const T*... sequences) const {
        (upcoming.add(sequences, start, N, length, stride), ...);
    }
};

// Memory that each thread keeps. It would not fit the stacks of some.
template <class T>
T& thread_room() {
    static thread_local const std::unique_ptr<T> room(new T);
    return *room;
}

// Takes one task through its chunks. A `Layer` supplies the steps and takes the results:
//
//     forward:    Step read(span, t)                       void write(span, t, y)
//     backward:   Step read(span, t), Head dy(span, t)     void write(span, t, gradients)
//     both:       void expect(span, upcoming)
//
// States are [tasks][N][N], and null stands for zeros, or for a result that is not wanted.
struct Rows {
    int64_t rows, tokens, heads;
    const bool* reset;     // [rows][tokens], or null
    const float* initial;  // [heads][N][N]: the state that a reset goes back to
    Saved* saved;          // [tasks][chunks]

    template <class Layer>
    void forward(Layer& layer, int64_t task, const float* first_state, float* last_state) const {
        auto& [chunk, state, by_value, by_key, upcoming] = thread_room<Room>();
        state.read(IN_ROWS, own(first_state, task));
        for (Span span = starting(task, 0), next; span.task == task; span = next) {
            const int64_t end = span.first + span.length;
            next = end < tokens ? starting(task, end) : starting(task + 1, 0);
            expect(layer, next, upcoming);
            if (span.restarts) state.read(IN_ROWS, own(initial, task % heads));
            if (saved && span.first % CHUNK == 0) state.write(IN_ROWS, *saved_of(span).state);
            chunk.start(span.length);
            for (int t = 0; t < span.length; t++) chunk.set(t, layer.read(span, t));
            chunk.forward(state, upcoming);
            for (int t = 0; t < span.length; t++) layer.write(span, t, chunk.y[t]);
            if (!saved) continue;
            std::memcpy(saved_of(span).u[span.first % CHUNK], chunk.u, span.length * sizeof(Head));
            if (end == tokens && end % CHUNK)  // Nothing reads the rest, but an operator's result is defined.
                std::memset(saved_of(span).u[end % CHUNK], 0, (CHUNK - end % CHUNK) * sizeof(Head));
        }
        state.write(IN_ROWS, own(last_state, task));
    }

    // `d_initial` gets each task's own part added.
    template <class Layer>
    void backward(Layer& layer, int64_t task, const float* d_last, float* d_first, float* d_initial) const {
        auto& [chunk, state, by_value, by_key, upcoming] = thread_room<Room>();
        by_value.read(IN_ROWS, own(d_last, task)), by_key.read(IN_COLUMNS, own(d_last, task));
        for (Span span = ending(task, tokens), next; span.task == task; span = next) {
            next = span.first ? ending(task, span.first) : ending(task + 1, tokens);
            expect(layer, next, upcoming);
            state.read(IN_COLUMNS, span.restarts ? own(initial, task % heads) : *saved_of(span).state);
            chunk.start(span.length);
            for (int t = 0; t < span.length; t++) {
                chunk.set(t, layer.read(span, t));
                chunk.u[t] = Head(saved_of(span).u[span.first % CHUNK + t]), chunk.dy[t] = layer.dy(span, t);
            }
            chunk.backward(state, by_value, by_key, upcoming);
            for (int t = 0; t < span.length; t++) layer.write(span, t, chunk.gradients(t));
            if (!span.restarts) continue;
            for (int i = 0; d_initial && i < N * Head::PARTS; i++) {
                float* place = own(d_initial, task) + i * LANES;
                store(place, load(place) + by_key.at(i / Head::PARTS, i % Head::PARTS));
            }
            by_value.read(IN_ROWS, nullptr), by_key.read(IN_COLUMNS, nullptr);
        }
        by_key.write(IN_COLUMNS, own(d_first, task));
    }

    struct Room {
        Chunk chunk;
        State state, by_value, by_key;
        Upcoming upcoming;
    };

    template <class T>
    static T* own(T* states, int64_t index) {
        return states ? states + index * N * N : nullptr;
    }

    Saved& saved_of(const Span& span) const {
        return saved[span.task * ((tokens + CHUNK - 1) / CHUNK) + span.first / CHUNK];
    }

    bool restarts(int64_t task, int64_t token) const {
        return reset && task < rows * heads && reset[task / heads * tokens + token];
    }

    // A chunk starts at each multiple of CHUNK, and at each reset.
    Span starting(int64_t task, int64_t first) const {
        int64_t end = first + 1;
        while (end < tokens && end % CHUNK && !restarts(task, end)) end++;
        const int64_t start = ((task / heads * tokens + first) * heads + task % heads) * N;
        return {task, first, int(end - first), restarts(task, first), start, heads * N};
    }

    Span ending(int64_t task, int64_t end) const {
        int64_t first = end - 1;
        while (first % CHUNK && !restarts(task, first)) first--;
        return starting(task, first);
    }

    template <class Layer>
    void expect(const Layer& layer, const Span& span, Upcoming& upcoming) const {
        upcoming.clear();
        if (span.task == rows * heads) return;
        layer.expect(span, upcoming);
        if (saved) upcoming.add(&saved_of(span), 0, 1);
    }
};

}  // namespace recurrence
}  // namespace
