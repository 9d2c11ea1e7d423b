// All that RWKV-7's time mix does between its projections, in one pass over each head of each row: the inputs
// of the recurrence, the recurrence, and the gated readout. Each backend's layer has the plain formulas.
//
// The backward pass computes the inputs again, which is cheaper than reading them.
#include <cmath>

#define CHUNK_STEPS 32
#include "recurrence.h"
typedef SCALAR scalar;

namespace {

using namespace recurrence;

enum Parameter { W0, A0, V0, K_K, K_A, R_K, WEIGHT, BIAS, PARAMETERS };
constexpr float MAX_RATE = 0.60653066f;  // exp(-0.5), so that log d = -MAX_RATE sigmoid(decay + w0)
constexpr float LEAST_NORM = 1e-12f;

// The inputs, or their gradients. The first layer has null for `first`, `blend` and V0.
struct Arrays {
    scalar *r, *key, *value, *first;
    float *decay, *rate, *gate, *blend;  // Of the low-rank products
    float* parameters[PARAMETERS];
    float *state, *initial;  // As `Rows` has them
};

struct Inputs {
    int64_t rows, tokens, heads;
    double eps;
    const bool* reset;
    Arrays in;
};

struct Forward : Inputs {
    scalar* out;
    float* last_state;
    float* y;  // Both null if no backward pass will follow
    Saved* saved;
};

struct Backward : Inputs {
    const float* y;
    Saved* saved;
    const scalar* d_out;
    const float* d_last_state;
    Arrays d;
};

// What the readout and the backward pass need of a token's inputs.
struct Terms {
    Head steepness, rate, share, unit, k, v;
    float norm, bonus;
    Head d_ungated;
    float d_bonus;
};

struct Normed {
    Head normal;
    float scale;
};

// One task's inputs. A head's parameters are read once.
struct Pass {
    const Arrays in;
    const float eps;
    Head p[PARAMETERS];
    struct Room {
        Terms terms[CHUNK];
    };
    Terms* const terms = thread_room<Room>().terms;

    Pass(const Inputs& inputs, int64_t task) : in(inputs.in), eps(inputs.eps) {
        for (int i = 0; i < PARAMETERS; i++)
            p[i] = in.parameters[i] ? Head(in.parameters[i] + task % inputs.heads * N) : 0.0f;
    }

    static void expect(const Arrays& x, const Span& span, Upcoming& upcoming) {
        span.expect(upcoming, x.r, x.key, x.value, x.first, x.decay, x.rate, x.gate, x.blend);
    }

    INLINE Step read(const Span& span, int t) const {
        const int64_t at = span.at(t);
        const Head r(in.r + at), key(in.key + at), value(in.value + at), scaled = key * p[K_K];
        Terms& own = terms[t];
        own.norm = std::sqrt(sum(scaled * scaled));
        own.steepness = sigmoid(Head(in.decay + at) + p[W0]);
        own.rate = sigmoid(Head(in.rate + at) + p[A0]);
        own.v = value;
        if (in.first) {
            own.share = sigmoid(Head(in.blend + at) + p[V0]);
            own.v += (Head(in.first + at) - value) * own.share;
        }
        own.k = key * (1.0f + (own.rate - 1.0f) * p[K_A]);
        own.bonus = sum(r * own.k * p[R_K]);
        own.unit = scaled * (1 / std::max(own.norm, LEAST_NORM));
        return {r, exp(own.steepness * -MAX_RATE), own.k, own.v, -own.unit, own.unit * own.rate};
    }

    INLINE Normed normed(const Head& y) const {
        const Head centred = y - sum(y) / N;
        const float scale = 1 / std::sqrt(sum(centred * centred) / N + eps);
        return {centred * scale, scale};
    }

    INLINE Head ungated(const Head& normal, const Terms& own) const {
        return normal * p[WEIGHT] + p[BIAS] + own.bonus * own.v;
    }
};

struct ForwardPass : Pass {
    const Forward& f;

    void expect(const Span& span, Upcoming& upcoming) const {
        Pass::expect(in, span, upcoming), span.expect(upcoming, f.out, f.y);
    }

    INLINE void write(const Span& span, int t, const Head& y) const {
        const int64_t at = span.at(t);
        (ungated(normed(y).normal, terms[t]) * Head(in.gate + at)).to(f.out + at);
        if (f.y) y.to(f.y + at);
    }
};

struct BackwardPass : Pass {
    const Backward& g;
    Head* const sums;  // This task's part of each parameter's gradient

