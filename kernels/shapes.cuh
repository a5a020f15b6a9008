// How a block of TILE_THREADS threads meets the centres. backends/cuda/shapes.py chooses.
// SHAPE is the width of a Point for few features, or one of the two tiles.
#pragma once
#include "tiles.cuh"

// A thread has four columns, and as many rows as make up the tile.
template <typename T, int ROWS, int COLUMNS>
using SizedTile = Tile<T, ROWS * COLUMNS / 4 / TILE_THREADS, COLUMNS / 4>;

template <typename T, int SHAPE>
using TileOf = SizedTile<T, SHAPE == WIDE_TILE ? WIDE_TILE_BYTES / sizeof(T) : NARROW_TILE_ROWS,
                         SHAPE == WIDE_TILE ? WIDE_TILE_COLUMNS : NARROW_TILE_COLUMNS>;

// Few features: each thread keeps P rows in registers, and the centres are broadcast from shared memory.
template <typename T, int D, int HELD_BYTES = POINT_HELD_BYTES>
struct PointRows {
    static constexpr int BYTES = sizeof(Point<T, D>);
    static constexpr int P = POINT_ROWS * BYTES <= HELD_BYTES ? POINT_ROWS
                             : BYTES <= HELD_BYTES            ? HELD_BYTES / BYTES
                                                              : 1;
    static constexpr int ROWS = P * TILE_THREADS;
    static constexpr int CHUNK = POINT_STAGING_BYTES / BYTES;

    struct alignas(16) Staging {
        Point<T, D> centers[CHUNK];
    };

    Point<T, D> at[P];

    static __device__ __forceinline__ int row(int p) { return p * TILE_THREADS + threadIdx.x; }

    // Calls visit(p, centre, squared distance) with the centres in ascending order. Places past `count`
    // repeat the last row. `staged` says that an earlier call has met the same centres. With REPEATS, the last
    // centre may come again under the next few numbers, which saves the loop a test.
    template <bool REPEATS = false, typename Visit>
    __device__ __forceinline__ void sweep(Staging& staging, bool staged, const T* rows, int count, i64 d,
                                          const T* centers, int k, Visit visit) {
        constexpr int TURN = BYTES <= 16 ? 4 : 2;
        load(rows, count, int(d));
#pragma unroll 1
        for (int first = 0; first < k; first += CHUNK) {
            const int size = lesser(k - first, int(CHUNK));
            if (!staged || k > CHUNK) {
                __syncthreads();
#pragma unroll 1
                for (int c = threadIdx.x; c < (size + TURN - 1 & -TURN); c += TILE_THREADS)
                    staging.centers[c] = load_point<T, D>(centers, first + lesser(c, size - 1), d);
                __syncthreads();
            }
#pragma unroll 1
            for (int c = 0; c < size; c += TURN)
#pragma unroll
                for (int i = 0; i < TURN; ++i) {
                    if (!REPEATS && c + i >= size) break;
                    const Point<T, D> center = staging.centers[c + i];
#pragma unroll
                    for (int p = 0; p < P; ++p) visit(p, first + c + i, distance<Squared>(at[p], center));
                }
        }
    }

private:
    __device__ __forceinline__ void load(const T* rows, int count, int d) {
        if (holds_points<T, D>(rows, d)) {
#pragma unroll
            for (int p = 0; p < P; ++p)
                at[p] = reinterpret_cast<const Point<T, D>*>(rows)[unsigned(lesser(row(p), count - 1))];
            return;
        }
#pragma unroll
        for (int p = 0; p < P; ++p) {
            const T* source = rows + unsigned(lesser(row(p), count - 1) * d);
#pragma unroll
            for (int f = 0; f < D; ++f) at[p].at[f] = f == 0 || f < d ? source[f] : T(0);
        }
    }
};

// One block's range of rows, within the rows of a launch. Its start is blockIdx.y.
struct Range {
    i64 begin, end;

    __device__ __forceinline__ Range(i64 n, i64 range_rows, i64 number = blockIdx.x)
        : begin(number * range_rows), end(lesser(n, begin + range_rows)) {}

    __device__ __forceinline__ int rows_from(i64 first, int most) const { return int(lesser<i64>(most, end - first)); }
};

// In a stack of tables, `spans` holds the first row and the end of each start's own, and n is the most rows of any.
// Arrays with an entry for each start and row keep that pitch. Without a stack, every start sees all n rows.
__device__ __forceinline__ i64 table_begin(const i64* spans) { return spans ? spans[2 * blockIdx.y] : 0; }

__device__ __forceinline__ i64 table_rows(i64 n, const i64* spans) {
    return spans ? spans[2 * blockIdx.y + 1] - spans[2 * blockIdx.y] : n;
}

// Partial sums are (starts, n_ranges, width). A launch covers the ranges from `first_range` on.
__device__ __forceinline__ double* own_partial(double* partials, i64 first_range, i64 n_ranges, i64 width,
                                               i64 number = blockIdx.x) {
    return partials + (blockIdx.y * n_ranges + first_range + number) * width;
}

// The values of backends.steps.runs.Status.
enum Status { RUNNING, CONVERGED, OUT_OF_STEPS, STALLED };

__device__ __forceinline__ bool is_frozen(const i64* status) { return status && status[blockIdx.y] != RUNNING; }
