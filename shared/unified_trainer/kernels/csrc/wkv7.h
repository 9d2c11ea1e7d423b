// The arguments of the WKV7 kernels, for the CPU and for CUDA. The includer defines `scalar`.
//
// Per head, with the decay d = exp(-exp(w)), and a state S of [value channel][key channel]:
//
//     u = S a        S' = S diag(d) + u b^T + v k^T        y = S' r
//
// A reset is a step with d = 0 and a = 0. The forward pass saves each u, and S before every CHUNK steps.
// With G the gradient of S' (y's included) and h = G b, the backward pass is three sweeps:
//
//     backwards, G by value channel:    h, and dv = G k
//     backwards, G by key channel:      dk = G^T v and db = G^T u
//     forwards from each saved state:   dr = S'^T dy and da = S^T h
//
// None needs G and S of the same step, so no state is stored or undone. Only the gradient of log d does
// need both, but it obeys a running sum. That starts at each saved state as the column sums of dS * S, and
// each step takes a * da from it, reads the gradient off, and adds b * db + k * dk - r * dr.
#pragma once
#include <cstdint>

constexpr int N = HEAD_SIZE;
constexpr int CHUNK = 16;

struct Saved {
    float state[N][N];
    float u[CHUNK][N];
};

// Sequences are [rows][tokens][heads][N], states [rows][heads][N][N], and `saved` [rows][heads][chunks].
struct Inputs {
    int64_t rows, tokens, heads;
    const scalar* r;
    const float* w;
    const scalar *k, *v, *a, *b;
    const bool* reset;  // [rows][tokens], or null
};

struct Forward : Inputs {
    const float* state;
    scalar* y;
    float* end_state;
    Saved* saved;  // Null if no backward pass will follow
};

struct Backward : Inputs {
    const Saved* saved;
    const scalar* dy;
    const float* d_end_state;
    scalar* dr;
    float* dw;
    scalar *dk, *dv, *da, *db;
    float* d_state;
    float* h;  // Scratch of a sequence's size, for CUDA alone
};
