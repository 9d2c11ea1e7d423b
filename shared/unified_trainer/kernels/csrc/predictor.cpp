// predictor.py and arithmetic.py, operation for operation. Build it with -ffp-contract=off. Each loop is
// either element-wise or has its order spelt out, so vectorising it cannot change a bit.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <vector>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu.h"

static_assert(__FLT_EVAL_METHOD__ == 0, "fp32 operations must round to fp32");

namespace {

constexpr int N = HEAD_SIZE, COLUMNS = 16;
constexpr float NORM = 32000, TOTAL = (1 << 24) - 256;

// Each lane holds two 16-bit integers, and gets the sum of their two products.
#if defined(__AVX2__)
typedef int32_t pairs __attribute__((vector_size(32)));
INLINE pairs multiply(pairs x, pairs y) { return (pairs)_mm256_madd_epi16((__m256i)x, (__m256i)y); }
#else
typedef int32_t pairs __attribute__((vector_size(16)));
INLINE pairs multiply(pairs x, pairs y) {
#if defined(__SSE2__)
    return (pairs)_mm_madd_epi16((__m128i)x, (__m128i)y);
#else
    const int16x8_t a = (int16x8_t)x, b = (int16x8_t)y;
    return (pairs)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#endif
}
#endif

template <class Term>
INLINE float total(int count, Term term) {
    float lanes[16] = {};
    int at = 0;
    for (; at + 16 <= count; at += 16)
#pragma GCC unroll 1
        for (int i = 0; i < 16; i++) lanes[i] += term(at + i);
    for (int i = 0; at + i < count; i++) lanes[i] += term(at + i);
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

INLINE float nearest(float x) { return (x + 12582912.0f) - 12582912.0f; }

INLINE float fixed_exp(float x) {
    x = x < -30.0f ? -30.0f : x > 30.0f ? 30.0f : x;
    const float n = nearest(x * 1.442695f), rest = x - n * 0.6931472f;
    float series = 1.0f / 720;
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
    const uint32_t bits = uint32_t(int32_t(n) + 127) << 23;
    float power;
    std::memcpy(&power, &bits, sizeof power);
    return series * power;
}

INLINE float sigmoid(float x) { return 1 / (1 + fixed_exp(-x)); }

struct Norm {
    const float *weight, *bias;

    INLINE void apply(const float* x, float* out, int count, float eps, int from = 0) const {
        const float mean = total(count, [=](int i) { return x[i]; }) / count;
        const float variance = total(count, [=](int i) { return (x[i] - mean) * (x[i] - mean); }) / count;
        const float scale = 1 / std::sqrt(variance + eps);
        for (int i = 0; i < count; i++) out[i] = (x[i] - mean) * scale * weight[from + i] + bias[from + i];
    }
};

// Integers as [outputs / COLUMNS][inputs / 2][COLUMNS][2], and their scales, both filled up with zeros.
struct Matrix {
    int64_t inputs, outputs;
    const int16_t* integers;
    const float* scales;
};

// One vector for each segment of a task.
struct Rows {
    int count, width;
    std::vector<float> values;

    Rows(int count, int width) : count(count), width(width), values(count * width) {}
    float* operator[](int row) { return values.data() + row * width; }

    template <class Formula>  // Of a value, its channel, and its place in all the values
    Rows&& map(Formula formula) {
        for (int row = 0, channels = width; row < count; row++) {
            float* __restrict x = (*this)[row];
            for (int c = 0; c < channels; c++) x[c] = formula(x[c], c, row * channels + c);
        }
        return std::move(*this);
    }
};

template <int ROWS>
INLINE void multiply_block(const int16_t* x, int inputs, const int16_t* weights, int32_t (*out)[COLUMNS]) {
    constexpr int VECTORS = COLUMNS * sizeof(int32_t) / sizeof(pairs);
    pairs sums[ROWS][VECTORS] = {};
    for (int k = 0; k < inputs; k += 2)
        for (int row = 0; row < ROWS; row++) {
            int32_t both;
            std::memcpy(&both, x + row * inputs + k, sizeof both);
            for (int i = 0; i < VECTORS; i++) {
                pairs columns;
                std::memcpy(&columns, weights + k * COLUMNS + i * (2 * COLUMNS / VECTORS), sizeof columns);
                sums[row][i] += multiply(both + pairs{}, columns);
            }
        }
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < VECTORS; i++) {
            const pairs sum = sums[row][i];
            std::memcpy(out[row] + i * (COLUMNS / VECTORS), &sum, sizeof sum);
        }
}

Rows product(Rows&& x, const Matrix& matrix) {
    const int width = x.width, inputs = width + width % 2;
    std::vector<int16_t> integers(x.count * inputs);
    std::vector<float> scales(x.count);
    for (int row = 0; row < x.count; row++) {
        const float* values = x[row];
        const float length = std::sqrt(total(width, [=](int i) { return values[i] * values[i]; }) + 1e-20f);
        const float factor = NORM / length;
        for (int i = 0; i < width; i++) integers[row * inputs + i] = int32_t(nearest(values[i] * factor));
        scales[row] = length / NORM;
    }
    Rows out(x.count, matrix.outputs);
    for (int column = 0; column < out.width; column += COLUMNS) {
        const int16_t* weights = matrix.integers + int64_t(column) * inputs;
        for (int row = 0, rows; row < x.count; row += rows) {
            int32_t sums[4][COLUMNS];
            rows = row + 4 <= x.count ? 4 : 1;
            if (rows == 4)
                multiply_block<4>(&integers[row * inputs], inputs, weights, sums);
            else
                multiply_block<1>(&integers[row * inputs], inputs, weights, sums);
            for (int r = 0; r < rows; r++) {
                float values[COLUMNS];
#pragma GCC unroll 1
                for (int c = 0; c < COLUMNS; c++)
                    values[c] = sums[r][c] * scales[row + r] * matrix.scales[column + c];
                if (column + COLUMNS <= out.width)
                    std::memcpy(out[row + r] + column, values, sizeof values);
                else
                    std::copy_n(values, out.width - column, out[row + r] + column);
            }
        }
    }
    return out;
}

struct Layer {
    Norm ln1, ln2, ln_x;
    const float *x_r, *x_w, *x_k, *x_v, *x_a, *x_g, *w0, *a0, *v0, *k_k, *k_a, *r_k, *ffn_x_k;
    Matrix receptance, key, value, output, w1, w2, a1, a2, v1, v2, g1, g2, ffn_key, ffn_value;
};

struct Step {
    int64_t layers, width;
    double norm_eps, group_norm_eps;
    const float* embeddings;
    const Layer* blocks;
    Norm ln_out;
    Matrix head;
    int64_t segments, segments_per_task;
    const int32_t* tokens;
    float* inputs;  // [layers][2][segments][width]
    float* states;  // [layers][segments][heads][key][value]
    double* frequencies;
};

// A normalised input, which replaces the one before it.
struct Shifted {
    Rows x, change;

