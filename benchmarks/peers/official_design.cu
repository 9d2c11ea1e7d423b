// WKV7 in the design of the official RWKV-LM kernel, to time ours beside: one thread for each channel, each
// step's vectors through shared memory, and a backward pass in one sweep, which undoes the steps between
// saved states by dividing by the decay. Like that kernel, it starts from a zero state and has no resets.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

typedef SCALAR scalar;
#include "wkv7.h"

#define EACH(c) _Pragma("unroll") for (int c = 0; c < N; c++)

__device__ int64_t place(const Inputs& in, int64_t t) {
    return ((blockIdx.x / in.heads * in.tokens + t) * in.heads + blockIdx.x % in.heads) * N + threadIdx.x;
}

__device__ int64_t slot(const Inputs& in, int64_t t) { return blockIdx.x * (in.tokens / CHUNK) + t / CHUNK; }

__global__ void __launch_bounds__(N) official_forward(const Forward f) {
    __shared__ float r[N], d[N], k[N], a[N], b[N];
    const int i = threadIdx.x;
    float state[N] = {};
    for (int64_t t = 0; t < f.tokens; t++) {
        const int64_t at = place(f, t);
        __syncthreads();
        r[i] = f.r[at], d[i] = __expf(-__expf(f.w[at])), k[i] = f.k[at], a[i] = f.a[at], b[i] = f.b[at];
        __syncthreads();
        float u = 0, y = 0, v = f.v[at];
        EACH(j) u += state[j] * a[j];
        EACH(j) state[j] = state[j] * d[j] + u * b[j] + v * k[j], y += state[j] * r[j];
        f.y[at] = y;
        Saved& saved = f.saved[slot(f, t)];
        saved.u[t % CHUNK][i] = u;
        if (t % CHUNK == CHUNK - 1) {
            EACH(j) saved.state[j][i] = state[j];
        }
    }
}

__global__ void __launch_bounds__(N) official_backward(const Backward g) {
    __shared__ float r[N], d[N], k[N], v[N], a[N], b[N], dy[N], u[N], h[N];
    const int i = threadIdx.x;
    float column[N] = {}, grad_row[N] = {}, grad_column[N] = {};
    for (int64_t t = g.tokens - 1; t >= 0; t--) {
        const int64_t at = place(g, t);
        const Saved& saved = g.saved[slot(g, t)];
        const float rate = __expf(g.w[at]), di = __expf(-rate), ri = g.r[at], ki = g.k[at], ai = g.a[at];
        const float bi = g.b[at], dyi = g.dy[at];
        __syncthreads();
        r[i] = ri, d[i] = di, k[i] = ki, v[i] = g.v[at], a[i] = ai, b[i] = bi, dy[i] = dyi;
        u[i] = saved.u[t % CHUNK][i];
        __syncthreads();
        if (t % CHUNK == CHUNK - 1) {
            EACH(j) column[j] = saved.state[i][j];
        }
        const float undo = 1 / di;
        float dr = 0, dd = 0, dk = 0, dv = 0, da = 0, db = 0, hi = 0;
        EACH(j) {
            dr += column[j] * dy[j];
            column[j] = (column[j] - ki * v[j] - bi * u[j]) * undo;
            grad_row[j] += dyi * r[j], grad_column[j] += ri * dy[j];
            dd += grad_column[j] * column[j], dk += grad_column[j] * v[j], db += grad_column[j] * u[j];
            dv += grad_row[j] * k[j], hi += grad_row[j] * b[j];
        }
        h[i] = hi;
        __syncthreads();
        EACH(j) {
            da += column[j] * h[j];
            grad_row[j] = grad_row[j] * d[j] + hi * a[j], grad_column[j] = grad_column[j] * di + ai * h[j];
        }
        g.dr[at] = dr, g.dw[at] = -dd * di * rate, g.dk[at] = dk, g.dv[at] = dv, g.da[at] = da, g.db[at] = db;
    }
}

template <class Arguments>
int start(void (*kernel)(Arguments), Arguments* in, const int64_t* device_and_stream) {
    void* pointers[] = {in};
    if (in->tokens % CHUNK || !in->saved) return cudaErrorInvalidValue;
    return cudaLaunchKernel(kernel, dim3(in->rows * in->heads), dim3(N), pointers, 0,
                            cudaStream_t(device_and_stream[1]));
}

extern "C" int wkv7_forward(Forward* f, const int64_t* on) { return start(official_forward, f, on); }
extern "C" int wkv7_backward(Backward* g, const int64_t* on) { return start(official_backward, g, on); }
extern "C" const char* describe_error(int error) { return cudaGetErrorString(cudaError_t(error)); }
