// The `ParallelFor` of cpu.h, for a framework that has no threads to lend. They last for one call.
#include <algorithm>
#include <cstdint>
#include <thread>
#include <vector>

extern "C" {

int64_t thread_count = 1;

int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*),
                     void* context) {
    const int64_t count = end - begin, parts = std::min(count, thread_count);
    const auto work = [=](int64_t part) {
        run(begin + count * part / parts, begin + count * (part + 1) / parts, context);
    };
    std::vector<std::thread> helpers;
    for (int64_t part = 1; part < parts; part++) helpers.emplace_back(work, part);
    if (parts) work(0);
    for (std::thread& helper : helpers) helper.join();
    return 0;
}
}
