#include "cache.h"

#include "rows.h"

void compute_turns(const Step *step, int row) {
    const Model *model = step->model;
    for (int index = 0; index < model->rope_count; index++) {
        const Rope *rope = &model->ropes[index];
        float *cosines = turns_of(step, row, index), *sines = cosines + model->head_dim / 2;
        for (int i = 0; i < rope->dim / 2; i++) {
            float angle = step->batch->positions[row] * rope->frequencies[i];
            cosines[i] = cosf(angle) * rope->amplitude;
            sines[i] = sinf(angle) * rope->amplitude;
        }
    }
}

void position_head(const Step *step, const Layer *layer, int row, const float *norm,
                   const float *from, float *to) {
    const Model *model = step->model;
    int dim = model->head_dim, half = model->ropes[layer->rope].dim / 2;
    if (norm) {
        float scale = inverse_rms(from, dim, model->norm_eps);
        for (int i = 0; i < dim; i += LANES)
            store_some(to + i, weighted(from, scale, norm, i, dim), dim - i);
        from = to;
    } else if (2 * half < dim) {
        memcpy(to, from, dim * sizeof(float));
    }
    const float *cosines = turns_of(step, row, layer->rope), *sines = cosines + dim / 2;
    for (int i = 0; i < half; i += LANES) {
        int count = half - i;
        vec cosine = load_some(cosines + i, count), sine = load_some(sines + i, count);
        vec first = load_some(from + i, count), second = load_some(from + half + i, count);
        store_some(to + i, first * cosine - second * sine, count);
        store_some(to + half + i, second * cosine + first * sine, count);
    }
}

static void narrow(const float *from, bf16 *to, int width) {
    for (int i = 0; i < width; i += LANES)
        store_bf16(to + i, load_some(from + i, width - i), width - i);
}

static int sequence_of(const Batch *batch, int row) {
    int low = 0, high = batch->sequences;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (batch->starts[middle] <= row) low = middle;
        else high = middle;
    }
    return low;
}

static void write_row(const Step *step, const Layer *layer, int row) {
    const Model *model = step->model;
    const Batch *batch = step->batch;
    int dim = model->head_dim, sequence = sequence_of(batch, row);
    int position = batch->positions[row], slot = position % STRIP;
    // Values are read in pairs, and a weight of zero does not cancel a dirty block's NaN.
    bool lacks_partner = slot % 2 == 0 && row + 1 == batch->starts[sequence + 1];
    const float *keys = ROW(step->projected, row, layer->project.outputs) + model->heads * dim;
    const float *values = keys + model->kv_heads * dim;
    float key[dim];
    bf16 narrowed[dim];
    for (int head = 0; head < model->kv_heads; head++) {
        bf16 *strip = values_at(model, layer, block_table(batch, layer, sequence), head, position);
        bf16 *to = keys_after(strip, dim) + 2 * slot;
        position_head(step, layer, row, layer->k_norm, keys + head * dim, key);
        narrow(key, narrowed, dim);
        for (int i = 0; i < dim; i += 2) memcpy(to + i * STRIP, narrowed + i, 2 * sizeof(bf16));

        to = strip + slot / 2 * 2 * dim;
        narrow(values + head * dim, narrowed, dim);
        if (lacks_partner) memset(to, 0, 2 * dim * sizeof(bf16));
        for (int i = 0; i < dim; i++) to[2 * i + slot % 2] = narrowed[i];
    }
}

void write_cache(Worker *worker, const Step *step, const Layer *layer) {
    FOR_ROWS(worker, row, step->batch->rows) write_row(step, layer, row);
}
