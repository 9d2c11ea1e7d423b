// WKV7 on CUDA, in fp32 registers; wkv7.h explains the sweeps. A block is one head of one row. Each of its N
// threads holds one row or column of the matrix, and the steps of a chunk come through shared memory.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

typedef SCALAR scalar;
#include "wkv7.h"

namespace {

struct alignas(16) Steps {
    float values[CHUNK][N];
    __device__ float* operator[](int step) { return values[step]; }
};

__host__ __device__ int64_t chunks_of(const Inputs& in) { return (in.tokens + CHUNK - 1) / CHUNK; }

// This thread's channel, at up to CHUNK steps of one head.
struct Chunk {
    const Inputs& in;
    int64_t token, start;
    int length;

    __device__ Chunk(const Inputs& in, int64_t task, int64_t index) : in(in) {
        const int64_t left = in.tokens - index * CHUNK;
        token = task / in.heads * in.tokens + index * CHUNK;
        start = (token * in.heads + task % in.heads) * N + threadIdx.x;
        length = left < CHUNK ? left : CHUNK;
    }
    __device__ int64_t at(int t) const { return start + t * in.heads * N; }
    __device__ bool reset(int t) const { return in.reset && in.reset[token + t]; }
    __device__ float d(int t) const { return reset(t) ? 0.0f : expf(-expf(in.w[at(t)])); }
    __device__ float a(int t) const { return reset(t) ? 0.0f : float(in.a[at(t)]); }
};

// The key side of a chunk, for the threads that each hold a value channel.
struct Keys {
    Steps r, d, k, a, b;

    __device__ void share(const Chunk& c) {
        const int j = threadIdx.x;
        __syncthreads();  // The last chunk has been read by all.
        for (int t = 0; t < c.length; t++) {
            r[t][j] = c.in.r[c.at(t)], k[t][j] = c.in.k[c.at(t)], b[t][j] = c.in.b[c.at(t)];
            d[t][j] = c.d(t), a[t][j] = c.a(t);
        }
        __syncthreads();
    }
};

// The value side of a chunk, for the threads that each hold a key channel.
struct Values {
    Steps u, v, h, dy;

