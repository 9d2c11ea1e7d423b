// A decoder's gate, convolution and attention, on a CPU. Each backend's layers have the plain formulas.
// Widths are multiples of BLOCK. A backward pass computes the forward values again.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "matrix.h"
typedef SCALAR scalar;

namespace {

constexpr int64_t BLOCK = 32;

INLINE float largest(vec x) {
    float values[LANES];
    store(values, x);
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) values[i] = std::max(values[i], values[i + half]);
    return values[0];
}

INLINE vec within(vec key, float lowest, float highest, vec inside, vec outside) {
    const vec up_to_highest = key > highest ? outside : inside;
    return key < lowest ? outside : up_to_highest;
}

struct Activated {
    vec value, slope;
};

// Both activations are x * sigmoid(x * (a + b x^2)), since (1 + tanh(z)) / 2 is sigmoid(2 z).
INLINE Activated activate(vec x, bool is_gelu) {
    const float a = is_gelu ? 1.59576912f : 1, b = is_gelu ? 0.0713548163f : 0;
    const vec square = b * x * x, open = sigmoid(x * (a + square)), value = x * open;
    return {value, open + value * (1.0f - open) * (a + 3.0f * square)};
}

}  // namespace

// Without `up`, the two factors are the halves of each row of `gate`, and so are their gradients.
struct Gate {
    int64_t tokens, width, is_gelu;
    const scalar *gate, *up;
    scalar* y;  // In the backward pass, its gradient
    scalar *d_gate, *d_up;

    // Calls `body` with a struct that has both factors, and the place of each vector in those and in y.
    template <class Body>
    int for_each_vector(ParallelFor threads, Body body) const {
        const int64_t stride = up ? width : 2 * width;
        const Gate both =
            up ? *this : Gate{tokens, width, is_gelu, gate, gate + width, y, d_gate, d_gate + width};
        return for_each_part(threads, tokens, 1 + 4096 / width, [=](int64_t first, int64_t end) {
            for (int64_t t = first; t < end; t++)
                for (int64_t i = 0; i < both.width; i += LANES)
                    body(both, t * stride + i, t * both.width + i);
        });
    }
};

extern "C" int gate_forward(const Gate* gate, ParallelFor threads) {
    return gate->for_each_vector(threads, [](const Gate& g, int64_t in, int64_t out) {
        fetch_ahead(g.gate + in, g.up + in, g.y + out);
        store(g.y + out, activate(load(g.gate + in), g.is_gelu).value * load(g.up + in));
    });
}

extern "C" int gate_backward(const Gate* gate, ParallelFor threads) {
    return gate->for_each_vector(threads, [](const Gate& g, int64_t in, int64_t out) {
        fetch_ahead(g.gate + in, g.up + in, g.y + out, g.d_gate + in, g.d_up + in);
        const auto [value, slope] = activate(load(g.gate + in), g.is_gelu);
        store(g.d_gate + in, load(g.y + out) * load(g.up + in) * slope);
        store(g.d_up + in, load(g.y + out) * value);
    });
}

// SiLU after a causal convolution of each channel. Tokens are counted through all rows.
struct Convolution {
    int64_t tokens, width, size;
    const scalar* x;
    const float* taps;     // [size][width], from the current token backwards
    const int32_t* reach;  // How many taps lie within each token's document
    float* y;              // In the backward pass, its gradient
    scalar* dx;
    float *d_taps, *d_mixed;  // The second is scratch of y's size.

    INLINE Activated at(int64_t t, int64_t i) const {
        vec mixed = {};
        for (int64_t back = 0; back < reach[t]; back++)
            mixed += load(x + (t - back) * width + i) * load(taps + back * width + i);
        return activate(mixed, false);
    }
};

extern "C" int convolution_forward(const Convolution* c, ParallelFor threads) {
    return for_each_part(threads, c->tokens, BLOCK, [c = *c](int64_t first, int64_t end) {
        for (int64_t t = first; t < end; t++)
            for (int64_t i = 0; i < c.width; i += LANES) store(c.y + t * c.width + i, c.at(t, i).value);
    });
}