    Shifted(Rows&& normal, float* previous) : x(std::move(normal)), change(x) {
        change.map([=](float value, int, int at) { return previous[at] - value; });
        std::copy(x.values.begin(), x.values.end(), previous);
    }
    Rows mix(const float* share) {
        return Rows(x).map([share, change = change[0]](float value, int c, int at) {
            return value + share[c] * change[at];
        });
    }
};

// The segments from `first` on, through the whole model. No segment affects another.
struct Task {
    const Step& s;
    int64_t first;
    int count;

    Rows normalised(Rows& x, const Norm& norm) const {
        Rows out(count, s.width);
        for (int row = 0; row < count; row++) norm.apply(x[row], out[row], s.width, s.norm_eps);
        return out;
    }

    Shifted shifted(Rows& x, const Norm& norm, int64_t half) const {
        return Shifted(normalised(x, norm), s.inputs + (half * s.segments + first) * s.width);
    }

    Rows time_mix(int layer, Rows& x, Rows& first_v) const {
        const Layer& p = s.blocks[layer];
        Shifted in = shifted(x, p.ln1, 2 * layer);
        const auto squash = [](float value, int, int) { return sigmoid(value); };
        const auto tanh = [](float value, int, int) { return 2 * sigmoid(2 * value) - 1; };
        Rows r = product(in.mix(p.x_r), p.receptance), key = product(in.mix(p.x_k), p.key);
        Rows d = product(product(in.mix(p.x_w), p.w1).map(tanh), p.w2).map([w0 = p.w0](float z, int c, int) {
            return fixed_exp(-0.60653066f * sigmoid(w0[c] + z));
        });
        Rows rate = product(product(in.mix(p.x_a), p.a1), p.a2).map([a0 = p.a0](float z, int c, int) {
            return sigmoid(a0[c] + z);
        });
        Rows g = product(product(in.mix(p.x_g), p.g1).map(squash), p.g2), v = product(in.mix(p.x_v), p.value);
        if (layer == 0) {
            first_v = v;
        } else {
            Rows gate = product(product(in.mix(p.x_v), p.v1), p.v2);
            v.map([v0 = p.v0, towards = first_v[0], z = gate[0]](float value, int c, int at) {
                return value + (towards[at] - value) * sigmoid(v0[c] + z[at]);
            });
        }
        Rows out(count, s.width);
        for (int row = 0; row < count; row++)
            for (int c = 0; c < s.width; c += N) {
                float* state = s.states + ((layer * s.segments + first + row) * s.width + c) * N;
                one_head(p, c, state, r[row] + c, d[row] + c, key[row] + c, v[row] + c, rate[row] + c,
                         out[row] + c);
            }
        return product(out.map([g = g[0]](float value, int, int at) { return value * g[at]; }), p.output);
    }

