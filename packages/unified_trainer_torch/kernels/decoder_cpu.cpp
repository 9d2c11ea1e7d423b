// A decoder's work between its matrix products, on a CPU. layers/elementwise.py has the plain formulas.
// Widths are multiples of BLOCK. A backward pass computes the forward values again.
#include <algorithm>
#include <cmath>
#include <vector>

#include "matrix.h"
typedef SCALAR scalar;

namespace {

constexpr int64_t BLOCK = 32;

// Calls `body(first, end)` for parts of `size` each.
template <class Body>
int for_each_part(ParallelFor threads, int64_t count, int64_t size, Body body) {
    return for_each(threads, (count + size - 1) / size,
                    [=](int64_t task) { body(task * size, std::min(count, (task + 1) * size)); });
}

template <bool adds>
void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c) {
    constexpr int ROWS = LANES == 16 ? 8 : 4;
    for (int64_t j = 0; j < columns; j += 2 * LANES)
        for (int64_t i = 0; i < rows; i += ROWS)
            multiply_tile<ROWS, 2>(inner, a.from(i), b.from(0, j), c.from(i, j), adds);
}

template <class Term>
INLINE float sum(int64_t count, Term term) {
    vec sums = {};
    for (int64_t i = 0; i < count; i += LANES) sums += term(i);
    return total(sums);
}

INLINE float largest(vec x) {
    float values[LANES];
    store(values, x);
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) values[i] = std::max(values[i], values[i + half]);
    return values[0];
}

}  // namespace

struct Norm {
    int64_t tokens, width;
    double eps;
    const float *x, *weight;
    float* y;          // In the backward pass, its gradient
    float *dx, *sums;  // The weight's gradient, as [blocks][width]

    float scale_of(const float* row) const {
        const float squares = sum(width, [=](int64_t i) { return load(row + i) * load(row + i); });
        return 1 / std::sqrt(squares / width + float(eps));
    }
};

extern "C" int norm_forward(const Norm* n, ParallelFor threads) {
    return for_each_part(threads, n->tokens, BLOCK, [n = *n](int64_t first, int64_t end) {
        for (int64_t at = first * n.width; at < end * n.width; at += n.width) {
            const float scale = n.scale_of(n.x + at);
            for (int64_t i = 0; i < n.width; i += LANES)
                store(n.y + at + i, load(n.x + at + i) * scale * load(n.weight + i));
        }
    });
}

extern "C" int norm_backward(const Norm* n, ParallelFor threads) {
    return for_each_part(threads, n->tokens, BLOCK, [n = *n](int64_t first, int64_t end) {
        float* sums = n.sums + first / BLOCK * n.width;
        for (int64_t at = first * n.width; at < end * n.width; at += n.width) {
            const float scale = n.scale_of(n.x + at);
            const auto normal = [&](int64_t i) { return load(n.x + at + i) * scale; };
            const auto of_normal = [&](int64_t i) { return load(n.y + at + i) * load(n.weight + i); };
            const float along = sum(n.width, [&](int64_t i) { return of_normal(i) * normal(i); }) / n.width;
            for (int64_t i = 0; i < n.width; i += LANES) {
                store(sums + i, load(sums + i) + load(n.y + at + i) * normal(i));
                store(n.dx + at + i, (of_normal(i) - normal(i) * along) * scale);
            }
        }
    });
}

struct Gate {
    int64_t count;
    const scalar *gate, *up;
    scalar* y;  // In the backward pass, its gradient
    scalar *d_gate, *d_up;
};

extern "C" int gate_forward(const Gate* g, ParallelFor threads) {
    return for_each_part(threads, g->count, 4096, [g = *g](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i += LANES)
            store(g.y + i, load(g.gate + i) * sigmoid(load(g.gate + i)) * load(g.up + i));
    });
}

extern "C" int gate_backward(const Gate* g, ParallelFor threads) {
    return for_each_part(threads, g->count, 4096, [g = *g](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i += LANES) {
            const vec x = load(g.gate + i), open = sigmoid(x), grad = load(g.y + i) * open;
            store(g.d_gate + i, grad * load(g.up + i) * (1.0f + x * (1.0f - open)));
            store(g.d_up + i, grad * x);
        }
    });
}

