// Integer dot products: in each lane, quads of unsigned weight codes times signed activation codes.
#pragma once

#include "blocks.h"

// How many quads of weights stay in registers while the rows pass by.
#if defined(__AVX512F__) || defined(__aarch64__)
enum { HELD_QUADS = QUADS };
#else
enum { HELD_QUADS = QUADS / 2 };
#endif

typedef int16_t vec_short __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_unsigned_short __attribute__((vector_size(4 * LANES)));

INLINE vec_int splat_quad(const int8_t *codes, int quad) {
    int32_t four;
    memcpy(&four, codes + 4 * quad, sizeof four);
    return four - (vec_int){0};
}

#ifdef __AVX512VNNI__

INLINE vec_int dot(const vec_bits *weights, const int8_t *codes, int bits) {
    __m512i sums[2] = {_mm512_setzero_si512(), _mm512_setzero_si512()};  // two, to hide the latency
    UNROLL for (int quad = 0; quad < HELD_QUADS; quad++)
        sums[quad % 2] = _mm512_dpbusd_epi32(sums[quad % 2], (__m512i)weights[quad],
                                             (__m512i)splat_quad(codes, quad));
    return (vec_int)sums[0] + (vec_int)sums[1];
}

#else

#if defined(__AVX512F__)
typedef __m512i vec_x86;
#elif defined(__AVX2__)
typedef __m256i vec_x86;
#endif

// Neighbouring bytes' products, summed in 16 bits.
INLINE vec_short multiply_pairs(vec_bits weights, vec_int codes) {
#ifdef X86
    return (vec_short)X86(maddubs_epi16)((vec_x86)weights, (vec_x86)codes);
#else
    vec_unsigned_short left = (vec_unsigned_short)weights, right = (vec_unsigned_short)codes;
    return (vec_short)(left & 0xff) * ((vec_short)(right << 8) >> 8) +
           (vec_short)(left >> 8) * ((vec_short)right >> 8);
#endif
}

INLINE vec_int add_pairs(vec_short pairs) {
#ifdef X86
    return (vec_int)X86(madd_epi16)((vec_x86)pairs, X86(set1_epi16)(1));
#else
    return ((vec_int)((vec_bits)pairs << 16) >> 16) + ((vec_int)pairs >> 16);
#endif
}

// A pair of activations sums to 128 at most, so 256 >> bits pairs of products fit in 16 bits.
INLINE vec_int dot(const vec_bits *weights, const int8_t *codes, int bits) {
    const int run = MIN(256 >> bits, HELD_QUADS);
    vec_int sum = {0};
    UNROLL for (int first = 0; first < HELD_QUADS; first += run) {
        vec_short pairs = {0};
        UNROLL for (int quad = first; quad < first + run; quad++) {
            pairs += multiply_pairs(weights[quad], splat_quad(codes, quad));
            IN_ORDER(pairs);
        }
        sum += add_pairs(pairs);
        IN_ORDER(sum);
    }
    return sum;
}

#endif
