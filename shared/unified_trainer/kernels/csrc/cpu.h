// Vectors and threads for the CPU kernels. With GCC's and Clang's vector types, one source compiles to
// AVX-512, AVX2, NEON or SSE.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

template <int COUNT>
struct Lanes {
    typedef float Floats __attribute__((vector_size(4 * COUNT)));
};
typedef Lanes<LANES>::Floats vec;
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

struct bf16 {
    uint16_t bits;
};

INLINE vec splat(float x) { return x - vec{}; }

INLINE vec load(const float* from) {
    vec x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

INLINE vec load(const bf16* from) {
    halves x;
    std::memcpy(&x, from, sizeof x);
    return (vec)(__builtin_convertvector(x, words) << 16);
}

INLINE void store(float* to, vec x) { std::memcpy(to, &x, sizeof x); }

INLINE void store(bf16* to, vec x) {
    const words bits = (words)x, nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const halves rounded = __builtin_convertvector(x == x ? nearest : words{} + 0x7FC0, halves);
    std::memcpy(to, &rounded, sizeof rounded);
}

// Within two units in the last place. It is 0 below -87, and stops growing at 88.
INLINE vec exp(vec x) {
    const vec bounded = x > 88.0f ? splat(88.0f) : x;
    const vec shifted = bounded * 1.44269504f + 12582912.0f;  // The low bits now hold round(x / ln 2).
    const vec n = shifted - 12582912.0f;
    const vec rest = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    for (float term : terms) series = series * rest + term;
    return x < -87.0f ? vec{} : series * (vec)(((words)shifted + 127) << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exp(-x)); }

// Adds one half of the lanes to the other, until one is left.
template <int COUNT = LANES>
INLINE float total(const typename Lanes<COUNT>::Floats& x) {
    if constexpr (COUNT == 2) {
        return x[0] + x[1];
    } else {
        typename Lanes<COUNT / 2>::Floats halves[2];
        std::memcpy(halves, &x, sizeof x);
        return total<COUNT / 2>(halves[0] + halves[1]);
    }
}

// The sum of `term(i)` over the vectors of `count` elements.
template <class Term>
INLINE float sum(int64_t count, Term term) {
    vec sums = {};
    for (int64_t i = 0; i < count; i += LANES) sums += term(i);
    return total(sums);
}

// Adds up rows of `count` elements that lie `stride` apart, in their order. A null result is not wanted.
inline void add_rows(const float* parts, int64_t rows, int64_t stride, int64_t count, float* result) {
    for (int64_t i = 0; result && i < count; i += LANES) {
        vec sum = {};
        for (int64_t row = 0; row < rows; row++) sum += load(parts + row * stride + i);
        store(result + i, sum);
    }
}

// For a loop that streams through these arrays. The processor's own prefetcher stops at the end of each page.
template <class... T>
INLINE void fetch_ahead(const T*... places) {
    (__builtin_prefetch(reinterpret_cast<const char*>(places) + 4096, 0, 2), ...);
}

// Runs tasks on the framework's threads, with the signature of `torch_parallel_for`. Threads of ours would
// compete with those that a framework leaves spinning.
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain,
                               void (*run)(int64_t begin, int64_t end, void* context), void* context);

// What a task computes must not depend on the thread that runs it.
template <class Task>
int for_each(ParallelFor parallel_for, int64_t count, Task task) {
    const auto run = [](int64_t begin, int64_t end, void* context) {
        for (int64_t index = begin; index < end; index++) (*static_cast<Task*>(context))(index);
    };
    return parallel_for(0, count, 1, run, &task);
}

// Calls `body(first, end)` for parts of `size` each.
template <class Body>
int for_each_part(ParallelFor threads, int64_t count, int64_t size, Body body) {
    return for_each(threads, (count + size - 1) / size,
                    [=](int64_t task) { body(task * size, std::min(count, (task + 1) * size)); });
}
