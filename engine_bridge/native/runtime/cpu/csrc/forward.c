// A whole step, from token ids to logits, in one call and one parallel region.
#include "attention.h"
#include "blocks.h"
#include "delta.h"
#include "product.h"
#include "rows.h"

static void embed(Worker *worker, const Step *step) {
    const Model *model = step->model;
    FOR_ROWS(worker, row, step->batch->rows) {
        (model->embedding.bits ? read_quantized : read_output)(
            &model->embedding, step->batch->tokens[row], model->embedding_scale,
            ROW(step->residual, row, model->hidden_size));
        compute_turns(step, row);
    }
}

static void norm_residual(Worker *worker, const Step *step, int rows, const float *weight) {
    int width = step->model->hidden_size;
    FOR_ROWS(worker, row, rows) {
        const float *residual = ROW(step->residual, row, width);
        operand *normed = ROW(step->normed, row, width);
        float scale = inverse_rms(residual, width, step->model->norm_eps);
        for (int i = 0; i < width; i += LANES)
            store_operand(normed + i, weighted(residual, scale, weight, i, width), width - i);
        pad_to_pair(normed, width);
    }
}

static void apply(Worker *worker, const Step *step, Product product) {
    if (product.matrix->bits) multiply_quantized(worker, &product, step->quantized);
    else multiply(worker, &product);
}

// Adds `mixed` times the matrix to the residual, through the post-norm if there is one.
static void add_update(Worker *worker, const Step *step, int rows, const Matrix *matrix,
                       const float *post_norm, const Matrix *next) {
    int width = step->model->hidden_size;
    apply(worker, step, (Product){matrix, next, step->mixed, rows, post_norm ? STORE : ADD,
                                  post_norm ? step->projected : step->residual, stride_of(width)});
    if (!post_norm) return;
    FOR_ROWS(worker, row, rows) {
        const float *update = ROW(step->projected, row, width);
        float *residual = ROW(step->residual, row, width);
        float scale = inverse_rms(update, width, step->model->norm_eps);
        for (int i = 0; i < width; i += LANES)
            store(residual + i, load(residual + i) + weighted(update, scale, post_norm, i, width));
    }
}

static void mix(Worker *worker, const Step *step, const Layer *layer) {
    int rows = step->batch->rows;
    norm_residual(worker, step, rows, layer->mixer_norm);
    apply(worker, step, (Product){&layer->project, &layer->out, step->normed, rows, STORE,
                                  step->projected, stride_of(layer->project.outputs)});
    if (layer->conv) recur(worker, step, layer);
    else attend(worker, step, layer);
}

static void feed_forward(Worker *worker, const Step *step, const Layer *layer, int rows,
                         const Matrix *next) {
    add_update(worker, step, rows, &layer->out, layer->mixer_post_norm, &layer->gate_up);
    norm_residual(worker, step, rows, layer->mlp_norm);
    apply(worker, step, (Product){&layer->gate_up, &layer->down, step->normed, rows,
                                  step->model->gelu ? GELU_GATE : SILU_GATE, step->mixed,
                                  stride_of(layer->down.inputs)});
    add_update(worker, step, rows, &layer->down, layer->mlp_post_norm, next);
}

static void keep_sampled(const Batch *batch, void *buffer, size_t row_bytes) {
    char *rows = buffer;
    for (int draw = 0; draw < batch->draws; draw++)
        memmove(rows + draw * row_bytes, rows + batch->sample_rows[draw] * row_bytes, row_bytes);
}

static void run(Worker *worker, const void *job) {
    const Step *step = job;
    const Model *model = step->model;
    const Batch *batch = step->batch;
    const Layer *last = model->layers + model->layer_count - 1;
    embed(worker, step);
    for (const Layer *layer = model->layers; layer < last; layer++) {
        mix(worker, step, layer);
        feed_forward(worker, step, layer, batch->rows, &layer[1].project);
    }
    mix(worker, step, last);

    // The cache is complete, and what remains matters only where a token is drawn.
    if (!batch->draws) return;
    FOR_TASKS(worker, task, 1) {
        keep_sampled(batch, step->residual, stride_of(model->hidden_size) * sizeof(float));
        keep_sampled(batch, step->mixed, stride_of(last->out.inputs) * sizeof(operand));
    }
    feed_forward(worker, step, last, batch->draws, &model->head);
    norm_residual(worker, step, batch->draws, model->final_norm);
    apply(worker, step, (Product){&model->head, &model->layers->project, step->normed, batch->draws,
                                  STORE, batch->logits, model->head.outputs});
}

EXPORT void forward(const Model *model, const Batch *batch, const OpenMP *openmp, int threads) {
    Step step = lay_out_step(model, batch);
    team_run(openmp, threads, run, &step);
}
