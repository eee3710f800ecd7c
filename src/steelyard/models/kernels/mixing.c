// Adds up each receiver's kept edges and normalises the sum, while it is in a core's first cache.

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "vectors.h"

#define CHUNK 8 // vectors of a sum that stay in registers

// Activations are float32 or, if `half`, bfloat16: a float32's upper bits. Sums are always float32.
#ifdef __AVX512F__
#define WIDENED(halves) (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(halves)))
#else
#define WIDENED(halves) (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(halves)))
#endif

INLINE void *row_of(Matrices view, long batch, long row, int half) {
    return (char *)view.data + (batch * view.batch + row * view.row) * (half ? 2 : 4);
}

INLINE floats vector_at(const void *row, long column, int half) {
    if (!half) return load((const float *)row + column);
    return (floats)(WIDENED((const uint16_t *)row + column) << 16);
}

INLINE float number_at(const void *row, long column, int half) {
    if (!half) return ((const float *)row)[column];
    return ((floats)((ints){((const uint16_t *)row)[column]} << 16))[0];
}

// Round to the nearest bfloat16, and a tie to the even one.
INLINE void store_halves(uint16_t *to, const float *x, long width) {
#pragma omp simd
    for (long n = 0; n < width; n++) {
        uint32_t bits;
        memcpy(&bits, x + n, 4);
        to[n] = x[n] != x[n] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

// Add some columns of the `chosen` slots, times their weights, to those of the residual.
INLINE void add_columns(int n_vectors, long column, const void *residual, long n_chosen,
                        const void **chosen, const float *weights, float *out, int half) {
    floats sums[CHUNK];
    UNROLLED for (int j = 0; j < n_vectors; j++)
        sums[j] = vector_at(residual, column + j * LANES, half);
    for (long i = 0; i < n_chosen; i++)
        UNROLLED for (int j = 0; j < n_vectors; j++)
            sums[j] += weights[i] * vector_at(chosen[i], column + j * LANES, half);
    UNROLLED for (int j = 0; j < n_vectors; j++) store(out + column + j * LANES, sums[j]);
}

INLINE void add_up(long width, const void *residual, long n_chosen, const void **chosen,
                   const float *weights, float *out, int half) {
    long n = 0;
    for (; n + CHUNK * LANES <= width; n += CHUNK * LANES)
        add_columns(CHUNK, n, residual, n_chosen, chosen, weights, out, half);
    for (; n + LANES <= width; n += LANES)
        add_columns(1, n, residual, n_chosen, chosen, weights, out, half);
    for (; n < width; n++) {
        out[n] = number_at(residual, n, half);
        for (long i = 0; i < n_chosen; i++) out[n] += weights[i] * number_at(chosen[i], n, half);
    }
}

// Sum x - mean, or the squares of that. Four running sums hide the latency of an addition.
INLINE float total(const float *x, long width, float mean, int squared) {
    floats sums[4] = {};
    long n = 0;
    for (; n + 4 * LANES <= width; n += 4 * LANES)
        UNROLLED for (int j = 0; j < 4; j++) {
            floats centred = load(x + n + j * LANES) - mean;
            if (squared) centred *= centred;
            sums[j] += centred;
        }
    float sum = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
    for (; n < width; n++) sum += squared ? (x[n] - mean) * (x[n] - mean) : x[n] - mean;
    return sum;
}

INLINE void normalise(float *x, long width, const float *gain, const float *bias, float eps,
                      int centred) {
    float mean = centred ? total(x, width, 0, 0) / width : 0;
    float scale = 1 / sqrtf(total(x, width, mean, 1) / width + eps);
#pragma omp simd
    for (long n = 0; n < width; n++) x[n] = (x[n] - mean) * scale * gain[n];
    if (bias)
#pragma omp simd
        for (long n = 0; n < width; n++) x[n] += bias[n];
}

// Compute out [n_rows, n_receivers, width] = norm(residual + weights times values), where weights
// is [n_rows, n_receivers, n_slots] and mostly zero. Without a gain there is no norm.
void mix(int n_threads, long n_rows, long n_receivers, long n_slots, long width, Matrices weights,
         Matrices values, Matrices residual, Matrices out, const float *gain, const float *bias,
         float eps, int centred, int half) {
#pragma omp parallel num_threads(n_threads)
    {
        const void *chosen[n_slots + 1];
        float kept[n_slots + 1], wide[half ? width : 1];
#pragma omp for
        for (long row = 0; row < n_rows; row++)
            for (long receiver = 0; receiver < n_receivers; receiver++) {
                long n_chosen = 0;
                for (long slot = 0; slot < n_slots; slot++) {
                    chosen[n_chosen] = row_of(values, row, slot, half);
                    kept[n_chosen] = *at(weights, row, receiver, slot).data;
                    n_chosen += kept[n_chosen] != 0;
                }
                const void *start = row_of(residual, row, receiver, half);
                void *result = row_of(out, row, receiver, half);
                // Each call is compiled apart, so that its loops do not test `half`.
                if (half) add_up(width, start, n_chosen, chosen, kept, wide, 1);
                else add_up(width, start, n_chosen, chosen, kept, result, 0);
                if (gain) normalise(half ? wide : result, width, gain, bias, eps, centred);
                if (half) store_halves(result, wide, width);
            }
    }
}
