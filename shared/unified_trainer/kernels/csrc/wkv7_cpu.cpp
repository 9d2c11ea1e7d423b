// The operator of wkv7.h on a CPU, for any decay.
#define CHUNK_STEPS 16  // Under a strong decay, a longer running sum would cost the gradient of w its digits.
#include "recurrence.h"
typedef SCALAR scalar;
#include "wkv7.h"

namespace {

using recurrence::Span;
using recurrence::Step;
static_assert(sizeof(Saved) == sizeof(recurrence::Saved));

recurrence::Rows rows_of(const Inputs& in, const Saved* saved) {
    return {in.rows, in.tokens, in.heads, in.reset, nullptr, (recurrence::Saved*)saved};
}

INLINE Step step_at(const Inputs& in, int64_t at) {
    const Head d = exp(-exp(Head(in.w + at)));
    return {Head(in.r + at), d, Head(in.k + at), Head(in.v + at), Head(in.a + at), Head(in.b + at)};
}

struct ForwardPass : Forward {
    void expect(const Span& span, Upcoming& upcoming) const { span.expect(upcoming, r, w, k, v, a, b, y); }
    INLINE Step read(const Span& span, int t) const { return step_at(*this, span.at(t)); }
    INLINE void write(const Span& span, int t, const Head& result) const { result.to(y + span.at(t)); }
};

struct BackwardPass {
    const Backward g;

    void expect(const Span& span, Upcoming& upcoming) const {
        span.expect(upcoming, g.r, g.w, g.k, g.v, g.a, g.b, g.dy, g.dr, g.dw, g.dk, g.dv, g.da, g.db);
    }
    INLINE Step read(const Span& span, int t) const { return step_at(g, span.at(t)); }
    INLINE Head dy(const Span& span, int t) const { return Head(g.dy + span.at(t)); }
    INLINE void write(const Span& span, int t, const Step& of) const {
        const int64_t at = span.at(t);
        of.r.to(g.dr + at), of.k.to(g.dk + at), of.v.to(g.dv + at), of.a.to(g.da + at), of.b.to(g.db + at);
        (-exp(Head(g.w + at)) * of.d).to(g.dw + at);
    }
};

}  // namespace

extern "C" int wkv7_forward(const Forward* f, ParallelFor threads) {
    return for_each(threads, f->rows * f->heads, [f](int64_t task) {
        ForwardPass pass{*f};
        rows_of(*f, f->saved).forward(pass, task, f->state, f->end_state);
    });
}

extern "C" int wkv7_backward(const Backward* g, ParallelFor threads) {
    return for_each(threads, g->rows * g->heads, [g](int64_t task) {
        BackwardPass pass{*g};
        rows_of(*g, g->saved).backward(pass, task, g->d_end_state, g->d_state, nullptr);
    });
}