    __device__ void share(const Chunk& c, const Backward& g, const Saved& saved) {
        const int i = threadIdx.x;
        __syncthreads();
        for (int t = 0; t < c.length; t++)
            u[t][i] = saved.u[t][i], v[t][i] = g.v[c.at(t)], h[t][i] = g.h[c.at(t)], dy[t][i] = g.dy[c.at(t)];
        __syncthreads();
    }
};

// Unrolled, so that an array indexed by `c` stays in registers.
#define EACH(c) _Pragma("unroll") for (int c = 0; c < N; c++)

// Four sums side by side, so that no addition waits for the one before.
__device__ float dot(const float (&held)[N], const float* shared) {
    float sums[4] = {};
    EACH(c) sums[c % 4] += held[c] * shared[c];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

__global__ void __launch_bounds__(N) forward(const Forward f) {
    __shared__ Keys keys;
    const int64_t task = blockIdx.x;
    const int i = threadIdx.x;
    float state[N];
    EACH(j) state[j] = f.state[(task * N + i) * N + j];
    for (int64_t index = 0; index < chunks_of(f); index++) {
        const Chunk c(f, task, index);
        Saved* saved = f.saved ? f.saved + task * chunks_of(f) + index : nullptr;
        if (saved) {
            EACH(j) saved->state[i][j] = state[j];
        }
        keys.share(c);
        for (int t = 0; t < c.length; t++) {
            const float v = f.v[c.at(t)], u = dot(state, keys.a[t]);
            EACH(j) state[j] = state[j] * keys.d[t][j] + u * keys.b[t][j] + v * keys.k[t][j];
            f.y[c.at(t)] = dot(state, keys.r[t]);
            if (saved) saved->u[t][i] = u;
        }
    }
    EACH(j) f.end_state[(task * N + i) * N + j] = state[j];
}

__global__ void __launch_bounds__(N) backward_by_value(const Backward g) {
    __shared__ Keys keys;
    const int64_t task = blockIdx.x;
    float grad[N];
    EACH(j) grad[j] = g.d_end_state[(task * N + threadIdx.x) * N + j];
    for (int64_t index = chunks_of(g) - 1; index >= 0; index--) {
        const Chunk c(g, task, index);
        keys.share(c);
        for (int t = c.length - 1; t >= 0; t--) {
            const float dy = g.dy[c.at(t)];
            EACH(j) grad[j] += dy * keys.r[t][j];
            const float h = dot(grad, keys.b[t]);
            g.h[c.at(t)] = h, g.dv[c.at(t)] = dot(grad, keys.k[t]);
            EACH(j) grad[j] = grad[j] * keys.d[t][j] + h * keys.a[t][j];
        }
    }
}

// Leaves in `dw` what each step finds added to the running sum: at a saved state, all of it.
__global__ void __launch_bounds__(N) backward_by_key(const Backward g) {
    __shared__ Values values;
    const int64_t task = blockIdx.x;
    const int j = threadIdx.x;
    float grad[N];
    EACH(i) grad[i] = g.d_end_state[(task * N + i) * N + j];
    for (int64_t index = chunks_of(g) - 1; index >= 0; index--) {
        const Chunk c(g, task, index);
        const Saved& saved = g.saved[task * chunks_of(g) + index];
        values.share(c, g, saved);
        for (int t = c.length - 1; t >= 0; t--) {
            const float r = g.r[c.at(t)], k = g.k[c.at(t)], b = g.b[c.at(t)], d = c.d(t), a = c.a(t);
            EACH(i) grad[i] += values.dy[t][i] * r;
            const float dk = dot(grad, values.v[t]), db = dot(grad, values.u[t]);
            g.dk[c.at(t)] = dk, g.db[c.at(t)] = db;
            if (t + 1 < c.length) g.dw[c.at(t + 1)] = k * dk + b * db;
            EACH(i) grad[i] = grad[i] * d + values.h[t][i] * a;
        }
        float column_sum = 0;
        EACH(i) column_sum += grad[i] * saved.state[i][j];
        g.dw[c.at(0)] = column_sum;
    }
    EACH(i) g.d_state[(task * N + i) * N + j] = grad[i];
}

// Chunks do not depend on each other here, so each has a block of its own.
__global__ void __launch_bounds__(N) replay(const Backward g) {
    __shared__ Values values;
    const Chunk c(g, blockIdx.x / chunks_of(g), blockIdx.x % chunks_of(g));
    const Saved& saved = g.saved[blockIdx.x];
    float state[N], running = 0;
    EACH(i) state[i] = saved.state[i][threadIdx.x];
    values.share(c, g, saved);
    for (int t = 0; t < c.length; t++) {
        const float r = g.r[c.at(t)], k = g.k[c.at(t)], b = g.b[c.at(t)], d = c.d(t);
        const float da = c.reset(t) ? 0.0f : dot(state, values.h[t]);
        running += g.dw[c.at(t)] - c.a(t) * da;
        // Where d is 0, so is the sum, but for rounding that a large w would blow up.
        g.dw[c.at(t)] = d == 0 ? 0.0f : -expf(g.w[c.at(t)]) * running;
        EACH(i) state[i] = state[i] * d + values.u[t][i] * b + values.v[t][i] * k;
        const float dr = dot(state, values.dy[t]);
        running -= r * dr;
        g.dr[c.at(t)] = dr, g.da[c.at(t)] = da;
    }
}

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments), int64_t blocks, Arguments* arguments, cudaStream_t stream) {
    void* pointers[] = {arguments};
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(N), pointers, 0, stream);
}

}  // namespace

struct Stream {
    int64_t device;
    cudaStream_t handle;
};

extern "C" int wkv7_forward(Forward* f, const Stream* on) {
    if (cudaError_t error = cudaSetDevice(on->device)) return error;
    return launch(forward, f->rows * f->heads, f, on->handle);
}

extern "C" int wkv7_backward(Backward* g, const Stream* on) {
    const int64_t tasks = g->rows * g->heads;
    if (cudaError_t error = cudaSetDevice(on->device)) return error;
    if (cudaError_t error = launch(backward_by_value, tasks, g, on->handle)) return error;
    if (cudaError_t error = launch(backward_by_key, tasks, g, on->handle)) return error;
    return launch(replay, tasks * chunks_of(*g), g, on->handle);
}

extern "C" const char* describe_error(int error) { return cudaGetErrorString(cudaError_t(error)); }
