// What generation spends its time on: products of a few tokens with matrices as they are stored, norms, and
// attention over a cache. A token's result depends neither on the call's other tokens nor on the threads.
#include <algorithm>
#include <cmath>
#include <vector>

#include "unpack.h"

namespace {

// A tile is a band of a matrix's rows by some tokens. Its sums stay in registers, of which AVX2 has only 16.
constexpr int BAND = 4, TILE_TOKENS = LANES == 8 ? 3 : 6, LINE = 64;
constexpr int64_t PANEL = 4 * BAND;  // The rows of one task
constexpr int64_t DEPTH = 768;       // The most columns at a time, so that a tile's tokens stay in the cache

typedef float quad __attribute__((vector_size(4 * BAND)));

struct fp16 {
    uint16_t bits;
};

int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

INLINE vec widened(const float* from) { return load(from); }

INLINE vec widened(const bf16* from) {
#if NATIVE_LANES == 16
    return (vec)((words)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
#elif NATIVE_LANES == 8  // One shuffle, which leaves the multipliers free
    const __m256i places = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080,
                                             0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), places);
#else
    return load(from);
#endif
}

INLINE vec widened(const fp16* from) {
#if NATIVE_LANES == 16
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif NATIVE_LANES == 8
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__) && LANES == 4
    vec x;
    asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(read<halves>(from)));
    return x;
#else
    const words half = __builtin_convertvector(read<halves>(from), words), bits = (words)from_fp16(half);
    return (vec)((half & 0x7C00) == 0x7C00 ? bits | 0x7F800000 : bits);
#endif
}

// Returns the total of each of a band's vectors.
INLINE quad totals(const vec (&sums)[BAND]) {
    const auto folded = [](vec x, vec y) { return interleave<0, BAND>(x, y) + interleave<2, BAND>(x, y); };
    const vec parts = folded(folded(sums[0], sums[2]), folded(sums[1], sums[3]));
    quad quads[LANES / BAND];
    std::memcpy(quads, &parts, sizeof parts);
    UNROLLED for (int i = 1; i < LANES / BAND; i++) quads[0] += quads[i];
    return quads[0];
}

// Memory that is needed next. It is fetched at an even pace, while the arithmetic goes on.
struct Upcoming {
    const char* next;
    int64_t pace;  // The bytes for each vector of a tile's columns
};

// Writes or adds to y the products of some tokens with `count` rows, of which there are at most a band.
template <int TOKENS, class Weight>
INLINE void multiply_band(int64_t depth, Matrix x, const Weight* rows, int64_t apart, int64_t count, Matrix y,
                          bool adds, Upcoming& upcoming) {
    const Weight* band[BAND];
    UNROLLED for (int i = 0; i < BAND; i++) band[i] = rows + std::min<int64_t>(i, count - 1) * apart;
    vec sums[TOKENS][BAND] = {};
    const char* next = upcoming.next;
    for (int64_t k = 0; k < depth; k += LANES, next += upcoming.pace) {
        UNROLLED for (size_t at = 0; at < BAND * LANES * sizeof(Weight); at += LINE)
            __builtin_prefetch(next + at, 0, 2);
        vec tokens[TOKENS];
        UNROLLED for (int t = 0; t < TOKENS; t++) tokens[t] = load(x[t] + k);
        UNROLLED for (int i = 0; i < BAND; i++) {
            vec weights = widened(band[i] + k);
#if NATIVE_LANES
            asm("" : "+v"(weights));  // Or the compiler would load it again for each token.
#endif
            UNROLLED for (int t = 0; t < TOKENS; t++) sums[t][i] += tokens[t] * weights;
        }
    }
    upcoming.next = next;
    UNROLLED for (int t = 0; t < TOKENS; t++) {
        quad products = totals(sums[t]);
        if (count >= BAND) {
            if (adds) products += read<quad>(y[t]);
            std::memcpy(y[t], &products, sizeof products);
        } else {
            for (int i = 0; i < count; i++) y[t][i] = adds ? y[t][i] + products[i] : products[i];
        }
    }
}

// The same for any number of rows, and for up to a tile's tokens.
template <class Weight, int TOKENS = TILE_TOKENS>
__attribute__((noinline)) void multiply_rows(int64_t tokens, int64_t depth, Matrix x, const Weight* rows,
                                             int64_t apart, int64_t count, Matrix y, bool adds,
                                             Upcoming& upcoming) {
    if constexpr (TOKENS > 1)
        if (tokens < TOKENS)
            return multiply_rows<Weight, TOKENS - 1>(tokens, depth, x, rows, apart, count, y, adds, upcoming);
    for (int64_t i = 0; i < count; i += BAND)
        multiply_band<TOKENS>(depth, x, rows + i * apart, apart, count - i, y.from(0, i), adds, upcoming);
}

