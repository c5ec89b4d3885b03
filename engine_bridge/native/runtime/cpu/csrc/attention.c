// Decodes and prompts take the same path. The queries that share a KV head, token after token,
// are cut into bundles, and a task carries one bundle through the spans that it sees.
#include "attention.h"

enum { BUNDLE = 96, LEAST_BUNDLE = 24, TASKS_PER_THREAD = 4 };

typedef struct {
    const Step *step;
    const Layer *layer;
    int sequence, head;
    int first, count;  // among the sequence's queries for this KV head
} Bundle;

INLINE int group_size(const Model *model) { return model->heads / model->kv_heads; }

INLINE int query_count(const Step *step, int sequence) {
    const int32_t *starts = step->batch->starts;
    return (starts[sequence + 1] - starts[sequence]) * group_size(step->model);
}

// A short chunk gets a bundle for each thread, because its heads seldom divide evenly among them.
INLINE int bundle_size(const Worker *worker, int queries) {
    if (queries <= LEAST_BUNDLE) return LEAST_BUNDLE;  // spares every decode two divisions
    return MIN(MAX(round_up(ceil_div(queries, worker->threads), TILE_ROWS), LEAST_BUNDLE), BUNDLE);
}

static int bundle_count(const Worker *worker, const Step *step) {
    int bundles = 0;
    for (int sequence = 0; sequence < step->batch->sequences; sequence++) {
        int queries = query_count(step, sequence);
        bundles += ceil_div(queries, bundle_size(worker, queries));
    }
    return bundles * step->model->kv_heads;
}

static Bundle bundle_at(const Worker *worker, const Step *step, const Layer *layer, int index) {
    for (int sequence = 0;; sequence++) {
        int queries = query_count(step, sequence), size = bundle_size(worker, queries);
        int per_head = ceil_div(queries, size);
        if (index < per_head * step->model->kv_heads) {
            int first = index % per_head * size;
            return (Bundle){step, layer, sequence, index / per_head, first,
                            MIN(size, queries - first)};
        }
        index -= per_head * step->model->kv_heads;
    }
}

INLINE int row_of(const Bundle *bundle, int query) {
    int token = (bundle->first + query) / group_size(bundle->step->model);
    return bundle->step->batch->starts[bundle->sequence] + token;
}

// Where a query lies in its row of `projected`, and its result in its row of `mixed`.
INLINE int column_of(const Bundle *bundle, int query) {
    int group = group_size(bundle->step->model);
    return (bundle->head * group + (bundle->first + query) % group) * bundle->step->model->head_dim;
}

INLINE Sight sight_of(const Bundle *bundle, int query) {
    int end = bundle->step->batch->positions[row_of(bundle, query)] + 1;
    return (Sight){bundle->layer->window ? MAX(0, end - bundle->layer->window) : 0, end};
}

INLINE Sight whole_sight(const Bundle *bundle) {
    return (Sight){sight_of(bundle, 0).first, sight_of(bundle, bundle->count - 1).end};
}

INLINE int span_count(const Bundle *bundle) {
    Sight sight = whole_sight(bundle);
    return ceil_div(sight.end, SPAN) - sight.first / SPAN;
}

// Spans are counted from the first that the bundle sees.
INLINE int span_start(const Bundle *bundle, int span) {
    return (whole_sight(bundle).first / SPAN + span) * SPAN;
}

static Span find_span(const Bundle *bundle, int start) {
    const Model *model = bundle->step->model;
    const int32_t *table = block_table(bundle->step->batch, bundle->layer, bundle->sequence);
    Sight sight = whole_sight(bundle);
    Span span = {.head_dim = model->head_dim};
    for (int strip = 0; strip < SPAN_STRIPS; strip++) {
        int position = MIN(MAX(start + strip * STRIP, sight.first), sight.end - 1);
        span.strips[strip] = values_at(model, bundle->layer, table, bundle->head, position);
    }
    return span;
}

static void load_queries(const Bundle *bundle, operand *queries) {
    const Layer *layer = bundle->layer;
    const Rope *rope = &bundle->step->model->ropes[layer->rope];
    int dim = bundle->step->model->head_dim;
    float query[dim];
    for (int index = 0; index < bundle->count; index++) {
        int row = row_of(bundle, index);
        const float *projected = ROW(bundle->step->projected, row, layer->project.outputs);
        position_head(bundle->step, layer, row, layer->q_norm,
                      projected + column_of(bundle, index), query);
        if (rope->query_growth) {
            int lengths = bundle->step->batch->positions[row] / rope->trained_length;
            float scale = 1 + rope->query_growth * log1pf(lengths);
            for (int i = 0; i < dim; i++) query[i] *= scale;
        }
        for (int i = 0; i < dim; i += LANES)
            store_operand(queries + index * dim + i, load_some(query + i, dim - i), dim - i);
    }
}

