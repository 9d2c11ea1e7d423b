// Just enough of CUDA to run a kernel's source on a CPU. Blocks run one after another, so `static` memory is
// a block's shared memory, and each thread of a block is a real thread.
#pragma once
#include <barrier>
#include <cmath>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(threads)
#define __shared__ static
#define __expf expf

struct dim3 {
    unsigned x;
    dim3(unsigned x = 0) : x(x) {}
};
inline thread_local dim3 threadIdx, blockIdx;
inline thread_local std::barrier<>* block_barrier;
inline void __syncthreads() { block_barrier->arrive_and_wait(); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
typedef struct Opaque* cudaStream_t;
inline const char* cudaGetErrorString(cudaError_t error) {
    return error == 2 ? "invalid device" : "invalid value";
}
inline cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }

// So that a test can see which stream the kernels were given.
extern "C" {
cudaStream_t last_stream;
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
    last_stream = stream;
    std::barrier<> barrier(block.x);
    std::vector<std::thread> threads;
    for (unsigned thread = 0; thread < block.x; thread++)
        threads.emplace_back([&, thread] {
            threadIdx.x = thread, block_barrier = &barrier;
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                kernel(*static_cast<Arguments*>(arguments[0]));
                __syncthreads();
            }
        });
    for (std::thread& thread : threads) thread.join();
    return cudaSuccess;
}
