// RWKV-7's element-wise work on a CPU, each stretch in one pass over memory. layers/rwkv7_elementwise.py has the
// plain formulas. A backward pass computes the forward values again, which is cheaper than reading them.
//
// One task is BLOCK tokens. It adds its part of the parameters' gradients to its own row of `sums`, which
// is [tasks][parameters][width], so the result does not depend on the number of threads.
#include "cpu.h"
typedef SCALAR scalar;

namespace {

constexpr int N = HEAD_SIZE, BLOCK = 32, MAX_MIXES = 6;

// The channels of one head at one token.
struct Head {
    vec parts[N / LANES];

    Head() = default;
    INLINE Head(float x) {
        for (vec& part : parts) part = splat(x);
    }
    template <class T>
    INLINE explicit Head(const T* from) {
        for (int i = 0; i < N / LANES; i++) parts[i] = load(from + i * LANES);
    }
    template <class T>
    INLINE void to(T* place) const {
        for (int i = 0; i < N / LANES; i++) store(place + i * LANES, parts[i]);
    }
};

#define EACH_PART(formula)                                         \
    Head result;                                                   \
    for (int i = 0; i < N / LANES; i++) result.parts[i] = formula; \
    return result

INLINE Head operator+(const Head& x, const Head& y) { EACH_PART(x.parts[i] + y.parts[i]); }
INLINE Head operator-(const Head& x, const Head& y) { EACH_PART(x.parts[i] - y.parts[i]); }
INLINE Head operator*(const Head& x, const Head& y) { EACH_PART(x.parts[i] * y.parts[i]); }
INLINE Head sigmoid(const Head& x) { EACH_PART(::sigmoid(x.parts[i])); }

INLINE vec log_sigmoid(vec x) {
    // log(1 + e) = 2 atanh(e / (2 + e)), whose series falls by a factor of 9 or more with each term.
    const vec e = exp(x < 0.0f ? x : -x), s = e / (2.0f + e);
    vec series = {};
    for (int odd = 15; odd > 0; odd -= 2) series = series * (s * s) + 2.0f / odd;
    return (x < 0.0f ? x : vec{}) - s * series;
}
INLINE Head log_sigmoid(const Head& x) { EACH_PART(log_sigmoid(x.parts[i])); }

INLINE float sum(const Head& x) {
    vec lanes = {};
    for (vec part : x.parts) lanes += part;
    return total(lanes);
}

struct Shape {
    int64_t rows, tokens, width;
};

// One head at one token: where it lies in a sequence, in a parameter, and in `sums`.
struct Place {
    int64_t token, at, channel, task, width;

    template <int parameters>
    INLINE void add(float* sums, int parameter, const Head& x) const {
        float* place = sums + (task * parameters + parameter) * width + channel;
        (Head(place) + x).to(place);
    }
};

template <class Body>
int for_each_head(ParallelFor threads, const Shape& shape, Body body) {
    const int64_t tokens = shape.rows * shape.tokens;
    return for_each(threads, (tokens + BLOCK - 1) / BLOCK, [&](int64_t task) {
        for (int64_t token = task * BLOCK; token < tokens && token < (task + 1) * BLOCK; token++)
            for (int64_t channel = 0; channel < shape.width; channel += N)
                body(Place{token, token * shape.width + channel, channel, task, shape.width});
    });
}

}  // namespace

struct Mix : Shape {
    const float* x;
    const bool* reset;
    const float* shares[MAX_MIXES];  // Null after the last
    scalar* mixes[MAX_MIXES];        // In the backward pass, their gradients
    float *dx, *sums;

    bool starts_anew(int64_t token) const { return token % tokens == 0 || (reset && reset[token]); }
    INLINE Head to_previous(const Place& p) const {
        return (starts_anew(p.token) ? Head(0.0f) : Head(x + p.at - width)) - Head(x + p.at);
    }
};

extern "C" int mix_forward(const Mix* m, ParallelFor threads) {
    return for_each_head(threads, *m, [m](const Place& p) {
        const Head x(m->x + p.at), change = m->to_previous(p);
        for (int i = 0; i < MAX_MIXES && m->shares[i]; i++)
            (x + Head(m->shares[i] + p.channel) * change).to(m->mixes[i] + p.at);
    });
}

extern "C" int mix_backward(const Mix* m, ParallelFor threads) {
    return for_each_head(threads, *m, [m](const Place& p) {
        const Head change = m->to_previous(p);
        const bool followed = !m->starts_anew(p.token + 1);
        Head dx = 0.0f;
        for (int i = 0; i < MAX_MIXES && m->shares[i]; i++) {
            const Head grad(m->mixes[i] + p.at), next = followed ? Head(m->mixes[i] + p.at + p.width) : 0.0f;
            dx = dx + grad + Head(m->shares[i] + p.channel) * (next - grad);
            p.add<MAX_MIXES>(m->sums, i, grad * change);
        }
        dx.to(m->dx + p.at);
    });
}

struct Keys : Shape {
    const scalar *key, *decay, *rate;
    const float *w0, *a0, *k_k, *k_a;
    float* w;  // In the backward pass, these four are gradients.
    scalar *k, *a, *b;
    scalar *d_key, *d_decay, *d_rate;
    float* sums;
};

extern "C" int keys_forward(const Keys* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        const Head key(s->key + p.at), rate = sigmoid(Head(s->rate + p.at) + Head(s->a0 + p.channel));
        const Head scaled = key * Head(s->k_k + p.channel);
        const Head unit = scaled * (1 / __builtin_fmaxf(__builtin_sqrtf(sum(scaled * scaled)), 1e-12f));
        (log_sigmoid(Head(s->decay + p.at) + Head(s->w0 + p.channel)) - 0.5f).to(s->w + p.at);
        (key * (1.0f + (rate - 1.0f) * Head(s->k_a + p.channel))).to(s->k + p.at);
        (0.0f - unit).to(s->a + p.at);
        (unit * rate).to(s->b + p.at);
    });
}