    void expect(const Span& span, Upcoming& upcoming) const {
        Pass::expect(in, span, upcoming), span.expect(upcoming, g.y, g.d_out),
            Pass::expect(g.d, span, upcoming);
    }

    INLINE Head dy(const Span& span, int t) const {
        const int64_t at = span.at(t);
        const auto [normal, scale] = normed(Head(g.y + at));
        const Head d_out(g.d_out + at);
        Terms& own = terms[t];
        (d_out * ungated(normal, own)).to(g.d.gate + at);
        own.d_ungated = d_out * Head(in.gate + at), own.d_bonus = sum(own.d_ungated * own.v);
        sums[WEIGHT] += own.d_ungated * normal, sums[BIAS] += own.d_ungated;
        const Head d_normal = own.d_ungated * p[WEIGHT];
        return (d_normal - sum(d_normal) / N - normal * (sum(d_normal * normal) / N)) * scale;
    }

    INLINE void write(const Span& span, int t, const Step& of) const {
        const int64_t at = span.at(t);
        const Terms& own = terms[t];
        const Head r(in.r + at), key(in.key + at), of_r_k = own.d_bonus * p[R_K];
        (of.r + of_r_k * own.k).to(g.d.r + at);
        sums[R_K] += own.d_bonus * r * own.k;

        const Head d_decay = of.d * -MAX_RATE * own.steepness * (1.0f - own.steepness);
        d_decay.to(g.d.decay + at), sums[W0] += d_decay;

        const Head dk = of.k + of_r_k * r, d_unit = of.b * own.rate - of.a;
        const float along = own.norm < LEAST_NORM ? 0 : sum(own.unit * d_unit);
        const Head d_scaled = (d_unit - own.unit * along) * (1 / std::max(own.norm, LEAST_NORM));
        const Head d_rate = (of.b * own.unit + dk * key * p[K_A]) * own.rate * (1.0f - own.rate);
        (d_scaled * p[K_K] + dk * (1.0f + (own.rate - 1.0f) * p[K_A])).to(g.d.key + at);
        d_rate.to(g.d.rate + at), sums[A0] += d_rate;
        sums[K_K] += d_scaled * key, sums[K_A] += dk * key * (own.rate - 1.0f);

        const Head dv = of.v + own.d_ungated * own.bonus;
        if (!in.first) return dv.to(g.d.value + at);
        const Head d_value = dv * (1.0f - own.share);
        const Head d_blend = d_value * own.share * (Head(in.first + at) - Head(in.value + at));
        d_value.to(g.d.value + at), (dv * own.share).to(g.d.first + at);
        d_blend.to(g.d.blend + at), sums[V0] += d_blend;
    }
};

Rows rows_of(const Inputs& x, Saved* saved) {
    return {x.rows, x.tokens, x.heads, x.reset, x.in.initial, saved};
}

}  // namespace

extern "C" int heads_forward(const Forward* f, ParallelFor threads) {
    return for_each(threads, f->rows * f->heads, [f](int64_t task) {
        ForwardPass pass{{*f, task}, *f};
        rows_of(*f, f->saved).forward(pass, task, f->in.state, f->last_state);
    });
}

extern "C" int heads_backward(const Backward* g, ParallelFor threads) {
    const int64_t tasks = g->rows * g->heads;
    std::vector<float> sums(PARAMETERS * tasks * N), d_initial(g->d.initial ? tasks * N * N : 0);
    const int error = for_each(threads, tasks, [&](int64_t task) {
        Head own[PARAMETERS] = {};
        BackwardPass pass{{*g, task}, *g, own};
        float* const of_initial = g->d.initial ? d_initial.data() : nullptr;
        rows_of(*g, g->saved).backward(pass, task, g->d_last_state, g->d.state, of_initial);
        for (int i = 0; i < PARAMETERS; i++) own[i].to(&sums[(i * tasks + task) * N]);
    });
    const int64_t width = g->heads * N;  // Rows are added in their order, so the threads change no bit.
    for (int i = 0; i < PARAMETERS; i++)
        add_rows(&sums[i * tasks * N], g->rows, width, width, g->d.parameters[i]);
    add_rows(d_initial.data(), g->rows, width * N, width * N, g->d.initial);
    return error;
}
