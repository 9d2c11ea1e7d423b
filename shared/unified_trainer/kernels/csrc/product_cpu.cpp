// The fp32 matrix product, shaped for AVX-512 and AVX2. Either factor may be turned. An element's terms are
// added in the same order however the work is shared, so the result does not depend on the number of threads.
#include <algorithm>
#include <atomic>
#include <vector>

#include "matrix.h"

namespace {

// A tile's sums stay in registers, of which AVX2 has only 16.
constexpr int ROWS = 6, VECTORS = LANES == 8 ? 2 : 4, COLUMNS = VECTORS * LANES;
constexpr int64_t DEPTH = 256, HEIGHT = 16 * ROWS, WIDTH = 512;  // What is copied at a time, to stay in cache

int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Memory that the next product reads. Some of it is fetched with each tile, while the arithmetic goes on.
struct NextMatrix {
    const float *next = nullptr, *end = nullptr;

    void fetch(int64_t lines) {
        for (; lines && next < end; lines--, next += 16) __builtin_prefetch(next, 0, 2);
    }
};

// A tile that reaches beyond c is computed aside.
void multiply_edge(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c, bool adds) {
    float left[ROWS * DEPTH], sums[ROWS * COLUMNS] = {};
    if (rows < ROWS) {
        std::fill(left, left + ROWS * DEPTH, 0.0f);
        copy(rows, inner, a, {left, DEPTH});
        a = {left, DEPTH};
    }
    if (adds) copy(rows, columns, c, {sums, COLUMNS});
    multiply_tile<ROWS, VECTORS>(inner, a, b, {sums, COLUMNS}, adds);
    copy(rows, columns, {sums, COLUMNS}, c);
}

// `panels` holds b as strips of COLUMNS, each in one piece.
void multiply_block(int64_t rows, int64_t inner, int64_t columns, Matrix a, float* panels, Matrix c,
                    bool adds, NextMatrix& upcoming) {
    for (int64_t j = 0; j < columns; j += COLUMNS)
        for (int64_t i = 0; i < rows; i += ROWS) {
            const Matrix b{panels + j * inner, COLUMNS};
            upcoming.fetch(inner / 5);
            if (i + ROWS <= rows && j + COLUMNS <= columns)
                multiply_tile<ROWS, VECTORS>(inner, a.from(i), b, c.from(i, j), adds);
            else
                multiply_edge(std::min<int64_t>(ROWS, rows - i), inner,
                              std::min<int64_t>(COLUMNS, columns - j), a.from(i), b, c.from(i, j), adds);
        }
}

void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
              NextMatrix upcoming = {}) {
    static thread_local std::vector<vec> room((WIDTH + HEIGHT) * DEPTH / LANES);
    float* const panels = (float*)room.data();
    const Matrix gathered{panels + WIDTH * DEPTH, HEIGHT};
    const int64_t even_width = parts_of(parts_of(columns, parts_of(columns, WIDTH)), COLUMNS) * COLUMNS;
    for (int64_t j = 0; j < columns; j += even_width)
        for (int64_t k = 0; k < inner; k += DEPTH) {
            const int64_t width = std::min(even_width, columns - j), depth = std::min(DEPTH, inner - k);
            for (int64_t at = 0; at < width; at += COLUMNS)
                copy(depth, std::min<int64_t>(COLUMNS, width - at), b.from(k, j + at),
                     {panels + at * depth, COLUMNS});
            for (int64_t i = 0; i < rows; i += HEIGHT) {
                const int64_t height = std::min(HEIGHT, rows - i);
                if (a.across != 1) copy(depth, height, a.from(i, k).turned(), gathered);
                const Matrix left = a.across == 1 ? a.from(i, k) : gathered.turned();
                multiply_block(height, depth, width, left, panels, c.from(i, j), k > 0, upcoming);
            }
        }
}

}  // namespace

struct Product {
    int64_t threads, rows, inner, columns;
    Matrix a, b, c;
};

// Each thread takes a rectangle of c, as square as their number allows.
extern "C" int product(const Product* p, ParallelFor threads) {
    int64_t down = 1;
    const auto sides = [p](int64_t down) { return p->rows / down + p->columns / (p->threads / down); };
    for (int64_t count = 2; count <= p->threads; count++)
        if (p->threads % count == 0 && sides(count) <= sides(down)) down = count;
    const int64_t height = parts_of(parts_of(p->rows, ROWS), down) * ROWS;
    const int64_t width = parts_of(parts_of(p->columns, COLUMNS), p->threads / down) * COLUMNS;
    return for_each(threads, p->threads, [=](int64_t task) {
        const int64_t i = task % down * height, j = task / down * width;
        if (i < p->rows && j < p->columns)
            multiply(std::min(height, p->rows - i), p->inner, std::min(width, p->columns - j), p->a.from(i),
                     p->b.from(0, j), p->c.from(i, j));
    });
}

// A product for each group of rows, which `ends` delimits. The rows are those of a and c, and each group has
// a matrix b of its own. If `is_outer`, they are the inner dimension instead, and each group has its own c.
struct Grouped {
    int64_t threads, groups, is_outer;
    const int32_t* ends;
    int64_t apart;  // The floats from one group's own matrix to the next
    int64_t rows, inner, columns;
    Matrix a, b, c;

    void multiply_strip(int64_t group, int64_t j, int64_t width, NextMatrix upcoming) const {
        const int64_t first = group ? ends[group - 1] : 0, count = ends[group] - first;
        Matrix own = (is_outer ? c : b).from(0, j);
        own.data += group * apart;
        if (!is_outer && count) multiply(count, inner, width, a.from(first), own, c.from(first, j), upcoming);
        if (is_outer && count) multiply(rows, count, width, a.from(0, first), b.from(first, j), own);
        if (is_outer && !count)
            for (int64_t i = 0; i < rows; i++) std::fill_n(own[i], width, 0.0f);
    }
};

// Groups differ in size, so each thread takes strips of groups' columns as it goes, one ahead of its work.
extern "C" int grouped_product(const Grouped* p, ParallelFor threads) {
    const int64_t wanted = parts_of(8 * p->threads, p->groups);
    const int64_t width = parts_of(parts_of(p->columns, COLUMNS), wanted) * COLUMNS;
    const int64_t strips = parts_of(p->columns, width);
    std::atomic<int64_t> next{0};
    return for_each(threads, p->threads, [&](int64_t) {
        for (int64_t task = next++, following; task < p->groups * strips; task = following) {
            following = next++;
            NextMatrix upcoming;
            if (strips == 1 && following < p->groups && !p->is_outer)
                upcoming = {p->b.data + following * p->apart, p->b.data + (following + 1) * p->apart};
            const int64_t j = task % strips * width;
            p->multiply_strip(task / strips, j, std::min(width, p->columns - j), upcoming);
        }
    });
}
