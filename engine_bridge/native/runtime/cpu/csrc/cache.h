// Keys and values in their pages.
//
// A page is a run of strips of STRIP tokens. A strip holds, for each head, its values as
// [STRIP / 2][head_dim][2] and then its keys as [head_dim / 2][STRIP][2]: both are right-hand sides
// for tile.h as they lie. Values come first because their last vector may be read past its end.
#pragma once

#include "workspace.h"

enum { STRIP = 16 };

INLINE bf16 *values_at(const Model *model, const Layer *layer, const int32_t *table, int head,
                       int position) {
    bf16 *page = page_in(model, layer, table[position >> __builtin_ctz(model->page_tokens)]);
    size_t strip = (position & (model->page_tokens - 1)) / STRIP;
    return page + (strip * model->kv_heads + head) * 2 * STRIP * model->head_dim;
}

INLINE bf16 *keys_after(bf16 *values, int head_dim) { return values + STRIP * head_dim; }

void compute_turns(const Step *step, int row);

// Norms (if `norm` is given) and rotates one head's query or key.
void position_head(const Step *step, const Layer *layer, int row, const float *norm,
                   const float *from, float *to);

void write_cache(Worker *worker, const Step *step, const Layer *layer);
