// How a block of TILE_THREADS threads meets the centres. backends/cuda/shapes.py chooses, and mirrors the sizes.
// SHAPE is the width of a Point for few features, or one of the two tiles.
#pragma once
#include "tiles.cuh"

enum {
    WIDE_TILE,    // 64 centres at a time
    NARROW_TILE,  // 16 centres at a time, so that few centres leave no arithmetic idle
};

template <typename T, int SHAPE>
using TileOf = Tile<T, SHAPE == WIDE_TILE && sizeof(T) == 4 ? 8 : 4, SHAPE == WIDE_TILE ? 16 : 4>;

// Few features: each thread keeps P rows in registers, and the centres are broadcast from shared memory.
template <typename T, int D, int HELD_BYTES = 128>
struct PointRows {
    static constexpr int BYTES = sizeof(Point<T, D>);
    static constexpr int P = 4 * BYTES <= HELD_BYTES ? 4 : 2 * BYTES <= HELD_BYTES ? 2 : 1;
    static constexpr int ROWS = P * TILE_THREADS;
    static constexpr int CHUNK = 8192 / BYTES;

    struct Staging {
        Point<T, D> centers[CHUNK];
    };

    Point<T, D> at[P];

    static __device__ __forceinline__ int row(int p) { return p * TILE_THREADS + threadIdx.x; }

    // Calls visit(p, centre, squared distance) with the centres in ascending order. Places past `count`
    // repeat the last row. `staged` says that an earlier call has met the same centres.
    template <typename Visit>
    __device__ __forceinline__ void sweep(Staging& staging, bool staged, const T* __restrict__ rows, int count,
                                          i64 d, const T* __restrict__ centers, int k, Visit visit) {
#pragma unroll
        for (int p = 0; p < P; ++p) at[p] = load_point<T, D>(rows, lesser(row(p), count - 1), d);
        for (int first = 0; first < k; first += CHUNK) {
            const int size = lesser(k - first, int(CHUNK));
            if (!staged || k > CHUNK) {
                __syncthreads();
                stage_points<T, D>(staging.centers, centers, first, size, d);
                __syncthreads();
            }
            if (row(0) >= count) continue;
#pragma unroll 2
            for (int c = 0; c < size; ++c) {
                const Point<T, D> center = staging.centers[c];
#pragma unroll
                for (int p = 0; p < P; ++p) visit(p, first + c, distance<Squared>(at[p], center));
            }
        }
    }
};

// One block's range of rows, within the rows of a launch. Its start is blockIdx.y.
struct Range {
    i64 begin, end;

    __device__ __forceinline__ Range(i64 n, i64 range_rows)
        : begin(blockIdx.x * range_rows), end(lesser(n, begin + range_rows)) {}

    __device__ __forceinline__ int rows_from(i64 first, int most) const { return int(lesser<i64>(most, end - first)); }
};

// Partial sums are (starts, n_ranges, width). A launch covers the ranges from `first_range` on.
__device__ __forceinline__ double* own_partial(double* partials, i64 first_range, i64 n_ranges, i64 width) {
    return partials + (blockIdx.y * n_ranges + first_range + blockIdx.x) * width;
}

// The values of backends.runs.Status.
enum Status { RUNNING, CONVERGED, OUT_OF_STEPS, STALLED };

__device__ __forceinline__ bool is_frozen(const i64* status) { return status && status[blockIdx.y] != RUNNING; }
