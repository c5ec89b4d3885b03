// The inner loop of every product: weights, attention scores and attention values alike.
//
// The right-hand side is bf16 in pairs: a lane holds two neighbours along the summed dimension.
// Each sum is taken in fp32 and in the same order whatever the tile's height, so a row's result
// does not depend on the rows beside it.
#pragma once

#include "vector.h"

#ifndef HINT
#define HINT 2
#endif
#ifndef NEAR
#define NEAR 4096
#endif
enum { TILE_COLUMNS = TILE_VECS * LANES };

typedef struct {
    vec sums[TILE_ROWS][TILE_VECS];
} Tile;

typedef struct {
    const bf16 *vectors[TILE_VECS];
    size_t step;  // elements from one pair to the next
} Columns;

typedef struct {
    const bf16 *at[2];
} Streams;

// Memory to fetch during the arithmetic, `step` elements of each stream for each pair.
typedef struct {
    Streams streams;
    size_t step;
} Lookahead;

// Runs the statement with ROWS as a constant, so that the tile stays in registers.
#define WITH_ROWS(rows, ...)                                                              \
    switch (rows) {                                                                       \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__)     \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__)     \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__)                               \
    }
#define ROWS_CASE(count, ...)                     \
    case count:                                   \
        if (count <= TILE_ROWS) {                 \
            enum { ROWS = count };                \
            __VA_ARGS__;                          \
        }                                         \
        break;

INLINE void tile_clear(Tile *tile, int rows) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECS; v++) tile->sums[r][v] = splat(0);
}

INLINE void tile_store(const Tile *tile, int rows, float *to, size_t stride) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            store(to + r * stride + v * LANES, tile->sums[r][v]);
}

INLINE void tile_add_pair(Tile *tile, int rows, const operand *left, size_t stride,
                          const Columns *right, size_t offset) {
    vec columns[TILE_VECS];
#ifdef VARIANT_AVX512BF16
    UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = load(right->vectors[v] + offset);
    UNROLL for (int r = 0; r < rows; r++) {
        int32_t pair;
        memcpy(&pair, left + r * stride, sizeof pair);
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            tile->sums[r][v] = _mm512_dpbf16_ps(tile->sums[r][v], (__m512bh)columns[v],
                                                (__m512bh)_mm512_set1_epi32(pair));
    }
#else
    UNROLL for (int second = 0; second < 2; second++) {
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            vec_bits pairs = (vec_bits)load(right->vectors[v] + offset);
            columns[v] = (vec)(second ? pairs & 0xffff0000 : pairs << 16);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                tile->sums[r][v] += left[r * stride + second] * columns[v];
        // Loading the pairs again is cheaper than the registers it would take to keep them.
        __asm__ volatile("" : "+r"(offset));
    }
#endif
}

INLINE void tile_add(Tile *tile, int rows, const operand *left, size_t stride, Columns right,
                     int pairs, const Lookahead *ahead) {
    for (size_t pair = 0; pair < (size_t)pairs; pair++) {
        if (ahead)
            UNROLL for (int s = 0; s < 2; s++) __builtin_prefetch(ahead->streams.at[s] + pair * ahead->step,0,HINT);
        tile_add_pair(tile, rows, left + 2 * pair, stride, &right, pair * right.step);
    }
}
