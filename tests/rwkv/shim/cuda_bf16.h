#pragma once
#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16(float x) {
        const uint32_t wide = std::bit_cast<uint32_t>(x);
        bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};
