// A state page holds each value head's memory matrix, then the convolution's earlier inputs.
// Both are cut into bands of columns, each contiguous, so that a band stays in the L1 cache.
#include "delta.h"

#include "rows.h"

enum { MEMORY_VECS = 4, MEMORY_BAND = MEMORY_VECS * LANES, CONV_BAND = 256 };

#define UNIT_EPS 1e-6f

// One task's share of a sequence's state.
typedef struct {
    float *state, *checkpoint;
    size_t bytes;
    int first_row, end_row, checkpoint_row;
} Slice;

INLINE int key_width(const DeltaShape *shape) { return shape->key_heads * shape->key_dim; }
INLINE int value_width(const DeltaShape *shape) { return shape->value_heads * shape->value_dim; }
INLINE int conv_width(const DeltaShape *shape) { return 2 * key_width(shape) + value_width(shape); }

static Slice open_slice(const Step *step, const Layer *layer, int sequence, size_t offset,
                        size_t floats) {
    const Batch *batch = step->batch;
    float *page = page_in(step->model, layer, block_table(batch, layer, sequence)[0]);
    Slice slice = {page + offset, NULL, floats * sizeof(float),
                   batch->starts[sequence], batch->starts[sequence + 1], -1};
    int start = batch->positions[slice.first_row];
    if (start == 0) memset(slice.state, 0, slice.bytes);
    const int32_t *checkpoint =
        batch->checkpoints ? batch->checkpoints + sequence * (1 + batch->groups) : NULL;
    if (checkpoint && checkpoint[0]) {
        slice.checkpoint_row = slice.first_row + checkpoint[0] - start - 1;
        page = page_in(step->model, layer, checkpoint[1 + layer->group]);
        slice.checkpoint = page + offset;
    }
    return slice;
}

INLINE void row_done(const Slice *slice, int row) {
    if (row == slice->checkpoint_row) memcpy(slice->checkpoint, slice->state, slice->bytes);
}

static void convolve(const Step *step, const Layer *layer, int sequence, int first) {
    const DeltaShape *shape = &step->model->delta;
    int channels = conv_width(shape), width = MIN(CONV_BAND, channels - first);
    int earlier = shape->conv_kernel - 1;
    size_t offset = (size_t)value_width(shape) * shape->key_dim + first * earlier;
    Slice slice = open_slice(step, layer, sequence, offset, earlier * width);
    const float *taps = layer->conv + first;
    for (int row = slice.first_row; row < slice.end_row; row++) {
        float *x = ROW(step->projected, row, layer->project.outputs) + first;
        for (int i = 0; i < width; i += LANES) {
            int count = width - i;
            vec newer = load_some(x + i, count);
            vec sum = newer * load_some(taps + earlier * channels + i, count);
            for (int tap = earlier - 1; tap >= 0; tap--) {
                vec older = load_some(slice.state + tap * width + i, count);
                store_some(slice.state + tap * width + i, newer, count);
                sum += older * load_some(taps + tap * channels + i, count);
                newer = older;
            }
            store_some(x + i, silu(sum), count);
        }
        row_done(&slice, row);
    }
}

typedef struct {
    const float *query, *key;
    float query_scale, key_scale;  // to unit length, and the query on by 1 / sqrt(key_dim)
    float decay, strength;
    int key_dim;
} Update;

// Corrects what the memory recalls for the key toward the value, then reads it with the query.
INLINE void update_band(const Update *update, float *memory, const float *value, float *result,
                        int vecs, int width) {
    vec sums[MEMORY_VECS] = {0}, correction[MEMORY_VECS];
    for (int i = 0; i < update->key_dim; i++)
        UNROLL for (int v = 0; v < vecs; v++)
            sums[v] += update->key[i] * load_some(memory + i * width + v * LANES, width);
    UNROLL for (int v = 0; v < vecs; v++) {
        vec recalled = sums[v] * (update->decay * update->key_scale);
        correction[v] = (load_some(value + v * LANES, width) - recalled) *
                        (update->strength * update->key_scale);
        sums[v] = splat(0);
    }
    for (int i = 0; i < update->key_dim; i++) {
        float key = update->key[i], query = update->query[i];
        UNROLL for (int v = 0; v < vecs; v++) {
            float *at = memory + i * width + v * LANES;
            vec entry = load_some(at, width) * update->decay + key * correction[v];
            store_some(at, entry, width);
            sums[v] += query * entry;
        }
    }
    UNROLL for (int v = 0; v < vecs; v++)
        store_some(result + v * LANES, sums[v] * update->query_scale, width);
}

static void update_memory(Update update, float *memory, const float *value, float *result,
                          int dim) {
    int i = 0;
    for (; i + MEMORY_BAND <= dim; i += MEMORY_BAND)
        update_band(&update, memory + i * update.key_dim, value + i, result + i, MEMORY_VECS,
                    MEMORY_BAND);
    for (; i < dim; i += LANES)
        update_band(&update, memory + i * update.key_dim, value + i, result + i, 1,
                    MIN(LANES, dim - i));
}

static Update read_update(const DeltaShape *shape, const Layer *layer, const float *projected,
                          int head) {
    int dim = shape->key_dim;
    const float *query = projected + head / (shape->value_heads / shape->key_heads) * dim;
    const float *key = query + key_width(shape);
    const float *strengths = projected + conv_width(shape) + value_width(shape);
    float interval = strengths[shape->value_heads + head] + layer->decay_bias[head];
    float softplus = interval > 20 ? interval : log1pf(expf(interval));
    return (Update){
        .query = query,
        .key = key,
        .query_scale = 1 / sqrtf((sum_of_squares(query, dim) + UNIT_EPS) * dim),
        .key_scale = 1 / sqrtf(sum_of_squares(key, dim) + UNIT_EPS),
        .decay = expf(layer->decay_rate[head] * softplus),
        .strength = 1 / (1 + expf(-strengths[head])),
        .key_dim = dim,
    };
}

static void recur_head(const Step *step, const Layer *layer, int sequence, int head) {
    const DeltaShape *shape = &step->model->delta;
    int dim = shape->value_dim;
    size_t floats = (size_t)dim * shape->key_dim;
    Slice slice = open_slice(step, layer, sequence, head * floats, floats);
    float result[dim];
    for (int row = slice.first_row; row < slice.end_row; row++) {
        const float *projected = ROW(step->projected, row, layer->project.outputs);
        const float *value = projected + 2 * key_width(shape) + head * dim;
        const float *gate = value + value_width(shape);
        update_memory(read_update(shape, layer, projected, head), slice.state, value, result, dim);
        row_done(&slice, row);

        operand *mixed = ROW(step->mixed, row, layer->out.inputs);
        float scale = inverse_rms(result, dim, step->model->norm_eps);
        for (int i = 0; i < dim; i += LANES) {
            vec normed = weighted(result, scale, layer->delta_norm, i, dim);
            store_operand(mixed + head * dim + i, normed * silu(load_some(gate + i, dim - i)),
                          dim - i);
        }
        if (head == 0) pad_to_pair(mixed, layer->out.inputs);
    }
}

void recur(Worker *worker, const Step *step, const Layer *layer) {
    const DeltaShape *shape = &step->model->delta;
    int sequences = step->batch->sequences, bands = ceil_div(conv_width(shape), CONV_BAND);
    // Sequences vary fastest, so that every thread's range has a share of a long prompt.
    FOR_TASKS(worker, task, bands * sequences)
        convolve(step, layer, task % sequences, task / sequences * CONV_BAND);
    FOR_TASKS(worker, task, shape->value_heads * sequences)
        recur_head(step, layer, task % sequences, task / sequences);
}
