// Matrix products of a few hundred rows with weights that lie in main memory.
//
// A general library copies a block of weights into its own layout and then multiplies, so it waits
// for memory and computes in turns. Here the next block is fetched during the multiplication. An
// entry of the result does not depend on the other rows or on the number of threads.

#include "vectors.h"

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
#define TILE_ROWS 6
#define TILE_VECTORS (LANES / 4)
#define TILE_COLUMNS (TILE_VECTORS * LANES)
// A block of weights and the next one fit a core's second cache.
#define BLOCK (LANES * 4096)
#define MOST_DEPTH (BLOCK / 64)
#define MOST_COLUMNS 1024
#define MOST_ROWS 512
#define LINE 16        // floats in a cache line
#define FETCH_EVERY 32 // steps of a tile's sum

// The part of a block that is still to be fetched, as runs of neighbouring floats.
typedef struct {
    const float *run;
    long length, stride, n_runs, at, lines_at_once;
} Fetch;

INLINE void fetch_some(Fetch *next) {
    for (long i = 0; i < next->lines_at_once && next->n_runs; i++) {
        __builtin_prefetch(next->run + next->at, 0, 2);
        if ((next->at += LINE) >= next->length)
            next->at = 0, next->run += next->stride, next->n_runs--;
    }
}

INLINE void transpose(floats *square) {
    const ints lane = LANE_NUMBERS, low = lane / 2 + lane % 2 * LANES, high = low + LANES / 2;
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        floats woven[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            woven[2 * i] = __builtin_shuffle(square[i], square[i + LANES / 2], low);
            woven[2 * i + 1] = __builtin_shuffle(square[i], square[i + LANES / 2], high);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = woven[i];
    }
}

INLINE float *place(float *panels, long depth, unsigned long k, unsigned long n) {
    return panels + (n / TILE_COLUMNS * depth + k) * TILE_COLUMNS + n % TILE_COLUMNS;
}

// Copy w [depth, width] into panels [width / TILE_COLUMNS, depth, TILE_COLUMNS], padded with zeros.
static void pack(float *panels, Matrices w, long depth, long width) {
    long wide = width / LANES * LANES, deep = w.column == 1 ? depth : depth / LANES * LANES;
    for (long k = 0; wide < width && k < depth; k++) store(place(panels, depth, k, wide), (floats){});
    if (w.column == 1)
        for (long k = 0; k < deep; k++)
            for (long n = 0; n < wide; n += LANES)
                store(place(panels, depth, k, n), load(at(w, 0, k, n).data));
    else
        for (long n = 0; n < wide; n += LANES)
            for (long k = 0; k < deep; k += LANES) {
                floats square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(at(w, 0, k, n + i).data);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++)
                    store(place(panels, depth, k + i, n), square[i]);
            }
    for (long k = wide == width ? deep : 0; k < depth; k++)
        for (long n = k < deep ? wide : 0; n < width; n++)
            *place(panels, depth, k, n) = *at(w, 0, k, n).data;
}

// Write x [n_rows, depth] times the first vectors of a panel, plus `start`, to a tile of `out`.
INLINE void tile(int n_rows, int n_vectors, long depth, Matrices x, const float *panel,
                 Matrices start, Matrices out, Fetch *next) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < n_rows; i++)
        UNROLLED for (int j = 0; j < n_vectors; j++) {
            sums[i][j] = (floats){};
            __builtin_prefetch(out.data + i * out.row + j * LANES);
        }
    for (long k = 0; k < depth;) {
        fetch_some(next);
        _Pragma("GCC unroll 2") for (long stop = MIN(k + FETCH_EVERY, depth); k < stop; k++) {
            floats w[TILE_VECTORS];
            UNROLLED for (int j = 0; j < n_vectors; j++)
                w[j] = load(panel + k * TILE_COLUMNS + j * LANES);
            UNROLLED for (int i = 0; i < n_rows; i++)
                UNROLLED for (int j = 0; j < n_vectors; j++)
                    sums[i][j] += *at(x, 0, i, k).data * w[j];
        }
    }
    UNROLLED for (int i = 0; i < n_rows; i++)
        UNROLLED for (int j = 0; j < n_vectors; j++)
            store(out.data + i * out.row + j * LANES,
                  sums[i][j] + load(start.data + i * start.row + j * LANES));
}

// Each size of tile is compiled apart, since only then do its sums stay in registers.
#define TILE(r, v) \
    if (rows == r && vectors == v && v <= TILE_VECTORS) \
        tile(r, MIN(v, TILE_VECTORS), depth, at(x, 0, m, 0), panels + n * depth, from, to, next)
#define TILES(r) TILE(r, 4); TILE(r, 3); TILE(r, 2); TILE(r, 1)

static const float ZEROS[MOST_COLUMNS];

