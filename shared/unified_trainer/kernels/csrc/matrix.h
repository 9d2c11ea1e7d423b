// Matrices of floats, and the innermost part of their product.
#pragma once
#include "cpu.h"
#include "upcoming.h"

#define UNROLLED _Pragma("GCC unroll 32")

// Element [i][j] lies at `i * down + j * across`.
struct Matrix {
    float* data;
    int64_t down, across = 1;

    float* operator[](int64_t row) const { return data + row * down; }
    Matrix from(int64_t row, int64_t column = 0) const {
        return {(*this)[row] + column * across, down, across};
    }
    Matrix turned() const { return {data, across, down}; }
};

// Alternates the lanes of x and y, from the lane `first` on. It does so within each span of lanes.
template <int first, int SPAN = LANES>
INLINE vec interleave(vec x, vec y) {
    words lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i / SPAN * SPAN + first + i % SPAN / 2 + i % 2 * LANES;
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

// c = a @ b, or c += a @ b, for a tile of c whose sums stay in registers. Only `a` may be turned.
template <int ROWS, int VECTORS>
INLINE void multiply_tile(int64_t inner, Matrix a, Matrix b, Matrix c, bool adds, Upcoming* upcoming = nullptr) {
    vec sums[ROWS][VECTORS] = {};
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++)
        __builtin_prefetch(c[i / VECTORS] + i % VECTORS * LANES, 1);
    for (int64_t k = 0; k < inner; k++) {
        if (upcoming && k % 8 == 0) upcoming->fetch();
        vec right[VECTORS];
        UNROLLED for (int j = 0; j < VECTORS; j++) right[j] = load(b[k] + j * LANES);
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const vec left = splat(a[i][k * a.across]);
            UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += left * right[j];
        }
    }
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
        float* place = c[i / VECTORS] + i % VECTORS * LANES;
        const vec sum = sums[i / VECTORS][i % VECTORS];
        store(place, adds ? load(place) + sum : sum);
    }
}

// The same for matrices that are small enough to need no copies. The columns are a multiple of 2 LANES.
template <bool adds>
void multiply_in_cache(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
                       Upcoming& upcoming) {
    constexpr int ROWS = LANES == 16 ? 8 : 4;
    for (int64_t j = 0; j < columns; j += 2 * LANES) {
        int64_t i = 0;
        for (; i + ROWS <= rows; i += ROWS)
            multiply_tile<ROWS, 2>(inner, a.from(i), b.from(0, j), c.from(i, j), adds, &upcoming);
        for (; i < rows; i++) multiply_tile<1, 2>(inner, a.from(i), b.from(0, j), c.from(i, j), adds);
    }
}