// y = x @ rows.T, or y += that. Meanwhile it fetches so many bytes from `next` on.
template <class Weight>
void multiply(int64_t tokens, int64_t columns, Matrix x, const Weight* rows, int64_t count, Matrix y,
              const void* next, int64_t bytes, bool adds = false) {
    const int64_t tiles = parts_of(tokens, TILE_TOKENS);
    const int64_t depth = parts_of(parts_of(columns, parts_of(columns, DEPTH)), 16) * 16;
    Upcoming upcoming{(const char*)next, parts_of(bytes, tiles * parts_of(count, BAND) * columns / LANES)};
    for (int64_t tile = 0, first = 0; tile < tiles; tile++) {
        const int64_t own = (tokens - first) / (tiles - tile);
        for (int64_t k = 0; k < columns; k += depth)
            multiply_rows(own, std::min(depth, columns - k), x.from(first, k), rows + k, columns, count,
                          y.from(first), adds || k > 0, upcoming);
        first += own;
    }
}

// Returns a thread's own room for so many floats.
float* room_for(int64_t count) {
    static thread_local std::vector<vec> room;
    room.resize(std::max<size_t>(room.size(), parts_of(count, LANES)));
    return (float*)room.data();
}

}  // namespace

// y = x @ matrix.T, where the columns are a multiple of 16. A matrix with 16 or 32 `bits` is dense, and has
// the type `scale_type`. With `ends`, it is a stack of matrices, each for the tokens up to its end.
struct StoredProduct {
    int64_t tokens;
    float *x, *y;
    const uint8_t* data;
    const int32_t* ends;
    int64_t groups;
    PackedMatrix matrix;     // Without its data
    int64_t rank;            // 0, or a multiple of 16 for a single matrix
    const float *down, *up;  // An adapter, which adds x @ down.T @ up.T

    void multiply_panel(int64_t group, int64_t row, Matrix low) const {
        PackedMatrix m = matrix;
        m.data = data + group * m.rows * m.row_bytes;
        const int64_t first = group ? ends[group - 1] : 0, own = (ends ? ends[group] : tokens) - first;
        const int64_t count = std::min(PANEL, m.rows - row);
        const Matrix out = Matrix{y, m.rows}.from(first, row);
        const uint8_t* const panel = m.data + row * m.row_bytes;
        const auto by = [&](const auto* weights, int64_t at, int64_t height) {
            multiply(own, m.columns, Matrix{x, m.columns}.from(first), weights, height, out.from(0, at),
                     panel + (at + PANEL) * m.row_bytes, height * m.row_bytes);
        };
        if (m.bits == 32) {
            by((const float*)panel, 0, count);
        } else if (m.bits == 16) {
            m.scale_type == BFLOAT16 ? by((const bf16*)panel, 0, count) : by((const fp16*)panel, 0, count);
        } else {
            const int64_t height = own <= TILE_TOKENS ? BAND : PANEL;
            float* const room = room_for(height * m.columns);
            for (int64_t at = 0; at < count; at += height) {
                unpack_rows(m, row + at, std::min(height, count - at), room);
                by(room, at, std::min(height, count - at));
            }
        }
        const float* const factor = up + row * rank;
        if (rank) multiply(own, rank, low, factor, count, out, factor + PANEL * rank, 4 * PANEL * rank, true);
    }
};

extern "C" int stored_product(const StoredProduct* p, ParallelFor threads) {
    const int64_t panels = parts_of(p->matrix.rows, PANEL), columns = p->matrix.columns;
    std::vector<vec> room(p->tokens * p->rank / LANES);
    const Matrix low{(float*)room.data(), p->rank};
    const auto to_low = [&](int64_t band) {
        const float* const rows = p->down + band * BAND * columns;
        multiply(p->tokens, columns, {p->x, columns}, rows, BAND, low.from(0, band * BAND), rows + BAND * columns,
                 4 * BAND * columns);
    };
    if (p->rank && for_each(threads, p->rank / BAND, to_low)) return 1;
    std::vector<int64_t> used;
    for (int64_t group = 0; group < p->groups; group++)
        if ((p->ends ? p->ends[group] : p->tokens) > (group ? p->ends[group - 1] : 0)) used.push_back(group);
    return for_each(threads, used.size() * panels,
                    [&](int64_t task) { p->multiply_panel(used[task / panels], task % panels * PANEL, low); });
}

// An RMS norm of so few tokens that one thread is quickest. The width is a multiple of 16.
struct FewNorms {
    int64_t tokens, width;
    double eps, offset;  // The second is added to the weight.
    const float *x, *weight;
    float* y;
};

extern "C" int few_norms(const FewNorms* n, ParallelFor) {
    for (int64_t at = 0; at < n->tokens * n->width; at += n->width) {
        vec squares = {};
        for (int64_t i = at; i < at + n->width; i += LANES) squares += load(n->x + i) * load(n->x + i);
        const float scale = 1 / std::sqrt(total(squares) / n->width + float(n->eps));
        for (int64_t i = 0; i < n->width; i += LANES)
            store(n->y + at + i, load(n->x + at + i) * scale * (load(n->weight + i) + float(n->offset)));
    }
    return 0;
}

