// The start of RWKV-7's layers on a CPU: each token is blended with the one before it, once for each ratio.
// A blend that only a low-rank product reads goes through that at once, and never reaches memory. The channel
// mix's activation is here too. Each backend's layer has the plain formulas.
//
// Tokens are counted through all rows. The width and the ranks are multiples of STRIP.
#include <algorithm>
#include <memory>

#include "matrix.h"
#include "upcoming.h"
typedef SCALAR scalar;

namespace {

constexpr int BLENDS = 3, PRODUCTS = 4;
constexpr int64_t BLOCK = 64, STRIP = 32;  // The tokens, or the channels, of a task

enum Activation : int64_t { NONE, TANH, SIGMOID };

// activation(blend @ down) @ up
struct LowRank {
    float *ratio, *down, *up;
};

// The inputs, or their gradients. Ratios that are not used are null, and so are unwanted gradients of
// factors.
struct Arrays {
    float* x;
    float* before;  // [rows][width], what precedes each row, or null for zeros
    float* change;  // Each token's predecessor minus itself, or null if that is the token before it
    float* ratios[BLENDS];
    LowRank products[PRODUCTS];
};

struct Outputs {
    scalar* blends[BLENDS];
    float* products[PRODUCTS];
};

struct Inputs {
    int64_t rows, tokens, width;
    struct {
        int64_t rank;
        Activation activation;
    } kinds[PRODUCTS];
    const bool* reset;
    Arrays in;

    int64_t count() const { return rows * tokens; }
    int64_t blocks() const { return (count() + BLOCK - 1) / BLOCK; }
    int64_t length_of(int64_t block) const { return std::clamp<int64_t>(count() - block * BLOCK, 0, BLOCK); }

    // Where a token's predecessor lies among these arrays, or null if that is zero.
    float* previous(const Arrays& arrays, int64_t token) const {
        if (reset && reset[token]) return nullptr;
        if (token % tokens) return arrays.x + (token - 1) * width;
        return arrays.before ? arrays.before + token / tokens * width : nullptr;
    }

    // Calls `body(channel, x, change)` for a token's vectors from the channel `first` up to `end`.
    template <class Body>
    INLINE void for_each_change(int64_t token, int64_t first, int64_t end, Body body) const {
        const float *x = in.x + token * width, *given = in.change ? in.change + token * width : nullptr;
        const float* last = previous(in, token);
        for (int64_t i = first; i < end; i += LANES)
            body(i, load(x + i), given ? load(given + i) : (last ? load(last + i) : vec{}) - load(x + i));
    }

    // Writes `columns` channels of a blend, from `column` on.
    template <class T>
    INLINE void blend(const float* ratio, int64_t token, int64_t column, int64_t columns, T* to) const {
        for_each_change(token, column, column + columns, [=](int64_t i, vec x, vec change) {
            store(to + i - column, x + load(ratio + i) * change);
        });
    }
};

// Each product's activations are [tokens][rank].
struct Forward : Inputs {
    Outputs out;
    float* hidden[PRODUCTS];
};

struct Backward : Inputs {
    float* hidden[PRODUCTS];
    Outputs of_out;
    Arrays d;
};

// A matrix with memory of its own, which is not set. Its rows spread over the cache.
struct Room : Matrix {
    std::unique_ptr<vec[]> memory;

    Room(int64_t rows = 0, int64_t columns = 0) : memory(new vec[rows * (columns / LANES + 1)]) {
        data = reinterpret_cast<float*>(memory.get()), down = columns + LANES;
    }
};

template <class Body>
INLINE void for_each_vector(int64_t rows, int64_t columns, Body body) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j += LANES) body(i, j);
}

INLINE vec activate(Activation activation, vec x) {
    if (activation != TANH) return activation == SIGMOID ? sigmoid(x) : x;
    // The second form would lose its digits near zero.
    const vec s = x * x,
              near_zero = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * 0.0213f)));
    return s < 0.0625f ? near_zero : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

INLINE vec slope(Activation activation, vec y) {
    return activation == TANH ? 1.0f - y * y : activation == SIGMOID ? y * (1.0f - y) : splat(1);
}