extern "C" int convolution_backward(const Convolution* c, ParallelFor threads) {
    const int64_t blocks = (c->tokens + BLOCK - 1) / BLOCK, taps = c->size * c->width;
    std::vector<float> sums(blocks * taps);
    const auto to_taps = [c = *c, &sums](int64_t first, int64_t end) {
        for (int64_t t = first; t < end; t++)
            for (int64_t i = 0; i < c.width; i += LANES) {
                const vec grad = load(c.y + t * c.width + i) * c.at(t, i).slope;
                store(c.d_mixed + t * c.width + i, grad);
                float* sum = sums.data() + first / BLOCK * c.size * c.width + i;
                for (int64_t back = 0; back < c.reach[t]; back++, sum += c.width)
                    store(sum, load(sum) + grad * load(c.x + (t - back) * c.width + i));
            }
    };
    const auto to_inputs = [c = *c](int64_t first, int64_t end) {
        for (int64_t t = first; t < end; t++)
            for (int64_t i = 0; i < c.width; i += LANES) {
                vec grad = {};
                for (int64_t later = t; later < c.tokens && later - t < c.reach[later]; later++)
                    grad += load(c.d_mixed + later * c.width + i) * load(c.taps + (later - t) * c.width + i);
                store(c.dx + t * c.width + i, grad);
            }
    };
    if (const int error = for_each_part(threads, c->tokens, BLOCK, to_taps)) return error;
    add_rows(sums.data(), blocks, taps, taps, c->d_taps);
    return for_each_part(threads, c->tokens, BLOCK, to_inputs);
}

struct Attention {
    int64_t rows, tokens, heads, size, kv_heads, rotation_rows, window;
    const scalar *q, *k, *v;
    const float *cos, *sin;  // [1 or rows][tokens][size / 2], or null
    const int32_t* reach;    // [rows][tokens]: how many keys each query sees, back from its own
    const int32_t* prefix;   // [rows]: the first keys, which fill the rest of a later query's window. Or null
    const float* sinks;      // Each head's score for a key without a value, or null
    const scalar* dy;        // Each pass has only one of these two.
    scalar *y, *dq, *dk, *dv;
    float* d_sinks;  // [rows][heads]
};

namespace {

// So many keys from `start` on, whose scores begin at `column`.
struct Span {
    int64_t start, count, column;

    int64_t end() const { return column + count; }
};
// The keys of a block of queries: those up to its own, and any of a shared prefix that lie before them.
using Spans = std::array<Span, 2>;

// One head of keys and values in one row, with the heads of queries that share it. They are copied together
// in fp32, with zeros up to a whole block of tokens. Scores exist for one block of queries at a time,
// and for the blocks of keys that it sees.
class Group : Attention {
   public:
    Group(const Attention& a, int64_t task) : Attention(a), row(task / kv_heads), head(task % kv_heads) {
        read(k, kv_heads, head, keys, true);
        read(v, kv_heads, head, values, false);
        copy(size, padded, keys.turned(), turned_keys);
    }

    // Fetches what one head of queries writes, and what the next reads, which may be in the next task.
    void expect(int64_t own) {
        const auto add = [this](int64_t count, int64_t index, auto*... arrays) {
            const int64_t start = (index / count * tokens * count + index % count) * size;
            if (index < rows * count) (upcoming.add(arrays, start, size, tokens, count * size), ...);
        };
        upcoming.clear();
        add(heads, row * heads + own, dy ? dq : y), add(heads, row * heads + own + 1, q, dy);
        if ((own + 1) % sharing) return;
        if (dy) add(kv_heads, row * kv_heads + head, dk, dv);
        add(kv_heads, row * kv_heads + head + 1, k, v);
    }

    void forward() {
        for (int64_t own = head * sharing; own < (head + 1) * sharing; own++) {
            expect(own);
            read(q, heads, own, queries, true);
            for (int64_t first = 0; first < padded; first += BLOCK) {
                const Spans spans = weigh(own, first);
                mix(spans, weights, values, queries.from(first));
            }
            write(y, heads, own, queries, false);
        }
    }

