#include "product.h"

#include "ending.h"
#include "workspace.h"

// A block of input rows stays in the L2 cache while the panels pass by.
enum { BLOCK_BYTES = 384 * 1024, MIN_BLOCK_TILES = 4 };

enum { NEAR_BYTES = 4096, ABREAST_NEAR_BYTES = 512 };

// On AVX2 a tile this low has so few sums that it waits for them, and not for memory. So it takes
// two panels at once.
#ifdef VARIANT_AVX2
enum { ABREAST_ROWS = 2 };
#else
enum { ABREAST_ROWS = 0 };
#endif

// On Zen 4, a tile this low spends so few instructions on a line that the hardware fetches it best.
#ifdef VARIANT_AVX512BF16
enum { FEW_ROWS = 2 };
#else
enum { FEW_ROWS = 0 };
#endif

typedef float Sums[TILE_ROWS][TILE_COLUMNS];

INLINE Columns columns_of(Streams panel) {
    Columns columns = {.step = HALF_PAIR};
    for (int v = 0; v < TILE_VECS; v++)
        columns.vectors[v] = panel.at[v * LANES / HALF_COLUMNS] + v * LANES % HALF_COLUMNS * 2;
    return columns;
}

static NOINLINE void sum_tile(int rows, const operand *input, int inputs, Streams panel,
                              Lookahead ahead, Sums sums) {
    Columns columns = columns_of(panel);
    WITH_ROWS(rows, {
        Tile tile;
        tile_clear(&tile, ROWS);
        Lookahead *fetched = ROWS <= FEW_ROWS ? NULL : &ahead;
        tile_add(&tile, ROWS, input, stride_of(inputs), columns, ceil_div(inputs, 2), fetched);
        tile_store(&tile, ROWS, sums[0], TILE_COLUMNS);
    })
}

INLINE Streams advanced(Streams streams, size_t count) {
    return (Streams){{streams.at[0] + count, streams.at[1] + count}};
}

// Memory and arithmetic overlap: the tiles share the fetch of `upcoming` between them, and a lone
// tile fetches a little ahead of itself.
static void multiply_panel(const Product *product, int panel, int first_row, int rows,
                           Streams upcoming) {
    const Matrix *matrix = product->matrix;
    int tiles = ceil_div(rows, TILE_ROWS), end = first_row + rows;
    Streams own = panel_at(matrix, panel);
    Lookahead ahead = {upcoming, ceil_div(HALF_PAIR, tiles)};
    if (tiles == 1) ahead.streams = advanced(own, NEAR_BYTES / sizeof(bf16));
    for (int row = first_row; row < end; tiles--) {
        int height = ceil_div(end - row, tiles);
        _Alignas(CACHE_LINE) Sums sums;
        sum_tile(height, ROW(product->input, row, matrix->inputs), matrix->inputs, own, ahead, sums);
        for (int r = 0; r < height; r++) finish_row(product, row + r, panel, sums[r]);
        ahead.streams = advanced(ahead.streams, ahead.step * (matrix->inputs / 2));
        row += height;
    }
}

// Panels `first` and `first + apart`, if there is one. Each sum keeps the order of `tile_add`.
INLINE void multiply_abreast(const Product *product, int rows, int first, int apart) {
    const Matrix *matrix = product->matrix;
    int panels[2] = {first, MIN(first + apart, panel_count(matrix) - 1)};
    Tile tiles[2];
    Columns columns[2];
    UNROLL for (int p = 0; p < 2; p++) {
        columns[p] = columns_of(panel_at(matrix, panels[p]));
        tile_clear(tiles + p, rows);
    }
    Rows left = {{product->input}, stride_of(matrix->inputs)};
    for (int pair = 0; pair < ceil_div(matrix->inputs, 2); pair++, left.fours[0] += 2)
        UNROLL for (int p = 0; p < 2; p++) {
            tile_add_pair(tiles + p, rows, &left, columns + p);
            UNROLL for (int v = 0; v < TILE_VECS; v++) {
                prefetch(columns[p].vectors[v] + ABREAST_NEAR_BYTES / sizeof(bf16));
                columns[p].vectors[v] += HALF_PAIR;
            }
        }
    _Alignas(CACHE_LINE) Sums sums[2];
    UNROLL for (int p = 0; p < 2; p++) tile_store(tiles + p, rows, sums[p][0], TILE_COLUMNS);
    for (int p = 0; p < 2 && panels[p] == first + p * apart; p++)
        for (int r = 0; r < rows; r++) finish_row(product, r, panels[p], sums[p][r]);
}

static int block_count(const Matrix *matrix, int rows) {
    int tiles = BLOCK_BYTES / (TILE_ROWS * matrix->inputs * sizeof(operand));
    return ceil_div(rows, MAX(tiles, MIN_BLOCK_TILES) * TILE_ROWS);
}

// Where this thread will start on a matrix.
static Streams first_panel(const Worker *worker, const Matrix *matrix, int rows) {
    int panels = panel_count(matrix), tasks = panels * block_count(matrix, rows);
    return panel_at(matrix, range_start(worker, worker->index, tasks) % panels);
}

void multiply(Worker *worker, const Product *product) {
    const Matrix *matrix = product->matrix;
    int panels = panel_count(matrix), blocks = block_count(matrix, product->rows);
    if (product->rows <= ABREAST_ROWS && panels >= 4 * worker->threads) {
        int apart = ceil_div(panels, 2);
        FOR_TASKS(worker, task, apart)
            if (product->rows == 1) multiply_abreast(product, 1, task, apart);
            else multiply_abreast(product, 2, task, apart);
        return;
    }
    int tiles = ceil_div(product->rows, TILE_ROWS);
    int own_last = range_start(worker, worker->index + 1, blocks * panels) - 1;
    Streams next = first_panel(worker, product->next, product->rows);
    FOR_TASKS(worker, task, blocks * panels) {
        int block = task / panels, panel = task % panels;
        int first = tiles * block / blocks * TILE_ROWS;
        int end = MIN(tiles * (block + 1) / blocks * TILE_ROWS, product->rows);
        Streams upcoming = task == own_last ? next : panel_at(matrix, (panel + 1) % panels);
        multiply_panel(product, panel, first, end - first, upcoming);
    }
}
