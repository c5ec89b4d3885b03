#include "workspace.h"

#include "blocks.h"
#include "partial.h"

static void *take(uintptr_t *cursor, size_t bytes) {
    uintptr_t start = *cursor;
    *cursor += (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return (void *)start;
}

static Step carve(const Model *model, size_t rows, uintptr_t *cursor) {
    size_t hidden = stride_of(model->hidden_size), projected = hidden, mixed = 0;
    for (const Layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        projected = MAX(projected, stride_of(layer->project.outputs));
        mixed = MAX(mixed, MAX(stride_of(layer->out.inputs), stride_of(layer->down.inputs)));
    }
    Step step = {.model = model};
    step.residual = take(cursor, rows * hidden * sizeof(float));
    step.projected = take(cursor, rows * projected * sizeof(float));
    step.turns = take(cursor, rows * model->rope_count * model->head_dim * sizeof(float));
    step.normed = take(cursor, rows * hidden * sizeof(operand));
    step.mixed = take(cursor, rows * mixed * sizeof(operand));
    step.partials = take(cursor, SPLIT_ROWS * partial_floats(model->head_dim) * sizeof(float));
    if (model->head.bits)
        step.quantized = take(cursor, rows * blocks_in(MAX(hidden, mixed)) * sizeof(Activations));
    return step;
}

EXPORT size_t workspace_bytes(const Model *model, int rows) {
    uintptr_t cursor = 0;
    carve(model, rows, &cursor);
    return cursor;
}

Step lay_out_step(const Model *model, const Batch *batch) {
    uintptr_t cursor = (uintptr_t)batch->workspace;
    Step step = carve(model, batch->rows, &cursor);
    step.batch = batch;
    return step;
}
