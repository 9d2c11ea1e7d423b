// Matrices of floats, and the innermost part of their product.
#pragma once
#include "cpu.h"
#include "upcoming.h"

// Element [i][j] lies at `i * down + j * across`.
struct Matrix {
    float* data;
    int64_t down, across = 1;

    float* operator[](int64_t row) const { return data + row * down; }
    Matrix from(int64_t row, int64_t column = 0) const {
        return {(*this)[row] + column * across, down, across};
    }
    Matrix turned() const { return {data, across, down}; }
    // From row to row, or from column to column if it lies by columns
    int64_t stride() const { return across == 1 ? down : across; }
};

// Alternates the lanes of x and y, from the lane `first` on. It does so within each span of lanes.
template <int first, int SPAN = LANES>
INLINE vec interleave(vec x, vec y) {
    words lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] =
        i / SPAN * SPAN + first + i % SPAN / 2 + i % 2 * LANES;
#ifdef __clang__  // It lacks the builtin, but finds the shuffle by itself.
    vec mixed;
    UNROLLED for (int i = 0; i < LANES; i++) mixed[i] = (i % 2 ? y : x)[lanes[i] % LANES];
    return mixed;
#else
    return __builtin_shuffle(x, y, lanes);
#endif
}

INLINE void turn_square(Matrix from, Matrix to) {
    vec x[LANES], y[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = load(from[i]);
    UNROLLED for (int round = LANES; round > 1; round /= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            y[2 * i] = interleave<0>(x[i], x[i + LANES / 2]);
            y[2 * i + 1] = interleave<LANES / 2>(x[i], x[i + LANES / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) store(to[i], x[i]);
}

// From a matrix that lies by rows or by columns, into one that lies by rows.
inline void copy(int64_t rows, int64_t columns, Matrix from, Matrix to) {
    const int64_t width = columns / LANES * LANES, height = from.across == 1 ? rows : rows / LANES * LANES;
    if (from.across == 1) {
        for (int64_t i = 0; i < height; i++)
            for (int64_t j = 0; j < width; j += LANES) {
                __builtin_prefetch(from[i + 16] + j);
                store(to[i] + j, load(from[i] + j));
            }
    } else {
        for (int64_t j = 0; j < width; j += LANES)
            for (int64_t i = 0; i < height; i += LANES) turn_square(from.from(i, j).turned(), to.from(i, j));
    }
    for (int64_t i = width < columns ? 0 : height; i < rows; i++)
        for (int64_t j = i < height ? width : 0; j < columns; j++) to[i][j] = from[i][j * from.across];
}

// c = a @ b, or c += a @ b, for a tile of c whose sums stay in registers. Only `a` may be turned. A piece of
// `upcoming` is fetched every few terms, and without that, c is.
template <int ROWS, int VECTORS>
INLINE void multiply_tile(int64_t inner, Matrix a, Matrix b, Matrix c, bool adds,
                          Upcoming* upcoming = nullptr) {
    constexpr int TERMS = 4;
    vec sums[ROWS][VECTORS] = {};
    UNROLLED for (int i = 0; i < ROWS * VECTORS && !upcoming; i++)
        __builtin_prefetch(c[i / VECTORS] + i % VECTORS * LANES, 1);
    const auto add_term = [&](int64_t k) __attribute__((always_inline)) {
        vec right[VECTORS];
        UNROLLED for (int j = 0; j < VECTORS; j++) right[j] = load(b[k] + j * LANES);
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const vec left = splat(a[i][k * a.across]);
            UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += left * right[j];
        }
    };
    int64_t k = 0;
    for (; upcoming && k + TERMS <= inner; k += TERMS) {
        if (VECTORS > 2 || k % (2 * TERMS) == 0) upcoming->fetch();
        UNROLLED for (int term = 0; term < TERMS; term++) add_term(k + term);
    }
    for (; k < inner; k++) add_term(k);
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
        float* place = c[i / VECTORS] + i % VECTORS * LANES;
        const vec sum = sums[i / VECTORS][i % VECTORS];
        store(place, adds ? load(place) + sum : sum);
    }
}

// Not inlined: a loop around it would keep each address of the tile, and run out of registers.
template <int ROWS, int VECTORS, bool adds, bool is_turned>
__attribute__((noinline)) void multiply_own_tile(int64_t inner, float* a, int64_t a_stride, float* b,
                                                 int64_t b_down, float* c, int64_t c_down,
                                                 Upcoming& upcoming) {
    const Matrix left = is_turned ? Matrix{a, 1, a_stride} : Matrix{a, a_stride};
    multiply_tile<ROWS, VECTORS>(inner, left, {b, b_down}, {c, c_down}, adds, &upcoming);
}

template <int ROWS, int VECTORS, bool adds>
INLINE auto own_tile_for(Matrix a) {
    return a.across == 1 ? multiply_own_tile<ROWS, VECTORS, adds, false>
                         : multiply_own_tile<ROWS, VECTORS, adds, true>;
}

// A strip of columns, in tiles of ROWS rows. What is left goes in smaller ones.
template <int ROWS, int VECTORS, bool adds>
INLINE void multiply_strip(int64_t rows, int64_t inner, Matrix a, Matrix b, Matrix c, Upcoming& upcoming) {
    const auto tile = own_tile_for<ROWS, VECTORS, adds>(a);
    int64_t i = 0;
    for (; i + ROWS <= rows; i += ROWS) tile(inner, a[i], a.stride(), b.data, b.down, c[i], c.down, upcoming);
    if constexpr (ROWS > 1)
        if (i < rows)
            multiply_strip<(ROWS > 4 ? 4 : 1), VECTORS, adds>(rows - i, inner, a.from(i), b, c.from(i),
                                                              upcoming);
}

// The same for matrices that are small enough to need no copies. The columns are a multiple of 2 LANES.
template <bool adds>
void multiply_in_cache(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
                       Upcoming& upcoming) {
    int64_t j = 0;
    if constexpr (LANES == 16)
        for (; j + 4 * LANES <= columns; j += 4 * LANES)
            multiply_strip<6, 4, adds>(rows, inner, a, b.from(0, j), c.from(0, j), upcoming);
    for (; j < columns; j += 2 * LANES)
        multiply_strip<(LANES == 16 ? 8 : 6), 2, adds>(rows, inner, a, b.from(0, j), c.from(0, j), upcoming);
}
