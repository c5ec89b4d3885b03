// Weights in the order that products read them.
#pragma once

#include "model.h"
#include "tile.h"

enum { HALF_COLUMNS = TILE_COLUMNS / 2, HALF_PAIR = 2 * HALF_COLUMNS };

INLINE int panel_count(const Matrix *matrix) { return ceil_div(matrix->outputs, TILE_COLUMNS); }

// Which output a column of the panels holds, or -1 for padding.
INLINE int output_in(const Matrix *matrix, int column) {
    if (!matrix->gated) return column < matrix->outputs ? column : -1;
    int gates = matrix->outputs / 2;
    int gate = column / TILE_COLUMNS * HALF_COLUMNS + column % HALF_COLUMNS;
    bool is_up = column % TILE_COLUMNS >= HALF_COLUMNS;
    return gate < gates ? gate + is_up * gates : -1;
}

// A panel's two halves lie far apart, because a core reads two streams faster than one.
INLINE Streams panel_at(const Matrix *matrix, int panel) {
    size_t size = (size_t)ceil_div(matrix->inputs, 2) * HALF_PAIR;
    const bf16 *first = (const bf16 *)matrix->panels + panel * size;
    return (Streams){{first, first + panel_count(matrix) * size}};
}

// The weights of one output, times `scale`: an embedding.
void read_output(const Matrix *matrix, int output, float scale, float *to);
