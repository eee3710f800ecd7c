// Attention of new tokens over the keys and values in a cache.

#include <math.h>
#include <string.h>

#include "vectors.h"

#define KEYS 64 // are multiplied at once, so that they stay in a core's first cache

// Compute e to the x, for x <= 0. Weights too small to count become zero, and so never subnormal.
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f; // adding it leaves the nearest whole number in the last bits
    const float ln2_high = 0x1.62ep-1f, ln2_low = M_LN2 - ln2_high;
    floats rounded = x * (float)M_LOG2E + rounder, n = rounded - rounder;
    floats rest = x - n * ln2_high - n * ln2_low, series = 1 + rest * (1.0f / 7);
    UNROLLED for (int term = 6; term; term--) series = 1 + series * (rest * (1.0f / term));
    floats power = (floats)((((ints)rounded & 255) + 127 & 255) << 23);
    return (floats)((ints)(series * power) & ~(x < -60));
}

INLINE floats either(ints condition, floats yes, floats no) {
    return (floats)((ints)yes & condition | (ints)no & ~condition);
}

INLINE floats soft_cap(floats x, float cap) {
    floats fall = exponential(either(x < 0, x, -x) * (2 / cap)), size = (1 - fall) / (1 + fall);
    return either(x < 0, -size, size) * cap;
}

// Turn n scores, in whole vectors, into weights. Give their sum, and that of the sink.
INLINE float weigh(float *scores, long n, const float *bias, float cap, float sink) {
    floats largest = (floats){} + sink, sums = {};
    for (long i = 0; i < n; i += LANES) {
        floats x = (cap ? soft_cap(load(scores + i), cap) : load(scores + i)) + load(bias + i);
        store(scores + i, x);
        largest = either(x > largest, x, largest);
    }
    float top = sink;
    for (int lane = 0; lane < LANES; lane++) top = largest[lane] > top ? largest[lane] : top;
    for (long i = 0; i < n; i += LANES) {
        floats weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        sums += weights;
    }
    return sum_of(sums) + expf(sink - top);
}

// Few rows take as long as reading the cache does, so they do not copy it into panels first.
INLINE int is_narrow(long n_rows, long d_head) { return n_rows <= 9 && d_head % LANES == 0; }

// Ask for the entries that lie two steps ahead. Each row and column of a step asks for a part.
INLINE void fetch_ahead(const float *entries, long d_head, long row, long n_rows, long column) {
    for (long i = 16 * row; i < LANES * LANES; i += 16 * n_rows)
        __builtin_prefetch(entries + (2 * d_head + column) * LANES + i);
}

// Write queries [n_rows, d_head] times the keys to scores [n_rows, n_keys in whole vectors].
static void score(long n_rows, long n_keys, long d_head, Matrices queries, const float *keys,
                  Matrices scores) {
    const ints even = 2 * (ints)LANE_NUMBERS;
    long n = 0;
    for (; is_narrow(n_rows, d_head) && n + LANES <= n_keys; n += LANES)
        for (long row = 0; row < n_rows; row++) {
            floats sums[LANES] = {};
            for (long column = 0; column < d_head; column += LANES) {
                fetch_ahead(keys + n * d_head, d_head, row, n_rows, column);
                floats query = load(at(queries, 0, row, column).data);
                UNROLLED for (int i = 0; i < LANES; i++)
                    sums[i] += query * load(keys + (n + i) * d_head + column);
            }
            UNROLLED for (int left = LANES / 2; left; left /= 2)
                UNROLLED for (int i = 0; i < left; i++)
                    sums[i] = __builtin_shuffle(sums[2 * i], sums[2 * i + 1], even) +
                              __builtin_shuffle(sums[2 * i], sums[2 * i + 1], even + 1);
            store(at(scores, 0, row, n).data, sums[0]);
        }
    for (; n < n_keys; n += KEYS)
        product_alone(n_rows, d_head, MIN(KEYS, n_keys - n), queries,
                      (Matrices){(float *)keys + n * d_head, 0, 1, d_head}, (Matrices){},
                      at(scores, 0, 0, n));
}

// Add weights [n_rows, n_keys] times the values to `out` [n_rows, d_head].
static void gather(long n_rows, long n_keys, long d_head, Matrices weights, const float *values,
                   Matrices out) {
    long n = 0;
    for (; is_narrow(n_rows, d_head) && n + LANES <= n_keys; n += LANES)
        for (long row = 0; row < n_rows; row++)
            for (long column = 0; column < d_head; column += LANES) {
                fetch_ahead(values + n * d_head, d_head, row, n_rows, column);
                floats sums[2] = {};
                UNROLLED for (int i = 0; i < LANES; i++)
                    sums[i % 2] += at(weights, 0, row, n).data[i] *
                                   load(values + (n + i) * d_head + column);
                float *sum = at(out, 0, row, column).data;
                store(sum, load(sum) + (sums[0] + sums[1]));
            }
    for (; n < n_keys; n += KEYS)
        product_alone(n_rows, MIN(KEYS, n_keys - n), d_head, at(weights, 0, 0, n),
                      (Matrices){(float *)values + n * d_head, 0, d_head, 1}, out, out);
}

// Neighbouring tokens that look at the first keys of one slot.
typedef struct {
    long slot, first, n_tokens, n_keys;
} Tile;

// Write the weighted values to `out`. It and q are [tokens, heads, d_head], and the keys and values
// [slots * kv_heads, entries, d_head]. `bias` [tokens, heads, keys] is added to the scores, and is
// minus infinity from a tile's last key to the end of that vector. `room` has a row for each thread.
void attend(int n_threads, long n_tiles, long n_kv_heads, long group, long d_head, Matrices q,
            Matrices keys, Matrices values, Matrices bias, Matrices out, Matrices room,
            const Tile *tiles, const float *sinks, float scale, float cap) {
#pragma omp parallel for schedule(dynamic) num_threads(n_threads)
    for (long job = 0; job < n_tiles * n_kv_heads; job++) {
        Tile tile = tiles[job / n_kv_heads];
        long kv = tile.slot * n_kv_heads + job % n_kv_heads, head = job % n_kv_heads * group;
        // A group's heads count as further rows, so that their keys are fetched once.
        long n_rows = tile.n_tokens * group, width = ceiling(tile.n_keys, LANES) * LANES;
        Matrices vectors = {at(room, 0, omp_get_thread_num(), 0).data, 0, d_head, 1};
        Matrices scores = {vectors.data + n_rows * d_head, 0, width, 1};
        float totals[n_rows];

        for (long row = 0; row < n_rows; row++) {
            const float *query = at(q, tile.first + row / group, head + row % group, 0).data;
            for (long i = 0; i < d_head; i++) vectors.data[row * d_head + i] = query[i] * scale;
            store(at(scores, 0, row, width - LANES).data, (floats){});
        }
        score(n_rows, tile.n_keys, d_head, vectors, at(keys, kv, 0, 0).data, scores);
        for (long row = 0; row < n_rows; row++)
            totals[row] = weigh(at(scores, 0, row, 0).data, width,
                                at(bias, tile.first + row / group, head + row % group, 0).data, cap,
                                sinks ? sinks[head + row % group] : -INFINITY);
        memset(vectors.data, 0, n_rows * d_head * sizeof(float));
        gather(n_rows, tile.n_keys, d_head, scores, at(values, kv, 0, 0).data, vectors);
        for (long row = 0; row < n_rows; row++) {
            float *z = at(out, tile.first + row / group, head + row % group, 0).data;
            for (long i = 0; i < d_head; i++) z[i] = vectors.data[row * d_head + i] / totals[row];
        }
    }
}