struct Attention {
    int64_t rows, tokens, heads, size, kv_heads, rotation_rows;
    const scalar *q, *k, *v;
    const float *cos, *sin;  // [1 or rows][tokens][size / 2], or null
    scalar* y;               // In the backward pass, its gradient
    scalar *dq, *dk, *dv;
};

namespace {

// One head of keys and values in one row, with the heads of queries that share it. They are copied together
// in fp32, with zeros up to a whole block of tokens. Scores exist for one block of queries at a time.
class Group : Attention {
   public:
    Group(const Attention& a, int64_t task) : Attention(a), row(task / kv_heads), head(task % kv_heads) {
        read(k, kv_heads, head, keys, true);
        read(v, kv_heads, head, values, false);
        copy(size, padded, keys.turned(), turned_keys);
    }

    void forward() {
        for (int64_t own = head * sharing; own < (head + 1) * sharing; own++) {
            read(q, heads, own, queries, true);
            for (int64_t first = 0; first < padded; first += BLOCK) {
                weigh(first);
                multiply<false>(BLOCK, first + BLOCK, size, weights, values, queries.from(first));
            }
            write(y, heads, own, queries, false);
        }
    }

    void backward() {
        const Matrix turned_values = room(size, padded), of_scores = room(BLOCK, padded);
        const Matrix of_y = room(padded, size), of_keys = room(padded, size), of_values = room(padded, size);
        copy(size, padded, values.turned(), turned_values);
        for (int64_t own = head * sharing; own < (head + 1) * sharing; own++) {
            read(q, heads, own, queries, true);
            read(y, heads, own, of_y, false);
            for (int64_t first = 0, seen = BLOCK; first < padded; first += BLOCK, seen += BLOCK) {
                weigh(first);
                multiply<false>(BLOCK, size, seen, of_y.from(first), turned_values, of_scores);
                for (int64_t i = 0; i < BLOCK; i++) through_softmax(seen, weights[i], of_scores[i]);
                multiply<true>(seen, BLOCK, size, weights.turned(), of_y.from(first), of_values);
                multiply<true>(seen, BLOCK, size, of_scores.turned(), queries.from(first), of_keys);
                multiply<false>(BLOCK, seen, size, of_scores, keys, queries.from(first));
            }
            write(dq, heads, own, queries, true);
        }
        write(dk, kv_heads, head, of_keys, true);
        write(dv, kv_heads, head, of_values, false);
    }

   private:
    const int64_t row, head, sharing = heads / kv_heads, padded = (tokens + BLOCK - 1) / BLOCK * BLOCK;
    const float scale = 1 / std::sqrt(float(size));
    std::vector<std::vector<vec>> rooms;
    const Matrix queries = room(padded, size), keys = room(padded, size), values = room(padded, size);
    const Matrix turned_keys = room(size, padded), weights = room(BLOCK, padded);

    // Zeros. Rows are an odd number of vectors apart, so that a column spreads over the cache.
    Matrix room(int64_t height, int64_t width) {
        return {(float*)rooms.emplace_back(height * (width / LANES + 1)).data(), width + LANES};
    }

    // The softmax of a block of queries over the keys up to its end.
    void weigh(int64_t first) {
        const int64_t seen = first + BLOCK;
        multiply<false>(BLOCK, size, seen, queries.from(first), turned_keys, weights);
        vec lane;
        for (int i = 0; i < LANES; i++) lane[i] = i;
        for (int64_t i = 0; i < BLOCK; i++) {
            float* const x = weights[i];
            const auto score = [=](int64_t j) {
                return lane > float(first + i - j) ? splat(-INFINITY) : load(x + j);
            };
            vec highest = splat(-INFINITY);
            for (int64_t j = 0; j < seen; j += LANES) highest = score(j) > highest ? score(j) : highest;
            const float top = largest(highest);
            for (int64_t j = 0; j < seen; j += LANES) store(x + j, exp((score(j) - top) * scale));
            const float share = 1 / sum(seen, [=](int64_t j) { return load(x + j); });
            for (int64_t j = 0; j < seen; j += LANES) store(x + j, load(x + j) * share);
        }
    }

    void through_softmax(int64_t seen, const float* weight, float* grad) const {
        const float mean = sum(seen, [=](int64_t j) { return load(weight + j) * load(grad + j); });
        for (int64_t j = 0; j < seen; j += LANES)
            store(grad + j, load(weight + j) * (load(grad + j) - mean) * scale);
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
