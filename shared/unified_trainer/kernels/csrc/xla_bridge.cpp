// Lets XLA call any of our kernels. A handler fills the kernel's struct with its constants and buffers, and
// gives it XLA's own threads or stream. A program names its kernels, so it stays valid in a compilation
// cache.
#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

struct Kernel {
    int (*run)(const void* fields, const void* place);
    const char* (*describe_error)(int);  // For CUDA alone
};

std::mutex lock;
std::map<std::string, Kernel, std::less<>> kernels;

// What each pointer of the struct is.
enum Slot : int64_t { NULL_POINTER, NEXT_ARGUMENT, NEXT_RESULT };
using Numbers = ffi::Span<const int64_t>;

ffi::Error call(const void* place, std::string_view name, Numbers constants, Numbers slots,
                ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    std::vector<int64_t> fields(constants.begin(), constants.end());
    size_t argument = 0, result = 0;
    for (const int64_t slot : slots) {
        void* data = nullptr;
        if (slot == NEXT_ARGUMENT) data = arguments.get<ffi::AnyBuffer>(argument++)->untyped_data();
        if (slot == NEXT_RESULT) data = (*results.get<ffi::AnyBuffer>(result++))->untyped_data();
        fields.push_back(reinterpret_cast<int64_t>(data));
    }
    std::unique_lock<std::mutex> held(lock);
    const auto found = kernels.find(name);
    if (found == kernels.end()) return ffi::Error::Internal(std::string(name) + " has not been loaded");
    const Kernel kernel = found->second;
    held.unlock();
    const int error = kernel.run(fields.data(), place);
    if (!error) return ffi::Error::Success();
    const std::string why = kernel.describe_error ? kernel.describe_error(error) : std::to_string(error);
    return ffi::Error::Internal(std::string(name) + " could not start: " + why);
}

thread_local ffi::ThreadPool* pool;

// The `ParallelFor` of cpu.h. The caller takes tasks too, so it never waits for a thread that has not
// started: all of XLA's threads may be here at once.
int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*),
                     void* context) {
    struct Progress {
        std::atomic<int64_t> taken{0}, done{0};
    };
    const int64_t count = end - begin, threads = std::max<int64_t>(1, pool->num_threads());
    const int64_t parts = std::min(count, 4 * threads);
    const auto progress = std::make_shared<Progress>();
    const auto work = [=] {
        for (int64_t part; (part = progress->taken++) < parts; progress->done++)
            run(begin + count * part / parts, begin + count * (part + 1) / parts, context);
    };
    for (int64_t helper = 1; helper < std::min(threads, parts); helper++) pool->Schedule([work] { work(); });
    work();
    while (progress->done < parts) std::this_thread::yield();
    return 0;
}

ffi::Error on_cpu(ffi::ThreadPool threads, std::string_view name, Numbers constants, Numbers slots,
                  ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    pool = &threads;
    return call(reinterpret_cast<void*>(parallel_for), name, constants, slots, arguments, results);
}

ffi::Error on_cuda(int32_t device, void* stream, std::string_view name, Numbers constants, Numbers slots,
                   ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    const struct {
        int64_t device;
        void* handle;
    } place{device, stream};  // The `Stream` of wkv7.cu
    return call(&place, name, constants, slots, arguments, results);
}

}  // namespace

#define WITH_FIELDS(binding)                 \
    binding.Attr<std::string_view>("kernel") \
        .Attr<Numbers>("constants")          \
        .Attr<Numbers>("slots")              \
        .RemainingArgs()                     \
        .RemainingRets()

XLA_FFI_DEFINE_HANDLER_SYMBOL(cpu_handler, on_cpu, WITH_FIELDS(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cuda_handler, on_cuda,
    WITH_FIELDS(ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<void*>>()));

extern "C" void add_kernel(const char* name, decltype(Kernel::run) run,
                           decltype(Kernel::describe_error) describe) {
    const std::lock_guard<std::mutex> held(lock);
    kernels[name] = {run, describe};
}