// Write x [n_rows, depth] times a packed block, plus `start`, to `out` [n_rows, width].
static void multiply(long n_rows, long depth, long width, Matrices x, const float *panels,
                     Matrices start, Matrices out, Fetch *next) {
    float spare[TILE_ROWS][TILE_COLUMNS]; // takes a tile whose last vector juts out of the result
    for (long m = 0; m < n_rows; m += TILE_ROWS)
        for (long n = 0; n < width; n += TILE_COLUMNS) {
            long rows = MIN(TILE_ROWS, n_rows - m), columns = MIN(TILE_COLUMNS, width - n);
            long vectors = ceiling(columns, LANES), juts = columns % LANES;
            Matrices from = juts ? (Matrices){(float *)ZEROS} : at(start, 0, m, n);
            Matrices to = juts ? (Matrices){*spare, 0, TILE_COLUMNS} : at(out, 0, m, n);
            TILES(6); TILES(5); TILES(4); TILES(3); TILES(2); TILES(1);
            for (long i = 0; juts && i < rows; i++)
                for (long j = 0; j < columns; j++)
                    at(out, 0, m + i, n).data[j] = spare[i][j] + at(start, 0, m + i, n).data[j];
        }
}

// A length, cut into pieces of one size but for the last.
typedef struct {
    long length, size, count;
} Axis;

typedef struct {
    long first, size;
} Piece;

// Cut evenly, into pieces of at most `most`. That and their size are multiples of `unit`.
static Axis cut(long length, long most, long unit) {
    long size = ceiling(ceiling(length, ceiling(length, most)), unit) * unit;
    return (Axis){length, size, ceiling(length, size)};
}

// Take a piece from the last digit of `number`, and remove that digit.
INLINE Piece take(Axis axis, long *number) {
    long first = *number % axis.count * axis.size;
    *number /= axis.count;
    return (Piece){first, MIN(axis.size, axis.length - first)};
}

// Do one thread's part of `product`.
static void product_part(int thread, int n_threads, long n_batches, long n_rows, long depth,
                         long width, Matrices x, Matrices w, Matrices start, Matrices out) {
    static _Thread_local float room[BLOCK + LINE];
    float *panels = room + -((uintptr_t)room / 4) % LINE;
    Axis deep = cut(depth, MOST_DEPTH, 16);
    Axis across = cut(width, MIN(BLOCK / deep.size / 64 * 64, MOST_COLUMNS), 64);
    // Threads share out the columns, and the rows too where there would be too few shares.
    long n_shares = ceiling(n_threads, n_batches * across.count);
    Axis down = cut(n_rows, MIN(MOST_ROWS, ceiling(n_rows, n_shares)), TILE_ROWS);
    long n_parts = n_batches * down.count * across.count;
    long stop = n_parts * (thread + 1) / n_threads * deep.count;
    for (long step = n_parts * thread / n_threads * deep.count; step < stop; step++) {
        long b = step, next_b = step + 1;
        Piece k = take(deep, &b), n = take(across, &b), m = take(down, &b);
        Fetch next = {};
        if (next_b < stop) {
            Piece next_k = take(deep, &next_b), next_n = take(across, &next_b);
            float *first = at(w, next_b / down.count, next_k.first, next_n.first).data;
            next = w.column == 1 ? (Fetch){first, next_n.size, w.row, next_k.size}
                                 : (Fetch){first, next_k.size, w.column, next_n.size};
            long n_tiles = ceiling(m.size, TILE_ROWS) * ceiling(n.size, TILE_COLUMNS);
            next.lines_at_once = ceiling(next.n_runs * ceiling(next.length, LINE),
                                         n_tiles * ceiling(k.size, FETCH_EVERY));
        }
        Matrices to = at(out, b, m.first, n.first), from = {(float *)ZEROS};
        if (k.first || start.data) from = k.first ? to : at(start, b, m.first, n.first);
        pack(panels, at(w, b, k.first, n.first), k.size, n.size);
        multiply(m.size, k.size, n.size, at(x, b, m.first, k.first), panels, from, to, &next);
    }
}

// Compute out [batches, n_rows, width] = start + x [batches, n_rows, depth] times w.
// The rows of `out` and `start` are contiguous, and so are either the rows or the columns of w.
// `start` may be `out` itself, or have no data.
void product(int n_threads, long n_batches, long n_rows, long depth, long width, Matrices x,
             Matrices w, Matrices start, Matrices out) {
#pragma omp parallel num_threads(n_threads)
    product_part(omp_get_thread_num(), omp_get_num_threads(), n_batches, n_rows, depth, width, x, w,
                 start, out);
}

void product_alone(long n_rows, long depth, long width, Matrices x, Matrices w, Matrices start,
                   Matrices out) {
    product_part(0, 1, 1, n_rows, depth, width, x, w, start, out);
}
