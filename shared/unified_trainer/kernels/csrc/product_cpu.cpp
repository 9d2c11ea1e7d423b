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

}  // namespace

// c = a @ b, or c += a @ b.
struct Product {
    int64_t rows, inner, columns, adds;
    Matrix a, b, c;

    // The part for a rectangle of c. It stops at the edges, and may be empty.
    Product rectangle(int64_t i, int64_t height, int64_t j, int64_t width) const {
        height = std::min(height, rows - i), width = std::min(width, columns - j);
        if (height <= 0 || width <= 0) return {};
        return {height, inner, width, adds, a.from(i), b.from(0, j), c.from(i, j)};
    }

    // The parts whose b is copied at a time, by their index. After the last they are empty.
    Product slab(int64_t index) const {
        if (!rows || !inner) return {};
        const int64_t width = parts_of(parts_of(columns, parts_of(columns, WIDTH)), COLUMNS) * COLUMNS;
        const int64_t layers = parts_of(inner, DEPTH), k = index % layers * DEPTH;
        const Product layer{rows, std::min(DEPTH, inner - k), columns, adds || k, a.from(0, k), b.from(k), c};
        return layer.rectangle(0, rows, index / layers * width, width);
    }

    Product block(int64_t i) const { return rectangle(i, HEIGHT, 0, columns); }
};

namespace {

// Adds a matrix to what will be fetched, or one of so many parts of it.
void expect(Upcoming& upcoming, int64_t rows, int64_t columns, Matrix x, int64_t part = 0,
            int64_t parts = 1) {
    if (x.across != 1) std::swap(rows, columns);
    const int64_t first = rows * part / parts, end = rows * (part + 1) / parts;
    upcoming.add(x.data, first * x.stride(), columns, end - first, x.stride());
}

// A tile that reaches beyond c is computed aside.
void multiply_edge(const Product& p) {
    float left[ROWS * DEPTH], sums[ROWS * COLUMNS] = {};
    Matrix a = p.a;
    if (p.rows < ROWS) {
        std::fill(left, left + ROWS * DEPTH, 0.0f);
        a = {left, DEPTH};
        copy(p.rows, p.inner, p.a, a);
    }
    if (p.adds) copy(p.rows, p.columns, p.c, {sums, COLUMNS});
    multiply_tile<ROWS, VECTORS>(p.inner, a, p.b, {sums, COLUMNS}, p.adds);
    copy(p.rows, p.columns, {sums, COLUMNS}, p.c);
}

// `panels` holds b as strips of COLUMNS, each in one piece.
void multiply_block(const Product& p, float* panels, Upcoming& upcoming) {
    const auto multiply_whole =
        p.adds ? own_tile_for<ROWS, VECTORS, true>(p.a) : own_tile_for<ROWS, VECTORS, false>(p.a);
    for (int64_t j = 0; j < p.columns; j += COLUMNS)
        for (int64_t i = 0; i < p.rows; i += ROWS) {
            Product tile = p.rectangle(i, ROWS, j, COLUMNS);
            tile.b = {panels + j * p.inner, COLUMNS};
            if (tile.rows < ROWS || tile.columns < COLUMNS)
                multiply_edge(tile);
            else
                multiply_whole(p.inner, tile.a.data, p.a.stride(), tile.b.data, COLUMNS, tile.c.data,
                               p.c.down, upcoming);
        }
}

// During each block, it fetches the next block and a part of the next slab, which may be the `next`
// product's.
void multiply(const Product& p, const Product& next) {
    static thread_local std::vector<vec> room((WIDTH + HEIGHT) * DEPTH / LANES);
    static thread_local Upcoming upcoming;
    float* const panels = (float*)room.data();
    const Matrix gathered{panels + WIDTH * DEPTH, HEIGHT};
    if (!p.inner && !p.adds)  // An empty sum, as for an expert without tokens
        for (int64_t i = 0; i < p.rows; i++) std::fill_n(p.c[i], p.columns, 0.0f);
    for (int64_t index = 0; p.slab(index).rows; index++) {
        const Product slab = p.slab(index), later = p.slab(index + 1).rows ? p.slab(index + 1) : next.slab(0);
        for (int64_t j = 0; j < slab.columns; j += COLUMNS)
            copy(slab.inner, std::min<int64_t>(COLUMNS, slab.columns - j), slab.b.from(0, j),
                 {panels + j * slab.inner, COLUMNS});
        for (int64_t i = 0; i < slab.rows; i += HEIGHT) {
            Product block = slab.block(i);
            const Product ahead = i + HEIGHT < slab.rows ? slab.block(i + HEIGHT) : later.block(0);
            upcoming.clear();
            if (LANES == 16) {  // Narrower vectors leave the processor time to fetch these by itself.
                expect(upcoming, ahead.rows, ahead.inner, ahead.a);
                expect(upcoming, ahead.rows, ahead.columns, ahead.c);
            }
            expect(upcoming, later.inner, later.columns, later.b, i / HEIGHT, parts_of(slab.rows, HEIGHT));
            if (block.a.across != 1) {
                copy(block.inner, block.rows, block.a.turned(), gathered);
                block.a = gathered.turned();
            }
            multiply_block(block, panels, upcoming);
        }
    }
}

// A thread's rectangle of c. They are as square as their number allows.
Product share_of(const Product& p, int64_t thread, int64_t threads) {
    int64_t down = 1;
    const auto sides = [&](int64_t down) { return p.rows / down + p.columns / (threads / down); };
    for (int64_t count = 2; count <= threads; count++)
        if (threads % count == 0 && sides(count) <= sides(down)) down = count;
    const int64_t height = parts_of(parts_of(p.rows, ROWS), down) * ROWS;
    const int64_t width = parts_of(parts_of(p.columns, COLUMNS), threads / down) * COLUMNS;
    return p.rectangle(thread % down * height, height, thread / down * width, width);
}

}  // namespace

