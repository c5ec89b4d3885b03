#include "span.h"

// The peak of a query that has seen nothing. It is finite so that peaks can be subtracted.
#define NO_PEAK (-1e30f)

// Room for a row of scores, staggered across cache sets.
enum { ROW_STRIDE = SPAN + 16 };

INLINE void fetch(const bf16 *address, int count) {
    for (int i = 0; i < count; i += CACHE_LINE / sizeof(bf16)) prefetch(address + i);
}

INLINE void score_rows(int rows, const Span *span, bool fetching, const operand *queries,
                       Sight seen, float *scores) {
    int dim = span->head_dim;
    for (int token = seen.first / TILE_COLUMNS * TILE_COLUMNS; token < seen.end;
         token += TILE_COLUMNS) {
        Columns keys = {.step = 2 * STRIP};
        for (int v = 0; v < TILE_VECS; v++) {
            int at = token + v * LANES;
            keys.vectors[v] = keys_after(span->strips[at / STRIP], dim) + 2 * (at % STRIP);
            if (fetching && at % STRIP == 0) fetch(span->strips[at / STRIP], STRIP * dim);
        }
        Tile tile;
        tile_clear(&tile, rows);
        tile_add(&tile, rows, queries, dim, keys, dim / 2, NULL);
        tile_store(&tile, rows, scores + token, ROW_STRIDE);
    }
}

// Weights for every position in `seen`: zero outside this query's own sight.
INLINE void weigh(float *scores, Sight seen, Sight own, float scale, operand *weights,
                  Partial *partial) {
    int first = seen.first / LANES * LANES, end = round_up(seen.end, LANES);
    for (int i = first; i < MIN(own.first, end); i++) scores[i] = -INFINITY;
    for (int i = MAX(own.end, first); i < end; i++) scores[i] = -INFINITY;
    vec peaks = splat(NO_PEAK), totals = splat(0);
    for (int i = first; i < end; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = max_lanes(peaks) * scale;
    for (int i = first; i < end; i += LANES) {
        vec weight = power_of_two(load(scores + i) * scale - peak);
        totals += weight;
        store_operand(weights + i, weight, LANES);
    }
    partial->peak = peak;
    partial->total_weight = sum_lanes(totals);
}

INLINE void mix_rows(int rows, const Span *span, const Span *upcoming, const operand *weights,
                     Sight seen, float *partials) {
    int dim = span->head_dim;
    for (int column = 0; column < dim; column += TILE_COLUMNS) {
        Tile tile;
        tile_clear(&tile, rows);
        for (int token = seen.first / STRIP * STRIP; token < seen.end; token += STRIP) {
            Columns values = {.step = 2 * dim};
            for (int v = 0; v < TILE_VECS; v++) {
                int at = column + v * LANES;
                values.vectors[v] = span->strips[token / STRIP] + (at < dim ? 2 * at : 0);
            }
            if (upcoming)
                fetch(keys_after(upcoming->strips[token / STRIP], dim) + STRIP * column,
                      STRIP * TILE_COLUMNS);
            int pairs = ceil_div(MIN(STRIP, seen.end - token), 2);
            tile_add(&tile, rows, weights + token, ROW_STRIDE, values, pairs, NULL);
        }
        tile_store(&tile, rows, partial_at(partials, 0, dim)->values + column, partial_floats(dim));
    }
}

void attend_span(const Span *span, const Span *upcoming, const operand *queries,
                 const Sight *sights, int rows, float scale, float *partials) {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS * ROW_STRIDE];
    _Alignas(CACHE_LINE) operand weights[TILE_ROWS * ROW_STRIDE];
    Sight seen = {MAX(sights[0].first, 0), MIN(sights[rows - 1].end, SPAN)};
    WITH_ROWS(rows, score_rows(ROWS, span, upcoming, queries, seen, scores))
    // Values are read from the start of a strip.
    Sight weighed = {seen.first / STRIP * STRIP, seen.end};
    for (int r = 0; r < rows; r++)
        weigh(scores + r * ROW_STRIDE, weighed, sights[r], scale * LOG2_E,
              weights + r * ROW_STRIDE, partial_at(partials, r, span->head_dim));
    WITH_ROWS(rows, mix_rows(ROWS, span, upcoming, weights, seen, partials))
}

void clear_partial(Partial *partial, int head_dim) {
    memset(partial, 0, partial_floats(head_dim) * sizeof(float));
}

void merge_partial(Partial *into, const Partial *from, int head_dim) {
    if (from->total_weight == 0) return;
    if (into->total_weight == 0) into->peak = from->peak;
    float peak = MAX(into->peak, from->peak);
    vec keep = power_of_two(splat(into->peak - peak));
    vec add = power_of_two(splat(from->peak - peak));
    into->peak = peak;
    into->total_weight = into->total_weight * keep[0] + from->total_weight * add[0];
    for (int i = 0; i < head_dim; i += LANES)
        store(into->values + i, load(into->values + i) * keep + load(from->values + i) * add);
}
