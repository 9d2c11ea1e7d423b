// Memory that a kernel will need next. It is fetched bit by bit while the arithmetic goes on, since the
// processor's own prefetcher follows neither short pieces of many arrays nor anything across a page.
#pragma once
#include <vector>

#include "cpu.h"

class Upcoming {
   public:
    void clear() { pieces.clear(), next = 0; }

    // Adds `rows` pieces of `count` elements, which are `stride` apart. A null adds nothing.
    template <class T>
    void add(const T* array, int64_t start, int64_t count, int64_t rows = 1, int64_t stride = 0) {
        for (int64_t row = 0; array && row < rows; row++)
            for (int64_t byte = 0; byte < count * int64_t(sizeof(T)); byte += PIECE)
                pieces.push_back(reinterpret_cast<const char*>(array + start + row * stride) + byte);
    }

    INLINE void fetch() {
        if (next == pieces.size()) return;
        const char* piece = pieces[next++];
        for (int byte = 0; byte < PIECE; byte += LINE) __builtin_prefetch(piece + byte, 0, 2);
    }

   private:
    static constexpr int LINE = 64, PIECE = 4 * LINE;
    std::vector<const char*> pieces;
    size_t next = 0;
};
