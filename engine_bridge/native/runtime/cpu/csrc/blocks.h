// The block format of quantised weights and of the activations that meet them.
//
// A block is 64 neighbours along the summed dimension. Both sides are first turned by the same
// Hadamard matrix, which leaves their product as it was and spreads an outlier over its whole block.
#pragma once

#include "matrix.h"

enum { BLOCK = 64, BLOCK_VECS = BLOCK / LANES, QUADS = BLOCK / 4 };

typedef int32_t vec_int __attribute__((vector_size(4 * LANES)));

// Value = code * scale. Codes 2i and 2i + 1 sum to at most 128 in size; see dot.h.
struct Activations {
    int8_t codes[BLOCK];
    float scale, code_sum;
};

INLINE int blocks_in(int inputs) { return ceil_div(inputs, BLOCK); }

// A strip is LANES outputs, one to a lane. Each of its blocks is one vector of bf16 scales (the low
// halves) and offsets, and then the codes. Weight = code * scale + offset.
INLINE int block_vectors(int bits) { return 1 + bits * BLOCK / 32; }

// As with 16 bits, a panel's two halves lie far apart.
INLINE const vec_bits *strip_at(const Matrix *matrix, int panel, int strip) {
    const int half = TILE_VECS / 2;
    size_t index = (size_t)(strip / half * panel_count(matrix) + panel) * half + strip % half;
    size_t vectors = (size_t)blocks_in(matrix->inputs) * block_vectors(matrix->bits);
    return (const vec_bits *)matrix->panels + index * vectors;
}

INLINE vec scales_of(const vec_bits *block) { return (vec)(block[0] << 16); }
INLINE vec offsets_of(const vec_bits *block) { return (vec)(block[0] & 0xffff0000); }

// A quad is the codes of four neighbouring inputs, a byte each. Below 8 bits, two quads share a
// vector as nibbles, and the fifth bits of eight quads share another.
INLINE vec_bits read_quad(const vec_bits *block, int bits, int quad) {
    const vec_bits *codes = block + 1;
    if (bits == 8) return codes[quad];
    vec_bits low = (codes[quad / 2] >> quad % 2 * 4) & 0x0f0f0f0f;
    if (bits == 4) return low;
    vec_bits fifths = codes[QUADS / 2 + quad / 8];
    int at = quad % 8;
    return low | ((at < 4 ? fifths << (4 - at) : fifths >> (at - 4)) & 0x10101010);
}

// The block starts out zeroed.
INLINE void write_quad(vec_bits *block, int bits, int quad, vec_bits value) {
    vec_bits *codes = block + 1;
    if (bits == 8) codes[quad] = value;
    else codes[quad / 2] |= (value & 0x0f0f0f0f) << quad % 2 * 4;
    if (bits == 5) codes[QUADS / 2 + quad / 8] |= (value >> 4 & 0x01010101) << quad % 8;
}

INLINE vec to_floats(vec_int value) { return __builtin_convertvector(value, vec); }

// For sizes below 2^22.
INLINE vec_int to_nearest(vec value) {
    const vec rounder = splat(0x1.8p23f);
    return (vec_int)(value + rounder) - (vec_int)rounder;
}

INLINE vec magnitude(vec value) { return (vec)((vec_bits)value & 0x7fffffff); }

// Each lane i takes lane i ^ apart.
INLINE vec swap_lanes(vec value, int apart) {
    vec swapped;
    UNROLL for (int i = 0; i < LANES; i++) swapped[i] = value[i ^ apart];
    return swapped;
}

// The Hadamard transform of a block for each lane, or of the vectors' part of one block.
INLINE void turn_vectors(vec *x, int count) {
    UNROLL for (int apart = 1; apart < count; apart *= 2)
        UNROLL for (int pair = 0; pair < count / 2; pair++) {
            int i = pair / apart * 2 * apart + pair % apart;
            vec first = x[i], second = x[i + apart];
            x[i] = first + second;
            x[i + apart] = first - second;
        }
}

// The Hadamard transform of one block. Turning twice multiplies by BLOCK.
INLINE void turn_block(vec x[BLOCK_VECS]) {
    turn_vectors(x, BLOCK_VECS);
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
        vec signs;
        UNROLL for (int i = 0; i < LANES; i++) signs[i] = i & apart ? -1 : 1;
        UNROLL for (int v = 0; v < BLOCK_VECS; v++) x[v] = x[v] * signs + swap_lanes(x[v], apart);
    }
}

// As `read_output`, for a quantised matrix.
void read_quantized(const Matrix *matrix, int output, float scale, float *to);
