// Memory that a kernel will need next. It is fetched bit by bit while the arithmetic goes on, since the
// processor's own prefetcher follows neither short pieces of many arrays nor anything across a page.
#pragma once
#include <vector>

#include "cpu.h"

class Upcoming {
   public:
    void clear() { next = end = 0; }

    // Adds `rows` pieces of `count` elements, which are `stride` apart. A null adds nothing.
    template <class T>
    void add(const T* array, int64_t start, int64_t count, int64_t rows = 1, int64_t stride = 0) {
        const int64_t per_row = array ? (count * sizeof(T) + PIECE - 1) / PIECE : 0;
        pieces.resize(std::max<size_t>(pieces.size(), end + rows * per_row));
        const char** piece = pieces.data() + end;
        end += rows * per_row;
        for (int64_t row = 0; per_row && row < rows; row++)
            for (int64_t i = 0; i < per_row; i++)
                *piece++ = reinterpret_cast<const char*>(array + start + row * stride) + i * PIECE;
    }

    INLINE void fetch() {
        if (next == end) return;
        const char* piece = pieces[next++];
        for (int byte = 0; byte < PIECE; byte += LINE) __builtin_prefetch(piece + byte, 0, 2);
    }

   private:
    static constexpr int LINE = 64, PIECE = 4 * LINE;
    std::vector<const char*> pieces;
    size_t next = 0, end = 0;
};
