// The inner loop of every product: weights, attention scores and attention values alike.
//
// The right-hand side is bf16 in pairs: a lane holds two neighbours along the summed dimension.
// Each sum is taken in fp32 and in the same order whatever the tile's height, so a row's result
// does not depend on the rows beside it.
#pragma once

#include "vector.h"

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
            const int ROWS = count;               \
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

// Four rows to a pointer: the offsets of all eight would not fit in x86's registers.
typedef struct {
    const operand *fours[2];
    size_t stride;
} Rows;

INLINE const operand *row_in(const Rows *rows, int r) {
    return rows->fours[r / 4] + r % 4 * rows->stride;
}

INLINE void tile_add_pair(Tile *tile, int rows, const Rows *left, const Columns *right) {
    vec columns[TILE_VECS];
#ifdef VARIANT_AVX512BF16
    UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = load(right->vectors[v]);
    UNROLL for (int r = 0; r < rows; r++) {
        int32_t pair;
        memcpy(&pair, row_in(left, r), sizeof pair);
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            tile->sums[r][v] = _mm512_dpbf16_ps(tile->sums[r][v], (__m512bh)columns[v],
                                                (__m512bh)_mm512_set1_epi32(pair));
    }
#else
    UNROLL for (int second = 0; second < 2; second++) {
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            const bf16 *from = right->vectors[v];
            OPAQUE(from);  // loading the pairs twice is cheaper than registers to keep them in
            vec_bits pairs = (vec_bits)load(from);
            columns[v] = (vec)(second ? pairs & 0xffff0000 : pairs << 16);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vec factor = splat(row_in(left, r)[second]);
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                tile->sums[r][v] = multiply_add(factor, columns[v], tile->sums[r][v]);
        }
    }
#endif
}

INLINE void tile_add(Tile *tile, int rows, const operand *first_row, size_t stride, Columns right,
                     int pairs, Lookahead *ahead) {
    Rows left = {{first_row, first_row + (rows > 4 ? 4 * stride : 0)}, stride};
    for (const operand *end = first_row + 2 * pairs; left.fours[0] < end;) {
        if (ahead)
            UNROLL for (int s = 0; s < 2; s++) {
                prefetch(ahead->streams.at[s]);
                ahead->streams.at[s] += ahead->step;
            }
        tile_add_pair(tile, rows, &left, &right);
        UNROLL for (int v = 0; v < TILE_VECS; v++) right.vectors[v] += right.step;
        UNROLL for (int four = 0; four < ceil_div(rows, 4); four++) {
            left.fours[four] += 2;
            OPAQUE(left.fours[four]);
        }
    }
}
