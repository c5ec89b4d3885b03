// Activations times a matrix, with what follows fused in.
#pragma once

#include "model.h"

typedef enum {
    STORE,      // to floats
    ADD,        // onto floats
    SILU_GATE,  // activation(gate) * up, to operands
    GELU_GATE,
} Ending;

typedef struct {
    const Matrix *matrix;
    const Matrix *next;  // whose first weights are fetched meanwhile
    const operand *input;
    int rows;
    Ending ending;
    void *output;
    size_t output_stride;
} Product;

void multiply(Worker *worker, const Product *product);

// For a quantised matrix. `activations` has room for the blocks of every input row.
void multiply_quantized(Worker *worker, const Product *product, Activations *activations);
