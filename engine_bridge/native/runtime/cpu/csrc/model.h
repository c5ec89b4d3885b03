// What Python hands over. structs.py declares the same structures, field for field.
#pragma once

#include "team.h"

typedef struct {
    const void *panels;         // see matrix.c, or blocks.h if it is quantised
    const float *bias;          // in the panels' column order, or NULL
    const float *input_scales;  // what a quantised matrix's inputs are multiplied by
    int32_t outputs, inputs;
    int32_t bits;   // of a quantised weight: 4, 5 or 8. 0 for bf16
    int32_t gated;  // the outputs are every gate, then every up
} Matrix;

typedef struct Activations Activations;  // see blocks.h

typedef struct {
    const float *frequencies;
    int32_t dim, trained_length;
    float amplitude, query_growth;
} Rope;

typedef struct {
    Matrix project, out, gate_up, down;
    const float *mixer_norm, *mlp_norm;
    const float *mixer_post_norm, *mlp_post_norm;  // or NULL
    const float *q_norm, *k_norm;                  // or NULL
    const float *conv, *decay_rate, *decay_bias, *delta_norm;  // NULL in an attention layer
    int64_t page_offset;
    int32_t group, rope, window;
} Layer;

typedef struct {
    int32_t key_heads, value_heads, key_dim, value_dim, conv_kernel;
} DeltaShape;

typedef struct {
    Matrix embedding, head;
    const float *final_norm;
    const Layer *layers;
    const Rope *ropes;
    char *pool;
    int64_t block_bytes;
    int32_t layer_count, rope_count, page_tokens;
    int32_t hidden_size, heads, kv_heads, head_dim;
    int32_t gelu, gated_attention;
    float attention_scale, embedding_scale, norm_eps;
    DeltaShape delta;
} Model;

// Arrays as in runtime/batch.py.
typedef struct {
    const int32_t *tokens, *positions, *starts, *tables, *sample_rows;
    const int32_t *checkpoints;  // [sequences][1 + groups]: a position or 0, then the blocks
    float *logits;
    char *workspace;
    int32_t rows, sequences, groups, pages, draws;
} Batch;

INLINE const int32_t *block_table(const Batch *batch, const Layer *layer, int sequence) {
    return batch->tables + ((size_t)layer->group * batch->sequences + sequence) * batch->pages;
}

INLINE void *page_in(const Model *model, const Layer *layer, int block) {
    return model->pool + block * model->block_bytes + layer->page_offset;
}