    void backward() {
        const Matrix turned_values = room(size, padded), of_scores = room(BLOCK, padded);
        const Matrix of_y = room(padded, size), of_keys = room(padded, size), of_values = room(padded, size);
        copy(size, padded, values.turned(), turned_values);
        for (int64_t own = head * sharing; own < (head + 1) * sharing; own++) {
            expect(own);
            read(q, heads, own, queries, true);
            read(dy, heads, own, of_y, false);
            if (sinks) d_sinks[row * heads + own] = 0;
            for (int64_t first = 0; first < padded; first += BLOCK) {
                const Spans spans = weigh(own, first);
                const Matrix block = queries.from(first), of_block = of_y.from(first);
                score(spans, of_block, turned_values, of_scores);
                for (int64_t i = 0; i < BLOCK; i++) {
                    const float mean = through_softmax(spans[1].end(), weights[i], of_scores[i]);
                    if (sinks) d_sinks[row * heads + own] -= sink_weights[i] * mean;
                }
                spread(spans, weights, of_block, of_values);
                spread(spans, of_scores, block, of_keys);
                mix(spans, of_scores, keys, block);
            }
            write(dq, heads, own, queries, true);
        }
        write(dk, kv_heads, head, of_keys, true);
        write(dv, kv_heads, head, of_values, false);
    }

   private:
    const int64_t row, head, sharing = heads / kv_heads, padded = (tokens + BLOCK - 1) / BLOCK * BLOCK;
    const int64_t shared = prefix ? prefix[row] : 0;
    const float scale = 1 / std::sqrt(float(size));
    std::vector<std::vector<vec>> rooms;
    const Matrix queries = room(padded, size), keys = room(padded, size), values = room(padded, size);
    const Matrix turned_keys = room(size, padded), weights = room(BLOCK, padded);
    float sink_weights[BLOCK];
    mutable Upcoming upcoming;

    // Zeros. Rows are an odd number of vectors apart, so that a column spreads over the cache.
    Matrix room(int64_t height, int64_t width) {
        return {(float*)rooms.emplace_back(height * (width / LANES + 1)).data(), width + LANES};
    }

    // The first key that a query sees in its document. It never lies before that of an earlier query.
    int64_t earliest(int64_t query) const {
        const int64_t token = std::min(query, tokens - 1);
        return token + 1 - reach[row * tokens + token];
    }

    // The first key that a query sees in the shared prefix, or that prefix's end if it sees none.
    int64_t earliest_shared(int64_t query) const {
        return query < shared ? shared : std::min(shared, shared - window + query + 1 - earliest(query));
    }

    Spans spans_of(int64_t first) const {
        const int64_t start = earliest(first) / BLOCK * BLOCK, count = first + BLOCK - start;
        const int64_t from = std::max<int64_t>(0, shared - window) / BLOCK * BLOCK;
        const int64_t to = first + BLOCK > shared ? std::min(start, (shared + BLOCK - 1) / BLOCK * BLOCK) : 0;
        return {{{start, count, 0}, {from, std::max<int64_t>(0, to - from), count}}};
    }

    // Multiplies a block of queries with each key.
    void score(const Spans& spans, Matrix block, Matrix turned, Matrix to) const {
        for (const auto& [start, count, column] : spans)
            multiply_in_cache<false>(BLOCK, size, count, block, turned.from(0, start), to.from(0, column),
                                     upcoming);
    }

    // Gives each query a weighted sum over the keys.
    void mix(const Spans& spans, Matrix factors, Matrix by_key, Matrix to) const {
        multiply_in_cache<false>(BLOCK, spans[0].count, size, factors, by_key.from(spans[0].start), to,
                                 upcoming);
        if (const auto [start, count, column] = spans[1]; count)
            multiply_in_cache<true>(BLOCK, count, size, factors.from(0, column), by_key.from(start), to,
                                    upcoming);
    }

