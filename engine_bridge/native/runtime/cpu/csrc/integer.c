// A product with a quantised matrix. A block of weights is unpacked into registers once, and the
// rows pass by it one at a time, so a row's sums never depend on the rows beside it.
#include "dot.h"
#include "ending.h"
#include "workspace.h"

// The rows of a band keep their sums in the L1 cache, and their activations in the L2.
enum { BAND_ROWS = 64, UPCOMING_BYTES = 128 * 1024 };

// The best distance is the same in vectors for AVX2 and AVX-512, though not in bytes.
enum { AHEAD_BYTES = 32 * sizeof(vec) };

// Activations lie in the order in which a band reads them: [band][block][row].
typedef struct {
    int first, rows;
    Activations *activations;
} Band;

typedef float Sums[BAND_ROWS][TILE_COLUMNS];

INLINE int band_height(int rows) { return ceil_div(rows, ceil_div(rows, BAND_ROWS)); }

INLINE Band band_at(const Product *product, Activations *activations, int index) {
    int height = band_height(product->rows), first = index * height;
    size_t before = (size_t)first * blocks_in(product->matrix->inputs);
    return (Band){first, MIN(height, product->rows - first), activations + before};
}

INLINE void quantize_block(vec x[BLOCK_VECS], Activations *to) {
    typedef int8_t vec_codes __attribute__((vector_size(LANES)));
    turn_block(x);
    vec peaks = splat(1e-30f), sums = splat(0);
    UNROLL for (int v = 0; v < BLOCK_VECS; v++)
        peaks = larger(peaks, larger(magnitude(x[v]), magnitude(x[v] + swap_lanes(x[v], 1))));
    UNROLL for (int apart = 1; apart < LANES; apart *= 2)
        peaks = larger(peaks, swap_lanes(peaks, apart));
    float per_step = 127 / peaks[0];
    UNROLL for (int v = 0; v < BLOCK_VECS; v++) {
        vec_int codes = to_nearest(x[v] * per_step);
        vec_codes narrow = __builtin_convertvector(codes, vec_codes);
        memcpy(to->codes + v * LANES, &narrow, LANES);
        sums += to_floats(codes);
    }
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) sums += swap_lanes(sums, apart);
    to->scale = peaks[0] / 127;
    to->code_sum = sums[0];
}

static void quantize_row(const Product *product, Activations *activations, int row) {
    const Matrix *matrix = product->matrix;
    const operand *input = ROW(product->input, row, matrix->inputs);
    Band band = band_at(product, activations, row / band_height(product->rows));
    Activations *to = band.activations + row - band.first;
    for (int first = 0; first < matrix->inputs; first += BLOCK, to += band.rows) {
        vec x[BLOCK_VECS];
        UNROLL for (int v = 0; v < BLOCK_VECS; v++) {
            int at = first + v * LANES;
            x[v] = load_operand(input + at, MAX(matrix->inputs - at, 0)) *
                   load(matrix->input_scales + at);
        }
        quantize_block(x, to);
    }
}

INLINE void add_block(int bits, const vec_bits *block, const Activations *rows, int count,
                      float *sums) {
    UNROLL for (int at = 0; at < block_vectors(bits) * (int)sizeof(vec); at += CACHE_LINE)
        prefetch((const char *)block + AHEAD_BYTES + at);
    vec scales = scales_of(block), offsets = offsets_of(block);
    UNROLL for (int first = 0; first < QUADS; first += HELD_QUADS) {
        vec_bits held[HELD_QUADS];
        UNROLL for (int quad = 0; quad < HELD_QUADS; quad++)
            held[quad] = read_quad(block, bits, first + quad);
        float *sum = sums;
        for (const Activations *row = rows; row < rows + count; row++, sum += TILE_COLUMNS) {
            vec part = to_floats(dot(held, row->codes + 4 * first, bits)) * scales;
            if (first == 0) part += offsets * row->code_sum;
            store(sum, part * row->scale + load(sum));
        }
    }
}

INLINE void sum_blocks(int bits, const Matrix *matrix, int panel, Band band, Sums sums) {
    const vec_bits *strips[TILE_VECS];
    for (int strip = 0; strip < TILE_VECS; strip++) strips[strip] = strip_at(matrix, panel, strip);
    for (int block = 0; block < blocks_in(matrix->inputs); block++)
        for (int strip = 0; strip < TILE_VECS; strip++)
            add_block(bits, strips[strip] + block * block_vectors(bits),
                      band.activations + block * band.rows, band.rows, sums[0] + strip * LANES);
}

static void multiply_panel(const Product *product, int panel, Band band) {
    const Matrix *matrix = product->matrix;
    _Alignas(CACHE_LINE) Sums sums;
    memset(sums, 0, band.rows * sizeof sums[0]);
    if (matrix->bits == 4) sum_blocks(4, matrix, panel, band, sums);
    else if (matrix->bits == 5) sum_blocks(5, matrix, panel, band, sums);
    else sum_blocks(8, matrix, panel, band, sums);
    for (int r = 0; r < band.rows; r++) finish_row(product, band.first + r, panel, sums[r]);
}

// The weights with which this thread will start on a matrix.
static Upcoming own_start(const Worker *worker, const Matrix *matrix, int bands) {
    int panels = panel_count(matrix);
    int first = range_start(worker, worker->index, bands * panels) % panels;
    const char *low = (const char *)strip_at(matrix, first, 0);
    const char *high = (const char *)strip_at(matrix, first, TILE_VECS / 2);
    size_t left = (const char *)strip_at(matrix, panels, 0) - low;
    return (Upcoming){{low, high}, MIN(left, UPCOMING_BYTES)};
}

void multiply_quantized(Worker *worker, const Product *product, Activations *activations) {
    int rows = product->rows, panels = panel_count(product->matrix);
    FOR_ROWS(worker, row, rows) quantize_row(product, activations, row);
    int bands = ceil_div(rows, band_height(rows));
    worker->upcoming = own_start(worker, product->next, bands);
    FOR_TASKS(worker, task, bands * panels)
        multiply_panel(product, task % panels, band_at(product, activations, task / panels));
}