// Rotates the queries and keys, writes the keys and values into the cache, and attends. The head size is a
// multiple of 16.
struct CachedAttention {
    int64_t rows, tokens, heads, size, kv_heads, capacity, window;
    Type type;               // Of the cache: FLOAT32 or BFLOAT16
    const int32_t* starts;   // The tokens that each row has seen
    const float *q, *k, *v;  // [rows][tokens][heads][size]
    const float *cos, *sin;  // [rows][tokens][size / 2], or null
    const float* sinks;      // Each head's score for a key without a value, or null
    void *keys, *values;     // [rows][kv_heads][capacity][size]
    float* y;

    // `token` counts through all rows.
    void rotate(const float* __restrict from, int64_t token, float* __restrict to) const {
        if (!cos) return (void)std::copy_n(from, size, to);
        const int64_t half = size / 2;
        for (int64_t i = 0; i < half; i++) {
            const float c = cos[token * half + i], s = sin[token * half + i];
            to[i] = from[i] * c - from[half + i] * s, to[half + i] = from[half + i] * c + from[i] * s;
        }
    }

    template <class Scalar>
    void write(int64_t row, int64_t head) const {
        float* const key = room_for(size);
        for (int64_t t = 0; t < tokens; t++) {
            const int64_t token = row * tokens + t, from = (token * kv_heads + head) * size;
            const int64_t to = ((row * kv_heads + head) * capacity + starts[row] + t) * size;
            rotate(k + from, token, key);
            for (int64_t i = 0; i < size; i += LANES)
                store((Scalar*)keys + to + i, load(key + i)), store((Scalar*)values + to + i, load(v + from + i));
        }
    }

    template <class Scalar>
    void attend(int64_t row, int64_t head, int64_t t) const {
        const int64_t end = starts[row] + t + 1, seen = std::min(end, window), token = row * tokens + t;
        const int64_t first = ((row * kv_heads + head / (heads / kv_heads)) * capacity + end - seen) * size;
        const Scalar *const own_keys = (Scalar*)keys + first, *const own_values = (Scalar*)values + first;
        float *const query = room_for(size + seen + LANES), *const weights = query + size;
        rotate(q + (token * heads + head) * size, token, query);
        multiply(1, size, {query, size}, own_keys, seen, {weights, seen}, own_values, seen * size * sizeof(Scalar));
        const float share = exponentiate(weights, seen, sinks ? sinks[head] : -INFINITY);
        float* const out = y + (token * heads + head) * size;
        const Scalar* const next = own_keys + capacity * size;  // The keys of the next head
        int64_t i = 0;
        for (; i + 4 * LANES <= size; i += 4 * LANES)
            mix<4>(weights, seen, own_values + i, share, out + i, next + i);
        for (; i < size; i += LANES) mix<1>(weights, seen, own_values + i, share, out + i, next + i);
    }

    // Turns products into a softmax's terms, and returns one over their sum.
    float exponentiate(float* x, int64_t count, float sink) const {
        const float scale = 1 / std::sqrt(float(size));
        store(x + count, splat(-INFINITY));
        vec tops = splat(sink), sums = {};
        for (int64_t j = 0; j < count; j += LANES) {
            const vec score = load(x + j) * scale;
            store(x + j, score), tops = score > tops ? score : tops;
        }
        float top = sink;
        for (int i = 0; i < LANES; i++) top = std::max(top, tops[i]);
        for (int64_t j = 0; j < count; j += LANES) {
            const vec term = exp(load(x + j) - top);
            store(x + j, term), sums += term;
        }
        return 1 / (total(sums) + std::exp(sink - top));
    }

    template <int VECTORS, class Scalar>
    INLINE void mix(const float* weights, int64_t count, const Scalar* from, float share, float* to,
                    const Scalar* next) const {
        vec sums[VECTORS] = {};
        for (int64_t j = 0; j < count; j++, from += size)
            UNROLLED for (int i = 0; i < VECTORS; i++) {
                if (i * LANES * sizeof(Scalar) % LINE == 0) __builtin_prefetch(next + j * size + i * LANES, 0, 2);
                sums[i] += weights[j] * widened(from + i * LANES);
            }
        UNROLLED for (int i = 0; i < VECTORS; i++) store(to + i * LANES, sums[i] * share);
    }

    template <class Scalar>
    int run(ParallelFor threads) const {
        for (int64_t task = 0; task < rows * kv_heads; task++) write<Scalar>(task / kv_heads, task % kv_heads);
        return for_each(threads, rows * heads, [this](int64_t task) {
            for (int64_t t = 0; t < tokens; t++) attend<Scalar>(task / heads, task % heads, t);
        });
    }
};

extern "C" int cached_attention(const CachedAttention* a, ParallelFor threads) {
    return a->type == FLOAT32 ? a->run<float>(threads) : a->run<bf16>(threads);
}