void forward(const Forward& f, int64_t block) {
    const int64_t first = block * BLOCK, length = f.length_of(block), width = f.width;
    const Room blend(f.in.products[0].ratio ? length : 0, width);
    Upcoming upcoming;
    for (float* product : f.out.products) upcoming.add(product, first * width, length * width);
    for (scalar* plain : f.out.blends) upcoming.add(plain, first * width, length * width);
    upcoming.add(f.in.x, (first + BLOCK) * width, f.length_of(block + 1) * width);
    for (int n = 0; n < PRODUCTS && f.in.products[n].ratio; n++) {
        const auto [ratio, down, up] = f.in.products[n];
        const auto [rank, activation] = f.kinds[n];
        const Matrix hidden{f.hidden[n] + first * rank, rank};
        for (int64_t t = 0; t < length; t++) f.blend(ratio, first + t, 0, width, blend[t]);
        multiply_in_cache<false>(length, width, rank, blend, {down, rank}, hidden, upcoming);
        for_each_vector(length, rank, [&, activation = activation](int64_t t, int64_t i) {
            store(hidden[t] + i, activate(activation, load(hidden[t] + i)));
        });
        const Matrix product{f.out.products[n] + first * width, width};
        multiply_in_cache<false>(length, rank, width, hidden, {up, width}, product, upcoming);
    }
    for (int64_t token = first; token < first + length; token++)
        for (int n = 0; n < BLENDS && f.in.ratios[n]; n++)
            f.blend(f.in.ratios[n], token, 0, width, f.out.blends[n] + token * width);
}

// The backward pass goes by blocks of tokens for the gradient of x, and then by strips of channels for those
// of the parameters. Each sum has one order, so the number of threads changes no bit.
class BackwardPass : Backward {
   public:
    explicit BackwardPass(const Backward& g) : Backward(g) {
        while (blends < BLENDS && in.ratios[blends]) blends++;
        for (; products < PRODUCTS && in.products[products].ratio; products++) {
            const int64_t n = products, rank = kinds[n].rank;
            turned_up[n] = Room(width, rank), turned_down[n] = Room(rank, width),
            d_hidden[n] = Room(count(), rank);
            copy(width, rank, Matrix{in.products[n].up, width}.turned(), turned_up[n]);
            copy(rank, width, Matrix{in.products[n].down, rank}.turned(), turned_down[n]);
        }
    }

    int run(ParallelFor threads) const {
        return for_each(threads, blocks(), [this](int64_t block) { by_tokens(block); }) ||
               for_each(threads, width / STRIP, [this](int64_t strip) { by_channels(strip * STRIP); });
    }

   private:
    static constexpr int RATIOS = BLENDS + PRODUCTS;
    int blends = 0, products = 0;
    Room turned_up[PRODUCTS], turned_down[PRODUCTS], d_hidden[PRODUCTS];
    const Room d_ratios{blocks() * RATIOS, width};
    const Room owed{blocks(),
                    width};  // What each block's first token adds to the gradient of its predecessor

    void by_tokens(int64_t block) const {
        const int64_t first = block * BLOCK, length = length_of(block);
        const Room d_blends(products * length, width);
        Upcoming upcoming;
        for (int n = 1; n < products; n++) upcoming.add(of_out.products[n], first * width, length * width);
        for (scalar* plain : of_out.blends) upcoming.add(plain, first * width, length * width);
        for (float* own : {in.x, d.x}) upcoming.add(own, first * width, length * width);
        upcoming.add(of_out.products[0], (first + BLOCK) * width, length_of(block + 1) * width);
        for (int n = 0; n < products; n++) {
            const int64_t rank = kinds[n].rank;
            const Matrix given{of_out.products[n] + first * width, width}, own = d_hidden[n].from(first);
            multiply_in_cache<false>(length, width, rank, given, turned_up[n], own, upcoming);
            for_each_vector(length, rank, [&](int64_t t, int64_t i) {
                const vec y = load(hidden[n] + (first + t) * rank + i);
                store(own[t] + i, load(own[t] + i) * slope(kinds[n].activation, y));
            });
            multiply_in_cache<false>(length, rank, width, own, turned_down[n], d_blends.from(n * length),
                                     upcoming);
        }
        std::fill_n(d_ratios[block * RATIOS], RATIOS * d_ratios.down, 0.0f);
        std::fill_n(owed[block], width, 0.0f);
        for (int64_t t = length - 1; t >= 0; t--) to_token(first + t, d_blends.from(t), length);
    }

