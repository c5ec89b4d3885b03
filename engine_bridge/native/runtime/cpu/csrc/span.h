// Attention of a tile of queries over one span of a sequence's cache.
#pragma once

#include "cache.h"
#include "partial.h"

// Spans start at multiples of SPAN, so no sum's order depends on how a prompt was chunked.
enum { SPAN = 256, SPAN_STRIPS = SPAN / STRIP };

// One head's strips. Those that no query may see stand in as the nearest that one may.
typedef struct {
    bf16 *strips[SPAN_STRIPS];
    int head_dim;
} Span;

// The positions that a query sees, counted from the span's start.
typedef struct {
    int first, end;
} Sight;

// `queries` is [rows][head_dim], and neither end of `sights` falls from one row to the next. With
// `upcoming`, the span is taken to be in main memory and that one to be read next.
void attend_span(const Span *span, const Span *upcoming, const operand *queries,
                 const Sight *sights, int rows, float scale, float *partials);

void clear_partial(Partial *partial, int head_dim);
void merge_partial(Partial *into, const Partial *from, int head_dim);
