// Adds up each receiver's kept edges and normalises the sum, while it is in a core's first cache.

#include <math.h>

#include "vectors.h"

#define CHUNK 8 // vectors of a sum that stay in registers

// Add some columns of the `chosen` slots, times their weights, to those of the residual.
INLINE void add_up(int n_vectors, long column, const float *residual, long n_chosen,
                   const float **chosen, const float *weights, float *out) {
    floats sums[CHUNK];
    UNROLLED for (int j = 0; j < n_vectors; j++) sums[j] = load(residual + column + j * LANES);
    for (long i = 0; i < n_chosen; i++)
        UNROLLED for (int j = 0; j < n_vectors; j++)
            sums[j] += weights[i] * load(chosen[i] + column + j * LANES);
    UNROLLED for (int j = 0; j < n_vectors; j++) store(out + column + j * LANES, sums[j]);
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
         float eps, int centred) {
#pragma omp parallel num_threads(n_threads)
    {
        const float *chosen[n_slots + 1];
        float kept[n_slots + 1];
#pragma omp for
        for (long row = 0; row < n_rows; row++)
            for (long receiver = 0; receiver < n_receivers; receiver++) {
                long n_chosen = 0, n = 0;
                for (long slot = 0; slot < n_slots; slot++) {
                    chosen[n_chosen] = at(values, row, slot, 0).data;
                    kept[n_chosen] = *at(weights, row, receiver, slot).data;
                    n_chosen += kept[n_chosen] != 0;
                }
                const float *start = at(residual, row, receiver, 0).data;
                float *sum = at(out, row, receiver, 0).data;
                for (; n + CHUNK * LANES <= width; n += CHUNK * LANES)
                    add_up(CHUNK, n, start, n_chosen, chosen, kept, sum);
                for (; n + LANES <= width; n += LANES)
                    add_up(1, n, start, n_chosen, chosen, kept, sum);
                for (; n < width; n++) {
                    sum[n] = start[n];
                    for (long i = 0; i < n_chosen; i++) sum[n] += kept[i] * chosen[i][n];
                }
                if (gain) normalise(sum, width, gain, bias, eps, centred);
            }
    }
}