    // Adds to each key a weighted sum over the queries.
    void spread(const Spans& spans, Matrix factors, Matrix block, Matrix to) const {
        for (const auto& [start, count, column] : spans)
            multiply_in_cache<true>(count, BLOCK, size, factors.from(0, column).turned(), block,
                                    to.from(start), upcoming);
    }

    // Takes the softmax of a block of queries into `weights`, and returns its keys.
    Spans weigh(int64_t own, int64_t first) {
        const Spans spans = spans_of(first);
        const int64_t seen = spans[1].end();
        score(spans, queries.from(first), turned_keys, weights);
        const float sink = sinks ? sinks[own] : -INFINITY, last_shared = shared - 1;
        vec lane;
        for (int i = 0; i < LANES; i++) lane[i] = i;
        for (int64_t i = 0; i < BLOCK; i++) {
            float* const x = weights[i];
            const float lowest = earliest(first + i), highest = first + i;
            const float lowest_shared = earliest_shared(first + i);
            vec tops = splat(sink), sums = {};
            for (const auto& [start, count, column] : spans)
                for (int64_t j = 0; j < count; j += LANES) {
                    const vec key = lane + float(start + j), product = load(x + column + j) * scale;
                    vec kept = within(key, lowest, highest, product, splat(-INFINITY));
                    if (start + j < shared) kept = within(key, lowest_shared, last_shared, product, kept);
                    store(x + column + j, kept), tops = kept > tops ? kept : tops;
                }
            const float top = largest(tops), of_sink = sinks ? std::exp(sink - top) : 0;
            for (int64_t j = 0; j < seen; j += LANES) {
                const vec weight = exp(load(x + j) - top);
                store(x + j, weight), sums += weight;
            }
            const float share = 1 / (total(sums) + of_sink);
            for (int64_t j = 0; j < seen; j += LANES) store(x + j, load(x + j) * share);
            sink_weights[i] = of_sink * share;
        }
        return spans;
    }

    // Turns the weights' gradient into that of the products, and returns its weighted mean.
    float through_softmax(int64_t seen, const float* weight, float* grad) const {
        const float mean = sum(seen, [=](int64_t j) { return load(weight + j) * load(grad + j); });
        for (int64_t j = 0; j < seen; j += LANES)
            store(grad + j, load(weight + j) * (load(grad + j) - mean) * scale);
        return mean;
    }

    void read(const scalar* from, int64_t count, int64_t own, Matrix to, bool turns) const {
        for (int64_t t = 0; t < tokens; t++)
            turn(from + ((row * tokens + t) * count + own) * size, to[t], t, turns ? 1 : 0);
    }

    void write(scalar* to, int64_t count, int64_t own, Matrix from, bool turns_back) const {
        for (int64_t t = 0; t < tokens; t++)
            turn(from[t], to + ((row * tokens + t) * count + own) * size, t, turns_back ? -1 : 0);
    }

    template <class From, class To>
    INLINE void turn(const From* from, To* to, int64_t token, float direction) const {
        const int64_t half = size / 2, angles = ((rotation_rows > 1 ? row * tokens : 0) + token) * half;
        for (int64_t i = 0; i < half; i += LANES) {
            const vec first = load(from + i), second = load(from + half + i);
            if (cos && direction) {
                const vec c = load(cos + angles + i), s = load(sin + angles + i) * direction;
                store(to + i, first * c - second * s), store(to + half + i, second * c + first * s);
            } else {
                store(to + i, first), store(to + half + i, second);
            }
        }
    }
};

}  // namespace

extern "C" int attention_forward(const Attention* a, ParallelFor threads) {
    return for_each(threads, a->rows * a->kv_heads, [a](int64_t task) { Group(*a, task).forward(); });
}

extern "C" int attention_backward(const Attention* a, ParallelFor threads) {
    return for_each(threads, a->rows * a->kv_heads, [a](int64_t task) { Group(*a, task).backward(); });
}