// A later product may add to the c of an earlier one, since each thread then has the same rectangle in both.
struct Products {
    int64_t threads, count;
    Product all[];
};

extern "C" int products(const Products* p, ParallelFor threads) {
    return for_each(threads, p->threads, [p](int64_t thread) {
        const auto own = [&](int64_t n) {
            return n < p->count ? share_of(p->all[n], thread, p->threads) : Product{};
        };
        for (int64_t n = 0; n < p->count; n++) multiply(own(n), own(n + 1));
    });
}

// A product for each group of rows, which `ends` delimits. The rows are those of a and c, and each group has
// a matrix b of its own. If `is_outer`, they are the inner dimension instead, and each group has its own c.
struct Grouped {
    int64_t threads, groups, is_outer;
    const int32_t* ends;
    int64_t apart;  // The floats from one group's own matrix to the next
    Product whole;

    Product of(int64_t group) const {
        const int64_t first = group ? ends[group - 1] : 0, count = ends[group] - first;
        Product p = whole;
        (is_outer ? p.c : p.b).data += group * apart;
        if (is_outer)
            p.inner = count, p.a = p.a.from(0, first), p.b = p.b.from(first);
        else
            p.rows = count, p.a = p.a.from(first), p.c = p.c.from(first);
        return p;
    }
};

// Groups differ in size, so each thread takes strips of groups' columns as it goes, one ahead of its work.
extern "C" int grouped_product(const Grouped* p, ParallelFor threads) {
    const int64_t wanted = parts_of(8 * p->threads, p->groups);
    const int64_t width = parts_of(parts_of(p->whole.columns, COLUMNS), wanted) * COLUMNS;
    const int64_t strips = parts_of(p->whole.columns, width), tasks = p->groups * strips;
    const auto strip = [=](int64_t task) {
        return task < tasks ? p->of(task / strips).rectangle(0, p->whole.rows, task % strips * width, width)
                            : Product{};
    };
    std::atomic<int64_t> next{0};
    return for_each(threads, p->threads, [&](int64_t) {
        for (int64_t task = next++, following; task < tasks; task = following) {
            following = next++;
            multiply(strip(task), strip(following));
        }
    });
}
