// Attention's partial results, which the workspace has room for.
#pragma once

#include "tile.h"

// A query's result over some spans: the values summed with weights 2^(score - peak).
typedef struct {
    float peak, total_weight;
    _Alignas(CACHE_LINE) float values[];
} Partial;

INLINE size_t partial_floats(int head_dim) {
    return sizeof(Partial) / sizeof(float) + round_up(head_dim, TILE_COLUMNS);
}

INLINE Partial *partial_at(float *partials, size_t index, int head_dim) {
    return (Partial *)(partials + index * partial_floats(head_dim));
}