extern "C" int keys_backward(const Keys* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        const Head key(s->key + p.at), k_k(s->k_k + p.channel), k_a(s->k_a + p.channel);
        const Head dk(s->k + p.at), db(s->b + p.at);
        const Head rate = sigmoid(Head(s->rate + p.at) + Head(s->a0 + p.channel)), scaled = key * k_k;
        const float norm = __builtin_sqrtf(sum(scaled * scaled)), inverse = 1 / __builtin_fmaxf(norm, 1e-12f);
        const Head unit = scaled * inverse, d_unit = db * rate - Head(s->a + p.at);
        const Head d_scaled = (d_unit - unit * (norm < 1e-12f ? 0 : sum(unit * d_unit))) * inverse;
        const Head d_rate = (db * unit + dk * key * k_a) * rate * (1.0f - rate);
        const Head d_decay =
            Head(s->w + p.at) * sigmoid(0.0f - Head(s->decay + p.at) - Head(s->w0 + p.channel));
        (d_scaled * k_k + dk * (1.0f + (rate - 1.0f) * k_a)).to(s->d_key + p.at);
        d_decay.to(s->d_decay + p.at), d_rate.to(s->d_rate + p.at);
        p.add<4>(s->sums, 0, d_decay), p.add<4>(s->sums, 1, d_rate);
        p.add<4>(s->sums, 2, d_scaled * key), p.add<4>(s->sums, 3, dk * key * (rate - 1.0f));
    });
}

struct Values : Shape {
    const scalar *value, *first, *gate;
    const float* v0;
    scalar* v;  // In the backward pass, its gradient
    scalar *d_value, *d_first, *d_gate;
    float* sums;
};

extern "C" int values_forward(const Values* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        const Head value(s->value + p.at), share = sigmoid(Head(s->gate + p.at) + Head(s->v0 + p.channel));
        (value + (Head(s->first + p.at) - value) * share).to(s->v + p.at);
    });
}

extern "C" int values_backward(const Values* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        const Head dv(s->v + p.at), share = sigmoid(Head(s->gate + p.at) + Head(s->v0 + p.channel));
        const Head d_value = dv * (1.0f - share);
        const Head d_gate = d_value * share * (Head(s->first + p.at) - Head(s->value + p.at));
        d_value.to(s->d_value + p.at), (dv * share).to(s->d_first + p.at), d_gate.to(s->d_gate + p.at);
        p.add<1>(s->sums, 0, d_gate);
    });
}

struct Readout : Shape {
    double eps;
    const scalar *y, *r, *k, *v, *g;
    const float *weight, *bias, *r_k;
    scalar* out;  // In the backward pass, its gradient
    scalar *dy, *dr, *dk, *dv, *dg;
    float* sums;

    struct Terms {
        Head normal, ungated;
        float scale, bonus;
    };
    INLINE Terms terms(const Place& p) const {
        const Head centred = Head(y + p.at) - sum(Head(y + p.at)) / N;
        const float scale = 1 / __builtin_sqrtf(sum(centred * centred) / N + float(eps));
        const float bonus = sum(Head(r + p.at) * Head(k + p.at) * Head(r_k + p.channel));
        const Head normal = centred * scale;
        return {normal, normal * Head(weight + p.channel) + Head(bias + p.channel) + bonus * Head(v + p.at),
                scale, bonus};
    }
};

extern "C" int readout_forward(const Readout* s, ParallelFor threads) {
    return for_each_head(
        threads, *s, [s](const Place& p) { (s->terms(p).ungated * Head(s->g + p.at)).to(s->out + p.at); });
}

extern "C" int readout_backward(const Readout* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        const Readout::Terms t = s->terms(p);
        const Head d_out(s->out + p.at), r(s->r + p.at), k(s->k + p.at), r_k(s->r_k + p.channel);
        const Head grad = d_out * Head(s->g + p.at), d_normal = grad * Head(s->weight + p.channel);
        const float d_bonus = sum(grad * Head(s->v + p.at));
        ((d_normal - sum(d_normal) / N - t.normal * (sum(d_normal * t.normal) / N)) * t.scale)
            .to(s->dy + p.at);
        (d_bonus * k * r_k).to(s->dr + p.at), (d_bonus * r * r_k).to(s->dk + p.at);
        (grad * t.bonus).to(s->dv + p.at), (d_out * t.ungated).to(s->dg + p.at);
        p.add<3>(s->sums, 0, grad * t.normal), p.add<3>(s->sums, 1, grad),
            p.add<3>(s->sums, 2, d_bonus * r * k);
    });
}

// The gradient is taken from the output, which the next layer keeps anyway.
struct SquaredRelu : Shape {
    const scalar* x;  // In the backward pass, the output's gradient
    scalar *out, *dx;
};

extern "C" int squared_relu_forward(const SquaredRelu* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        for (int64_t at = p.at; at < p.at + N; at += LANES) {
            const vec x = load(s->x + at);
            store(s->out + at, x < 0.0f ? vec{} : x * x);
        }
    });
}

extern "C" int squared_relu_backward(const SquaredRelu* s, ParallelFor threads) {
    return for_each_head(threads, *s, [s](const Place& p) {
        float roots[N];
        Head(s->out + p.at).to(roots);
        for (float& root : roots) root = __builtin_sqrtf(root);
        (2.0f * Head(roots) * Head(s->x + p.at)).to(s->dx + p.at);
    });
}
