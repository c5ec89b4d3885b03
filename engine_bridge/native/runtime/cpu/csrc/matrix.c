// A matrix is stored as panels of TILE_COLUMNS outputs, each in two halves of
// [inputs / 2][HALF_COLUMNS][2]. A gated matrix has gates in one half and their ups in the other.
#include "matrix.h"

INLINE const bf16 *column_at(const Matrix *matrix, int column) {
    Streams panel = panel_at(matrix, column / TILE_COLUMNS);
    return panel.at[column / HALF_COLUMNS % 2] + column % HALF_COLUMNS * 2;
}

INLINE size_t input_offset(int input) { return (size_t)(input / 2) * HALF_PAIR + input % 2; }

EXPORT int packed_columns(const Matrix *matrix) { return panel_count(matrix) * TILE_COLUMNS; }

// `weights` is [outputs][inputs]. The matrix's own memory arrives zeroed.
EXPORT void pack(const Matrix *matrix, const bf16 *weights) {
    int inputs = matrix->inputs;
    for (int column = 0; column < packed_columns(matrix); column++) {
        int output = output_in(matrix, column);
        if (output < 0) continue;
        const bf16 *from = weights + (size_t)output * inputs;
        bf16 *to = (bf16 *)column_at(matrix, column);
        for (int input = 0; input + 1 < inputs; input += 2)
            memcpy(to + input_offset(input), from + input, 2 * sizeof(bf16));
        to[input_offset(inputs - 1)] = from[inputs - 1];
    }
}

EXPORT void pack_bias(const Matrix *matrix, const float *bias) {
    for (int column = 0; column < packed_columns(matrix); column++) {
        int output = output_in(matrix, column);
        if (output >= 0) ((float *)matrix->bias)[column] = bias[output];
    }
}

void read_output(const Matrix *matrix, int output, float scale, float *to) {
    const bf16 *from = column_at(matrix, output);
    for (int input = 0; input < matrix->inputs; input++)
        to[input] = widen(from[input_offset(input)]) * scale;
}
