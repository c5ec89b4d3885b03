// A step's activations, carved out of one buffer that Python owns.
#pragma once

#include "model.h"

// Partial results kept when a few long sequences are split among threads; see attention.c.
enum { SPLIT_ROWS = 4096 };

typedef struct {
    const Model *model;
    const Batch *batch;
    float *residual;
    float *projected;  // a mixer's inputs, or an update on its way to a post-norm
    float *turns;      // for each row and rope: head_dim / 2 cosines, then as many sines
    float *partials;
    operand *normed;
    operand *mixed;  // a mixer's output, or the MLP's activations
    Activations *quantized;  // the input of a product with a quantised matrix
} Step;

// Room for whole tiles, and never a multiple that would put all rows in the same cache sets.
INLINE size_t stride_of(int width) {
    int stride = round_up(width, 32);
    return stride % 256 ? stride : stride + 32;
}

#define ROW(buffer, row, width) ((buffer) + (row) * stride_of(width))

// Products read their inputs in pairs.
INLINE void pad_to_pair(operand *row, int width) {
    if (width % 2) row[width] = 0;
}

INLINE float *turns_of(const Step *step, int row, int rope) {
    return step->turns + ((size_t)row * step->model->rope_count + rope) * step->model->head_dim;
}

Step lay_out_step(const Model *model, const Batch *batch);
