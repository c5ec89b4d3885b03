// Quantises a matrix at load, into the format of blocks.h.
#include "blocks.h"
#include "rows.h"

// Ranges tried for a block: its own, and then narrower by half a step each time.
enum { RANGES_TRIED = 5 };

typedef struct {
    const Matrix *matrix;
    const bf16 *weights;
} Job;

typedef struct {
    vec scale, offset;
} Grid;

// Half of each input's weight in the matrix, on a log scale, moves over to its activations. That
// evens out the columns which share a block's grid, and needs no sample of text.
static void balance_inputs(const Matrix *matrix, const bf16 *weights) {
    float *scales = (float *)matrix->input_scales;
    int inputs = matrix->inputs;
    for (int output = 0; output < matrix->outputs; output++) {
        float row[inputs];
        for (int i = 0; i < inputs; i++) row[i] = widen(weights[(size_t)output * inputs + i]);
        float share = 1 / MAX(sum_of_squares(row, inputs), 1e-30f);
        for (int i = 0; i < inputs; i++) scales[i] += row[i] * row[i] * share;
    }
    for (int i = 0; i < inputs; i++) scales[i] = sqrtf(sqrtf(scales[i]));
}

INLINE vec smaller(vec a, vec b) { return -larger(-a, -b); }
INLINE vec inverse(vec value) { return 1 / larger(value, splat(1e-30f)); }

INLINE vec_int code_of(vec weight, vec offset, vec per_step, int top) {
    return to_nearest(smaller(larger((weight - offset) * per_step, splat(0)), splat(top)));
}

// For each lane, the grid of codes 0 to `top` with the least squared error among those tried.
static Grid fit_grid(const vec weights[BLOCK], int top) {
    vec low = weights[0], high = weights[0], mean = splat(0);
    for (int i = 0; i < BLOCK; i++) {
        low = smaller(low, weights[i]);
        high = larger(high, weights[i]);
        mean += weights[i] / BLOCK;
    }
    Grid best = {splat(0), mean};
    vec least_error = splat(INFINITY);
    for (int tried = 0; tried < RANGES_TRIED; tried++) {
        vec clipped = (high - low) * (0.25f * tried / top);
        vec per_step = inverse((high - low - 2 * clipped) / (float)top);
        vec codes[BLOCK], code_mean = splat(0), spread = splat(0), together = splat(0);
        for (int i = 0; i < BLOCK; i++) {
            codes[i] = to_floats(code_of(weights[i], low + clipped, per_step, top));
            code_mean += codes[i] / BLOCK;
        }
        for (int i = 0; i < BLOCK; i++) {
            spread += (codes[i] - code_mean) * (codes[i] - code_mean);
            together += (codes[i] - code_mean) * (weights[i] - mean);
        }
        // The least-squares line through these codes.
        vec scale = together * inverse(spread), offset = mean - scale * code_mean, error = splat(0);
        for (int i = 0; i < BLOCK; i++) {
            vec miss = codes[i] * scale + offset - weights[i];
            error += miss * miss;
        }
        vec_bits better = (vec_bits)(error < least_error);
        best = (Grid){choose(better, scale, best.scale), choose(better, offset, best.offset)};
        least_error = choose(better, error, least_error);
    }
    return best;
}

static void write_block(vec_bits *block, int bits, const vec weights[BLOCK]) {
    int top = (1 << bits) - 1;
    Grid grid = fit_grid(weights, top);
    block[0] = nearest_bf16(grid.scale);
    // The offset makes up for the scale's rounding at the middle of the grid.
    block[0] |= nearest_bf16(grid.offset + (grid.scale - scales_of(block)) * (top / 2.f)) << 16;
    vec per_step = inverse(scales_of(block));
    for (int quad = 0; quad < QUADS; quad++) {
        vec_bits four = {0};
        UNROLL for (int i = 0; i < 4; i++)
            four |= (vec_bits)code_of(weights[4 * quad + i], offsets_of(block), per_step, top)
                    << 8 * i;
        write_quad(block, bits, quad, four);
    }
}

static void quantize_strip(const Job *job, int panel, int strip) {
    const Matrix *matrix = job->matrix;
    vec_bits *block = (vec_bits *)strip_at(matrix, panel, strip);
    for (int first = 0; first < matrix->inputs; first += BLOCK) {
        int count = MIN(BLOCK, matrix->inputs - first);
        vec weights[BLOCK] = {0};
        for (int lane = 0; lane < LANES; lane++) {
            int output = output_in(matrix, panel * TILE_COLUMNS + strip * LANES + lane);
            if (output < 0) continue;
            const bf16 *from = job->weights + (size_t)output * matrix->inputs + first;
            for (int i = 0; i < count; i++) weights[i][lane] = widen(from[i]);
        }
        for (int i = 0; i < count; i++)
            weights[i] *= 1 / MAX(BLOCK * matrix->input_scales[first + i], 1e-30f);
        turn_vectors(weights, BLOCK);
        write_block(block, matrix->bits, weights);
        block += block_vectors(matrix->bits);
    }
}

static void quantize_panels(Worker *worker, const void *argument) {
    const Job *job = argument;
    FOR_TASKS(worker, panel, panel_count(job->matrix))
        for (int strip = 0; strip < TILE_VECS; strip++) quantize_strip(job, panel, strip);
}

// As `pack`. The input scales, padded to whole blocks, arrive zeroed too.
EXPORT void quantize(const Matrix *matrix, const bf16 *weights, const OpenMP *openmp, int threads) {
    balance_inputs(matrix, weights);
    team_run(openmp, threads, quantize_panels, &(Job){matrix, weights});
}

void read_quantized(const Matrix *matrix, int output, float scale, float *to) {
    const vec_bits *block = strip_at(matrix, output / TILE_COLUMNS, output % TILE_COLUMNS / LANES);
    int lane = output % LANES, inputs = matrix->inputs;
    for (int first = 0; first < inputs; first += BLOCK, block += block_vectors(matrix->bits)) {
        float codes[BLOCK];
        for (int quad = 0; quad < QUADS; quad++) {
            uint32_t four = read_quad(block, matrix->bits, quad)[lane];
            for (int i = 0; i < 4; i++) codes[4 * quad + i] = four >> 8 * i & 0xff;
        }
        vec x[BLOCK_VECS];
        for (int v = 0; v < BLOCK_VECS; v++)
            x[v] = load(codes + v * LANES) * scales_of(block)[lane] + offsets_of(block)[lane];
        turn_block(x);
        for (int i = first; i < MIN(first + BLOCK, inputs); i += LANES) {
            vec value = x[(i - first) / LANES] * load(matrix->input_scales + i) * scale;
            store_some(to + i, value, inputs - i);
        }
    }
}
