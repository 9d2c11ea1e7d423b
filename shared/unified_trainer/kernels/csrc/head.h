// The channels of one of RWKV-7's heads at one token, as a value with element-wise arithmetic.
#pragma once
#include "cpu.h"

struct Head {
    static constexpr int PARTS = HEAD_SIZE / LANES;
    vec parts[PARTS];

    Head() = default;
    INLINE Head(float x) { UNROLLED for (vec& part : parts) part = splat(x); }
    template <class T>
    INLINE explicit Head(const T* from) {
        UNROLLED for (int i = 0; i < PARTS; i++) parts[i] = load(from + i * LANES);
    }
    template <class T>
    INLINE void to(T* place) const {
        UNROLLED for (int i = 0; i < PARTS; i++) store(place + i * LANES, parts[i]);
    }
    INLINE float operator[](int channel) const { return reinterpret_cast<const float*>(parts)[channel]; }
};

#define EACH_PART(formula)                                                    \
    Head result;                                                              \
    UNROLLED for (int i = 0; i < Head::PARTS; i++) result.parts[i] = formula; \
    return result

INLINE Head operator+(const Head& x, const Head& y) { EACH_PART(x.parts[i] + y.parts[i]); }
INLINE Head operator-(const Head& x, const Head& y) { EACH_PART(x.parts[i] - y.parts[i]); }
INLINE Head operator*(const Head& x, const Head& y) { EACH_PART(x.parts[i] * y.parts[i]); }
INLINE Head operator/(const Head& x, const Head& y) { EACH_PART(x.parts[i] / y.parts[i]); }
INLINE Head operator-(const Head& x) { EACH_PART(-x.parts[i]); }
INLINE void operator+=(Head& x, const Head& y) { x = x + y; }
INLINE Head exp(const Head& x) { EACH_PART(exp(x.parts[i])); }
INLINE Head sigmoid(const Head& x) { EACH_PART(sigmoid(x.parts[i])); }

// x, but zero in each channel in which `mask` is.
INLINE Head masked(const Head& x, const Head& mask) { EACH_PART(mask.parts[i] == 0.0f ? vec{} : x.parts[i]); }

INLINE float sum(const Head& x) {
    vec lanes = x.parts[0];
    UNROLLED for (int i = 1; i < Head::PARTS; i++) lanes += x.parts[i];
    return total(lanes);
}

INLINE bool any_below(const Head& x, float limit) {
    vec found = {};
    UNROLLED for (vec part : x.parts) found = part < limit ? splat(1) : found;
    return total(found) > 0;
}
