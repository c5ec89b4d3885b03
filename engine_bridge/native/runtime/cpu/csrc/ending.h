// What becomes of a product's sums: bias, activation and residual.
#pragma once

#include "matrix.h"
#include "product.h"

INLINE void finish_row(const Product *product, int row, int panel, float *sums) {
    const Matrix *matrix = product->matrix;
    int column = panel * TILE_COLUMNS;
    if (matrix->bias)
        for (int i = 0; i < TILE_COLUMNS; i++) sums[i] += matrix->bias[column + i];
    if (matrix->gated) {
        operand *to = (operand *)product->output + row * product->output_stride + column / 2;
        for (int i = 0; i < HALF_COLUMNS; i += LANES) {
            vec gate = load(sums + i);
            gate = product->ending == GELU_GATE ? gelu_tanh(gate) : silu(gate);
            store_operand(to + i, gate * load(sums + HALF_COLUMNS + i), LANES);
        }
        return;
    }
    float *to = (float *)product->output + row * product->output_stride + column;
    int count = MIN(TILE_COLUMNS, matrix->outputs - column);
    for (int i = 0; i < count; i += LANES) {
        vec value = load(sums + i);
        if (product->ending == ADD) value += load(to + i);
        store_some(to + i, value, count - i);
    }
}
