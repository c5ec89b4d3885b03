// Weights in the order that products read them.
#pragma once

#include "model.h"
#include "tile.h"

enum { HALF_COLUMNS = TILE_COLUMNS / 2, HALF_PAIR = 2 * HALF_COLUMNS };

INLINE int panel_count(const Matrix *matrix) { return ceil_div(matrix->outputs, TILE_COLUMNS); }

// A panel's two halves lie far apart, because a core reads two streams faster than one.
INLINE Streams panel_at(const Matrix *matrix, int panel) {
    size_t size = (size_t)ceil_div(matrix->inputs, 2) * HALF_PAIR;
    const bf16 *first = matrix->panels + panel * size;
    return (Streams){{first, first + panel_count(matrix) * size}};
}

// The weights of one output, times `scale`: an embedding.
void read_output(const Matrix *matrix, int output, float scale, float *to);