    // The gradients of the products' blends are `apart` rows apart. It settles what the next token owes.
    void to_token(int64_t token, Matrix d_blends, int64_t apart) const {
        const Backward own = *this;  // No store can change a copy, so its fields stay in registers.
        const int64_t at = token * width, blends = this->blends, products = this->products;
        const Matrix sums = d_ratios.from(token / BLOCK * RATIOS);
        float* const carried = owed[token / BLOCK];
        const bool follows = !in.change && previous(in, token);
        own.for_each_change(token, 0, own.width, [&](int64_t i, vec, vec change) {
            vec dx = {}, d_change = {};
            const auto add = [&](int n, const float* ratio, vec d_blend) {
                dx += d_blend, d_change += d_blend * load(ratio + i);
                store(sums[n] + i, load(sums[n] + i) + d_blend * change);
            };
            for (int n = 0; n < blends; n++) add(n, own.in.ratios[n], load(own.of_out.blends[n] + at + i));
            for (int n = 0; n < products; n++)
                add(BLENDS + n, own.in.products[n].ratio, load(d_blends[n * apart] + i));
            if (own.in.change) return store(own.d.x + at + i, dx), store(own.d.change + at + i, d_change);
            store(own.d.x + at + i, dx - d_change + load(carried + i));
            store(carried + i, follows ? d_change : vec{});
        });
        if (token % tokens) return;
        if (d.before) std::copy_n(carried, width, d.before + token / tokens * width);
        std::fill_n(carried, width, 0.0f);
    }

    void by_channels(int64_t column) const {
        for_each_vector(blocks() - 1, STRIP, [=](int64_t block, int64_t i) {
            float* const place = d.x + ((block + 1) * BLOCK - 1) * width + column + i;
            store(place, load(place) + load(owed[block + 1] + column + i));
        });
        for (int n = 0; n < RATIOS; n++)
            if (float* const result = n < BLENDS ? d.ratios[n] : d.products[n - BLENDS].ratio)
                add_rows(d_ratios[n] + column, blocks(), RATIOS * d_ratios.down, STRIP, result + column);
        Upcoming upcoming;
        for (int64_t block = 0; products && block < blocks(); block++) {
            const int64_t next = (block + 1) * BLOCK * width + column, length = length_of(block + 1);
            upcoming.clear();
            for (int n = 0; n < products; n++) upcoming.add(of_out.products[n], next, STRIP, length, width);
            upcoming.add(in.x, next, STRIP, length, width);
            for (int n = 0; n < products; n++)
                block ? to_factors<true>(n, block, column, upcoming)
                      : to_factors<false>(n, block, column, upcoming);
        }
    }

    template <bool adds>
    void to_factors(int n, int64_t block, int64_t column, Upcoming& upcoming) const {
        const int64_t first = block * BLOCK, length = length_of(block), rank = kinds[n].rank;
        alignas(64) float room[BLOCK * STRIP];
        const Matrix strip{room, STRIP};
        if (float* const d_down = d.products[n].down) {
            for (int64_t t = 0; t < length; t++)
                blend(in.products[n].ratio, first + t, column, STRIP, strip[t]);
            multiply_in_cache<adds>(STRIP, length, rank, strip.turned(), d_hidden[n].from(first),
                                    {d_down + column * rank, rank}, upcoming);
        }
        if (float* const d_up = d.products[n].up) {
            copy(length, STRIP, {of_out.products[n] + first * width + column, width}, strip);
            multiply_in_cache<adds>(rank, length, STRIP, Matrix{hidden[n] + first * rank, rank}.turned(),
                                    strip, {d_up + column, width}, upcoming);
        }
    }
};

// Calls `body` with the place of each vector. The count is a multiple of STRIP.
template <class Body>
int for_each_place(ParallelFor threads, int64_t count, Body body) {
    return for_each_part(threads, count, 1 << 14, [=](int64_t first, int64_t end) {
        for (int64_t at = first; at < end; at += LANES) body(at);
    });
}

}  // namespace

extern "C" int mix_forward(const Forward* f, ParallelFor threads) {
    return for_each(threads, f->blocks(), [f](int64_t block) { forward(*f, block); });
}

extern "C" int mix_backward(const Backward* g, ParallelFor threads) { return BackwardPass(*g).run(threads); }

struct SquaredRelu {
    int64_t count;
    const scalar* x;
    scalar* y;
};

extern "C" int squared_relu_forward(const SquaredRelu* s, ParallelFor threads) {
    return for_each_place(threads, s->count, [s = *s](int64_t at) {
        fetch_ahead(s.x + at, s.y + at);
        const vec x = load(s.x + at);
        store(s.y + at, x < 0.0f ? vec{} : x * x);
    });
}

// The gradient is taken from the output, which the next layer keeps anyway.
struct SquaredReluBackward {
    int64_t count;
    const scalar *y, *dy;
    scalar* dx;
};

extern "C" int squared_relu_backward(const SquaredReluBackward* s, ParallelFor threads) {
    return for_each_place(threads, s->count, [s = *s](int64_t at) {
        fetch_ahead(s.y + at, s.dy + at, s.dx + at);
        float roots[LANES];
        store(roots, load(s.y + at));
        for (float& root : roots) root = __builtin_sqrtf(root);
        store(s.dx + at, 2.0f * load(roots) * load(s.dy + at));
    });
}
