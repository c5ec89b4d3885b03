// Arithmetic on one row at a time.
#pragma once

#include "vector.h"

INLINE float sum_of_squares(const float *x, int width) {
    vec squares = splat(0);
    for (int i = 0; i < width; i += LANES) {
        vec value = load_some(x + i, width - i);
        squares += value * value;
    }
    return sum_lanes(squares);
}

INLINE float inverse_rms(const float *x, int width, float eps) {
    return 1 / sqrtf(sum_of_squares(x, width) / width + eps);
}

// Entries i onward of x * scale * weight.
INLINE vec weighted(const float *x, float scale, const float *weight, int i, int width) {
    return load_some(x + i, width - i) * scale * load_some(weight + i, width - i);
}
