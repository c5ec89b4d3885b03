// Weights in the order that products read them.
#pragma once

#include "model.h"
#include "tile.h"

enum { GATE_COLUMNS = TILE_COLUMNS / 2 };

INLINE int panel_count(const Matrix *matrix) { return ceil_div(matrix->outputs, TILE_COLUMNS); }

INLINE size_t panel_size(const Matrix *matrix) {
    return (size_t)round_up(matrix->inputs, 2) * TILE_COLUMNS;
}

INLINE const bf16 *panel_at(const Matrix *matrix, int panel) {
    return matrix->panels + panel * panel_size(matrix);
}

// The weights of one output, times `scale`: an embedding.
void read_output(const Matrix *matrix, int output, float scale, float *to);
