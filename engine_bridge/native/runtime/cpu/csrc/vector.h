// The one vector abstraction. Every other file is written against it and compiled once per variant.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define EXPORT __attribute__((visibility("default")))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CACHE_LINE 64
// Hides where a pointer came from, so that the compiler keeps it as it is written.
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))
// Keeps a running sum in its written order: regrouped, its terms would spill out of the registers.
#ifdef __x86_64__
#define IN_ORDER(sum) __asm__("" : "+v"(sum))
#else
#define IN_ORDER(sum) (void)(sum)
#endif

// A tile of TILE_ROWS x TILE_VECS sums must fit in the registers beside its inputs.
#if defined(VARIANT_AVX512) || defined(VARIANT_AVX512VNNI) || defined(VARIANT_AVX512BF16)
enum { LANES = 16, TILE_ROWS = 8, TILE_VECS = 2 };
#define X86(name) _mm512_##name
#elif defined(VARIANT_AVX2)
enum { LANES = 8, TILE_ROWS = 6, TILE_VECS = 2 };
#define X86(name) _mm256_##name
#elif defined(__aarch64__)
enum { LANES = 4, TILE_ROWS = 4, TILE_VECS = 4 };
#else
enum { LANES = 4, TILE_ROWS = 2, TILE_VECS = 4 };
#endif

#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef uint16_t bf16;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef bf16 vec_bf16 __attribute__((vector_size(2 * LANES)));

// What activations are stored as on their way into a product.
#ifdef VARIANT_AVX512BF16
typedef bf16 operand;
#else
typedef float operand;
#endif

INLINE int ceil_div(int amount, int unit) { return (amount + unit - 1) / unit; }
INLINE int round_up(int amount, int unit) { return ceil_div(amount, unit) * unit; }

INLINE float widen(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { memcpy(to, &value, sizeof value); }

// The `_some` forms touch at most `count` elements, so that rows of any length need no tail loop.
INLINE vec load_some(const float *from, int count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float part[LANES] = {0};
    memcpy(part, from, count * sizeof(float));
    return load(part);
}

INLINE void store_part(void *to, const void *lanes, size_t lane_bytes, int count) {
    if (__builtin_expect(count >= LANES, 1)) memcpy(to, lanes, LANES * lane_bytes);
    else memcpy(to, lanes, count * lane_bytes);
}

INLINE void store_some(float *to, vec value, int count) {
    store_part(to, &value, sizeof(float), count);
}

// In the low half of each lane. Ties go to even.
INLINE vec_bits nearest_bf16(vec value) {
    vec_bits bits = (vec_bits)value;
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

INLINE void store_bf16(bf16 *to, vec value, int count) {
#ifdef VARIANT_AVX512BF16
    vec_bf16 narrow = (vec_bf16)_mm512_cvtneps_pbh(value);
#else
    vec_bf16 narrow = __builtin_convertvector(nearest_bf16(value), vec_bf16);
#endif
    store_part(to, &narrow, sizeof(bf16), count);
}

INLINE void store_operand(operand *to, vec value, int count) {
#ifdef VARIANT_AVX512BF16
    store_bf16(to, value, count);
#else
    store_some(to, value, count);
#endif
}

INLINE vec load_operand(const operand *from, int count) {
#ifdef VARIANT_AVX512BF16
    vec_bf16 narrow = {0};
    store_part(&narrow, from, sizeof(bf16), count);
    return (vec)(__builtin_convertvector(narrow, vec_bits) << 16);
#else
    return load_some(from, count);
#endif
}

INLINE vec multiply_add(vec a, vec b, vec sum) {
#ifdef VARIANT_AVX2
    // Left to choose the form and the order, gcc runs out of the sixteen registers.
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return a * b + sum;
#endif
}

INLINE vec choose(vec_bits first, vec a, vec b) {
    return (vec)(((vec_bits)a & first) | ((vec_bits)b & ~first));
}

INLINE vec larger(vec a, vec b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return choose((vec_bits)(a > b), a, b);
#endif
}

INLINE float sum_lanes(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

INLINE float max_lanes(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] = MAX(lanes[i], lanes[i + half]);
    return lanes[0];
}

#define LOG2_E 1.44269504f

// 2^x for x up to 127, within 2e-7. Exactly 0 from -127 down, which is what masks rely on.
INLINE vec power_of_two(vec x) {
    const float rounder = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
    x = larger(splat(-127), x);
    vec rounded = x + rounder;
    vec rest = x - (rounded - rounder);
    vec series = splat(1.3264727e-3f);
    series = series * rest + 9.6715129e-3f;
    series = series * rest + 5.5507337e-2f;
    series = series * rest + 2.4022242e-1f;
    series = series * rest + 6.9314698e-1f;
    return (series * rest + 1) * (vec)((vec_bits)rounded << 23);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + power_of_two(-larger(splat(-120), x * LOG2_E))); }
INLINE vec silu(vec x) { return x * sigmoid(x); }
INLINE vec gelu_tanh(vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// Into the L1 cache: on Intel's cores, a line that is left in the L2 still holds its reader up.
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }
