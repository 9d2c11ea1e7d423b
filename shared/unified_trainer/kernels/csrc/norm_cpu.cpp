// An RMS norm on a CPU, or, with a bias, a layer norm. The width is a multiple of BLOCK. The backward pass
// computes the statistics again.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu.h"

namespace {

constexpr int64_t BLOCK = 32;  // The tokens of a task

struct Inputs {
    int64_t tokens, width;
    double eps;
    const float *x, *weight, *bias;

    struct Statistics {
        float mean, scale;
    };
    INLINE Statistics statistics(const float* row) const {
        const float mean = bias ? sum(width, [=](int64_t i) { return load(row + i); }) / width : 0;
        const float squares =
            sum(width, [=](int64_t i) { return (load(row + i) - mean) * (load(row + i) - mean); });
        return {mean, 1 / std::sqrt(squares / width + float(eps))};
    }
};

struct Forward : Inputs {
    float* y;
};

struct Backward : Inputs {
    const float* dy;
    float *dx, *d_weight, *d_bias;
};

}  // namespace

extern "C" int norm_forward(const Forward* f, ParallelFor threads) {
    return for_each_part(threads, f->tokens, BLOCK, [f = *f](int64_t first, int64_t end) {
        for (int64_t at = first * f.width; at < end * f.width; at += f.width) {
            const auto [mean, scale] = f.statistics(f.x + at);
            for (int64_t i = 0; i < f.width; i += LANES) {
                fetch_ahead(f.x + at + i, f.y + at + i);
                const vec y = (load(f.x + at + i) - mean) * scale * load(f.weight + i);
                store(f.y + at + i, f.bias ? y + load(f.bias + i) : y);
            }
        }
    });
}

// Each task sums its own part of the parameters' gradients, so the number of threads changes no bit.
extern "C" int norm_backward(const Backward* g, ParallelFor threads) {
    const int64_t tasks = (g->tokens + BLOCK - 1) / BLOCK;
    std::vector<float> parts(tasks * 2 * g->width);
    const int error = for_each_part(threads, g->tokens, BLOCK, [g = *g, &parts](int64_t first, int64_t end) {
        float *const of_weight = &parts[first / BLOCK * 2 * g.width], *const of_bias = of_weight + g.width;
        for (int64_t at = first * g.width; at < end * g.width; at += g.width) {
            const Inputs::Statistics own = g.statistics(g.x + at);
            const auto normal = [&](int64_t i) { return (load(g.x + at + i) - own.mean) * own.scale; };
            const auto of_normal = [&](int64_t i) { return load(g.dy + at + i) * load(g.weight + i); };
            const float along = sum(g.width, [&](int64_t i) { return of_normal(i) * normal(i); }) / g.width;
            const float mean = g.bias ? sum(g.width, of_normal) / g.width : 0;
            for (int64_t i = 0; i < g.width; i += LANES) {
                fetch_ahead(g.x + at + i, g.dy + at + i, g.dx + at + i);
                store(of_weight + i, load(of_weight + i) + load(g.dy + at + i) * normal(i));
                if (g.bias) store(of_bias + i, load(of_bias + i) + load(g.dy + at + i));
                store(g.dx + at + i, (of_normal(i) - mean - normal(i) * along) * own.scale);
            }
        }
    });
    add_rows(parts.data(), tasks, 2 * g->width, g->width, g->d_weight);
    add_rows(parts.data() + g->width, tasks, 2 * g->width, g->width, g->d_bias);
    return error;
}
