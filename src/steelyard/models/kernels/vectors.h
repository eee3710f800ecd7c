// The types that the kernels share. They are compiled once for AVX2 and once for AVX-512.

#include <omp.h>
#include <stdint.h>

#ifdef __AVX512F__
#define LANES 16
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#else
#define LANES 8
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#endif

#define INLINE static inline __attribute__((always_inline))
// Unrolled, a loop over an array of vectors keeps that array in registers.
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats x) { *(floats *)to = x; }
INLINE long ceiling(long n, long size) { return (n + size - 1) / size; }

INLINE float sum_of(floats x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        x += __builtin_shuffle(x, (ints)LANE_NUMBERS ^ half);
    return x[0];
}

// A view of a tensor [batches, rows, columns], with its strides.
typedef struct {
    float *data;
    long batch, row, column;
} Matrices;

// Move a view's origin.
INLINE Matrices at(Matrices view, long batch, long row, long column) {
    view.data += batch * view.batch + row * view.row + column * view.column;
    return view;
}

// Compute one matrix of `product` on this thread.
void product_alone(long n_rows, long depth, long width, Matrices x, Matrices w, Matrices start,
                   Matrices out);