    void one_head(const Layer& p, int c, float* __restrict state, const float* r, const float* d,
                  const float* key, const float* __restrict v, const float* rate, float* out) const {
        float k[N], unit[N], u[N] = {}, y[N] = {};
        for (int j = 0; j < N; j++)
            k[j] = key[j] * (1 + (rate[j] - 1) * p.k_a[c + j]), unit[j] = key[j] * p.k_k[c + j];
        const float inverse =
            1 / std::max(std::sqrt(total(N, [&](int j) { return unit[j] * unit[j]; })), 1e-12f);
        for (int j = 0; j < N; j++) unit[j] *= inverse;
        for (int j = 0; j < N; j++)
            for (int i = 0; i < N; i++) u[i] += state[j * N + i] * -unit[j];
        for (int j = 0; j < N; j++) {
            const float decay = d[j], b = unit[j] * rate[j], kj = k[j], rj = r[j];
            for (int i = 0; i < N; i++) {
                state[j * N + i] = state[j * N + i] * decay + b * u[i] + kj * v[i];
                y[i] += state[j * N + i] * rj;
            }
        }
        const float own = total(N, [&](int j) { return r[j] * k[j] * p.r_k[c + j]; });
        p.ln_x.apply(y, out, N, s.group_norm_eps, c);
        for (int i = 0; i < N; i++) out[i] += own * v[i];
    }

    Rows channel_mix(int layer, Rows& x) const {
        const Layer& p = s.blocks[layer];
        Rows hidden = product(shifted(x, p.ln2, 2 * layer + 1).mix(p.ffn_x_k), p.ffn_key);
        return product(hidden.map([](float value, int, int) { return value < 0 ? 0 : value * value; }),
                       p.ffn_value);
    }

    void run() const {
        Rows x(count, s.width), first_v(0, 0);
        for (int row = 0; row < count; row++)
            std::copy_n(s.embeddings + s.tokens[first + row] * s.width, s.width, x[row]);
        const auto add = [&](Rows&& branch) {
            x.map([b = branch[0]](float value, int, int at) { return value + b[at]; });
        };
        for (int layer = 0; layer < s.layers; layer++) {
            add(time_mix(layer, x, first_v));
            add(channel_mix(layer, x));
        }
        Rows logits = product(normalised(x, s.ln_out), s.head);
        for (int row = 0; row < count; row++)
            to_frequencies(logits[row], s.frequencies + (first + row) * 256);
    }

    static void to_frequencies(const float* logits, double* counts) {
        const int likeliest = std::max_element(logits, logits + 256) - logits;
        float odds[256];
        for (int i = 0; i < 256; i++) odds[i] = fixed_exp(logits[i] - logits[likeliest]);
        const float scale = (TOTAL - 256) / total(256, [&](int i) { return odds[i]; });
        for (int i = 0; i < 256; i++) odds[i] = std::floor(odds[i] * scale), counts[i] = odds[i];
        counts[likeliest] += TOTAL - total(256, [&](int i) { return odds[i]; });  // Whole numbers, so exact
    }
};

}  // namespace

extern "C" int predict(const void* arguments, ParallelFor threads) {
    const Step& s = *static_cast<const Step*>(arguments);
    const int64_t size = s.segments_per_task;
    return for_each(threads, (s.segments + size - 1) / size, [&](int64_t task) {
        std::fenv_t callers;  // Which may flush subnormal numbers to zero
        std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV);
        Task{s, task * size, int(std::min(size, s.segments - task * size))}.run();
        std::fesetenv(&callers);
    });
}