// Merges spans `first` up to `end` into a partial for each query. `next` is read afterwards.
static void attend_spans(const Bundle *bundle, int first, int end, const Span *next,
                         float *partials) {
    const Model *model = bundle->step->model;
    int dim = model->head_dim, count = bundle->count;
    operand queries[count * dim];
    Sight sights[BUNDLE];
    _Alignas(CACHE_LINE) float fresh[TILE_ROWS * partial_floats(dim)];
    load_queries(bundle, queries);
    for (int query = 0; query < count; query++) {
        sights[query] = sight_of(bundle, query);
        clear_partial(partial_at(partials, query, dim), dim);
    }
    Span upcoming = find_span(bundle, span_start(bundle, first));
    for (int index = first; index < end; index++) {
        int start = span_start(bundle, index);
        Span span = upcoming;
        upcoming = index + 1 < end ? find_span(bundle, start + SPAN) : *next;
        for (int query = 0; query < count; query += TILE_ROWS) {
            int rows = MIN(TILE_ROWS, count - query);
            Sight within[TILE_ROWS];
            for (int r = 0; r < rows; r++)
                within[r] = (Sight){sights[query + r].first - start, sights[query + r].end - start};
            if (sights[query].first >= start + SPAN || sights[query + rows - 1].end <= start)
                continue;
            attend_span(&span, query ? NULL : &upcoming, queries + query * dim, within, rows,
                        model->attention_scale, fresh);
            for (int r = 0; r < rows; r++)
                merge_partial(partial_at(partials, query + r, dim), partial_at(fresh, r, dim), dim);
        }
    }
}

static void write_results(const Bundle *bundle, float *partials) {
    const Step *step = bundle->step;
    const Model *model = step->model;
    int dim = model->head_dim, gates_at = (model->heads + 2 * model->kv_heads) * dim;
    for (int query = 0; query < bundle->count; query++) {
        const Partial *partial = partial_at(partials, query, dim);
        int row = row_of(bundle, query), column = column_of(bundle, query);
        const float *projected = ROW(step->projected, row, bundle->layer->project.outputs);
        operand *to = ROW(step->mixed, row, bundle->layer->out.inputs) + column;
        for (int i = 0; i < dim; i += LANES) {
            vec value = load(partial->values + i) * (1 / partial->total_weight);
            if (model->gated_attention)
                value *= sigmoid(load_some(projected + gates_at + column + i, dim - i));
            store_operand(to + i, value, dim - i);
        }
    }
}

static void attend_whole(Worker *worker, const Step *step, const Layer *layer, int bundles) {
    _Alignas(CACHE_LINE) float partials[BUNDLE * partial_floats(step->model->head_dim)];
    FOR_TASKS(worker, task, bundles) {
        Bundle bundle = bundle_at(worker, step, layer, task);
        Bundle following = bundle_at(worker, step, layer, MIN(task + 1, bundles - 1));
        Span next = find_span(&following, span_start(&following, 0));
        attend_spans(&bundle, 0, span_count(&bundle), &next, partials);
        write_results(&bundle, partials);
    }
}

// A task for each span. Merging in the same order gives the same bits as `attend_whole`.
static void attend_split(Worker *worker, const Step *step, const Layer *layer, int bundles,
                         int spans, int queries) {
    int dim = step->model->head_dim;
    size_t floats = queries * partial_floats(dim);
    FOR_TASKS(worker, task, bundles * spans) {
        Bundle bundle = bundle_at(worker, step, layer, task / spans);
        int span = task % spans, after = MIN(task + 1, bundles * spans - 1);
        Bundle following = bundle_at(worker, step, layer, after / spans);
        Span next = find_span(&following, span_start(&following, after % spans));
        if (span < span_count(&bundle))
            attend_spans(&bundle, span, span + 1, &next, step->partials + task * floats);
    }
    FOR_TASKS(worker, task, bundles) {
        Bundle bundle = bundle_at(worker, step, layer, task);
        float *partials = step->partials + task * spans * floats;
        for (int span = 1; span < span_count(&bundle); span++)
            for (int query = 0; query < bundle.count; query++)
                merge_partial(partial_at(partials, query, dim),
                              partial_at(partials, span * queries + query, dim), dim);
        write_results(&bundle, partials);
    }
}

void attend(Worker *worker, const Step *step, const Layer *layer) {
    write_cache(worker, step, layer);
    int bundles = bundle_count(worker, step), spans = 0, queries = 0;
    if (bundles < TASKS_PER_THREAD * worker->threads)
        for (int index = 0; index < bundles; index++) {
            Bundle bundle = bundle_at(worker, step, layer, index);
            spans = MAX(spans, span_count(&bundle));
            queries = MAX(queries, bundle.count);
        }
    if (spans > 1 && (int64_t)bundles * spans * queries <= SPLIT_ROWS)
        attend_split(worker, step, layer, bundles, spans, queries);
    else
        attend_whole(worker, step, layer, bundles);
}
