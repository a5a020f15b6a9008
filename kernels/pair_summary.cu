// All pairs of rows, reduced by cluster, for the silhouette, Dunn, CS and COP. No distance reaches memory.
//
// The rows are sorted by cluster. A block owns some rows and walks over all rows in tiles, so every thread
// meets the end of a cluster at the same step, and needs running values for one cluster only.
// A tile's share of a sum is taken in T, and the tiles are added in order in a LongSum.
// A launch covers the columns `from` to `to`, of which the first lies in `cluster`.
#include "tiles.cuh"

// Within 2 units in the last place, and a quarter of the instructions of the correctly rounded root.
__device__ __forceinline__ float add_root(float sum, float square) {
    return fmaf(square, rsqrtf(fmaxf(square, 1.17549435e-38f)), sum);
}

__device__ __forceinline__ double add_root(double sum, double square) { return sum + sqrt(square); }

// `per_row` is (3, n): own, other and reach. `least` is each cluster's enclosure and then the gap, as inverted
// bits, so that it starts as zeros and integer atomics give an order-free minimum. Without extremes it is null.
// Only sums are of roots. `carried` is (3, n), for a cluster that goes on in the next launch.
// LANES threads share each of a thread's ROWS rows, which lie `step` apart.
template <typename T, int ROWS, int LANES>
struct PairAccumulator {
    const i64* ends;
    T *per_row, *carried;
    u64* least;
    i64 n, first, step, cluster;

    i64 begin = cluster ? ends[cluster - 1] : 0, end = ends[cluster];
    LongSum<T> sum[ROWS];
    T other[ROWS], farthest[ROWS], nearest[ROWS], gap = infinity<T>();

    __device__ __forceinline__ void start(i64 from) {
        reset();
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            // Spare threads would read what another thread of this launch may have written.
            const bool resumes = from && first + i * step < n;
            other[i] = resumes ? per_row[n + row(i)] : infinity<T>();
            if (!resumes || from == begin) continue;
            if (writes(i)) sum[i].value = carried[row(i)];
            if (least) farthest[i] = carried[n + row(i)], nearest[i] = carried[2 * n + row(i)];
        }
    }

    // Threads past the end repeat the last row.
    __device__ __forceinline__ i64 row(int i) const { return lesser(first + i * step, n - 1); }

    __device__ __forceinline__ void meet(int i, T value) {
        farthest[i] = greater(farthest[i], value);
        nearest[i] = lesser(nearest[i], value);
    }

    // Ends the current cluster. The whole block calls it.
    __device__ __forceinline__ void close() {
        const T share = 1 / T(end - begin);
        T enclosure = infinity<T>();
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const bool own = row(i) >= begin && row(i) < end;
            const T total = warp_reduce(sum[i].value, Plus(), LANES);
            if (!own) other[i] = lesser(other[i], total * share);
            if (own && writes(i)) per_row[row(i)] = total;
            if (!least) continue;
            const T reach = warp_reduce(farthest[i], Greatest(), LANES);
            if (own && writes(i)) per_row[2 * n + row(i)] = reach;
            if (!own && first + i * step < n) enclosure = lesser(enclosure, reach);
            if (!own) gap = lesser(gap, nearest[i]);
        }
        if (least) lower(cluster, enclosure);
        reset();
        begin = end;
        ++cluster;
        if (begin < n) end = ends[cluster];
    }

    __device__ __forceinline__ void finish(i64 to, i64 n_clusters) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const T total = warp_reduce(sum[i].value, Plus(), LANES);
            const T reach = least ? warp_reduce(farthest[i], Greatest(), LANES) : T(0);
            const T close = least ? warp_reduce(nearest[i], Least(), LANES) : T(0);
            if (!writes(i)) continue;
            per_row[n + row(i)] = other[i];
            if (to < n) carried[row(i)] = total, carried[n + row(i)] = reach, carried[2 * n + row(i)] = close;
        }
        if (least) lower(n_clusters, gap);
    }

    __device__ __forceinline__ bool writes(int i) const { return threadIdx.x % LANES == 0 && first + i * step < n; }

    __device__ __forceinline__ void lower(i64 place, T value) const {
        value = warp_reduce(value, Least());
        if (threadIdx.x % WARP == 0) atomicMax(least + place, ~bits_of(value));
    }

    __device__ __forceinline__ void reset() {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            sum[i] = {};
            farthest[i] = 0;
            nearest[i] = infinity<T>();
        }
    }
};

constexpr int STAGED_POINTS = 256;

template <bool ROOT, bool EXTREMES, typename T, int ROWS, int D>
__device__ __forceinline__ void meet_points(PairAccumulator<T, ROWS, 1>& pairs, const Point<T, D> (&mine)[ROWS],
                                            const Point<T, D>* staged, int start, int stop) {
    T part[ROWS] = {};
#pragma unroll 4
    for (int at = start; at < stop; ++at) {
        const Point<T, D> theirs = staged[at];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const T square = distance<Squared>(mine[i], theirs);
            part[i] = ROOT ? add_root(part[i], square) : part[i] + square;
            if (EXTREMES) pairs.meet(i, square);
        }
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) pairs.sum[i] += part[i];
}

// Few features: each thread keeps up to four rows in registers, and all read one staged row at a time.
// A float pair at D = 2 is then 7 instructions, one of them on the special function unit.
template <typename T, int D, bool EXTREMES>
__global__ void __launch_bounds__(PAIR_THREADS, 3)
summarise_points(const T* __restrict__ rows, const i64* __restrict__ ends, i64 n, i64 d, i64 k, bool root,
                 T* per_row, T* carried, u64* least, i64 first_block, i64 from, i64 to, i64 cluster) {
    constexpr int ROWS = sizeof(Point<T, D>) <= PAIR_POINT_BYTES ? POINT_ROWS : POINT_ROWS / 2;
    __shared__ Point<T, D> staged[STAGED_POINTS];
    const i64 first = (first_block + blockIdx.x) * PAIR_THREADS * ROWS + threadIdx.x;
    PairAccumulator<T, ROWS, 1> pairs{
        ends, per_row, carried, EXTREMES ? least : nullptr, n, first, PAIR_THREADS, cluster};
    pairs.start(from);
    Point<T, D> mine[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) mine[i] = load_point<T, D>(rows, pairs.row(i), d);

    for (i64 left = from; left < to; left += STAGED_POINTS) {
        const int count = int(lesser<i64>(STAGED_POINTS, to - left));
        __syncthreads();
        stage_points(staged, rows, left, count, d);
        __syncthreads();
        for (int column = 0; column < count;) {
            const int stop = int(lesser<i64>(count, pairs.end - left));
            if (root) meet_points<true, EXTREMES>(pairs, mine, staged, column, stop);
            else meet_points<false, EXTREMES>(pairs, mine, staged, column, stop);
            column = stop;
            if (left + stop == pairs.end) pairs.close();
        }
    }
    pairs.finish(to, k);
}

// Many features: half a warp shares some rows. Each of its threads gathers its own columns of every tile,
// and they combine only where a cluster ends. On sm_120, asking for two blocks spills float, and asking for
// nothing (0) spills double.
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 0 : 1)
summarise_tiles(const T* __restrict__ rows, const i64* __restrict__ ends, i64 n, i64 d, i64 k, bool root,
                T* per_row, T* carried, u64* least, i64 first_block, i64 from, i64 to, i64 cluster) {
    constexpr int ROWS = WIDE_TILE_BYTES / sizeof(T) * TILE_LANES / TILE_THREADS;
    typedef Tile<T, ROWS> Distances;
    __shared__ typename Distances::Staging staging;
    const i64 top = (first_block + blockIdx.x) * Distances::ROWS;
    PairAccumulator<T, ROWS, TILE_LANES> pairs{ends, per_row, carried, least, n, top + Distances::row(0), 1, cluster};
    pairs.start(from);

    for (i64 left = from; left < to; left += Distances::COLUMNS) {
        Distances tile;
        tile.template compute<Metric>(staging, rows + top * d, n - top, rows + left * d, n - left, d);
        const int count = int(lesser<i64>(Distances::COLUMNS, to - left));
        for (int column = 0; column < count;) {
            const int stop = int(lesser<i64>(count, pairs.end - left));
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                T part = 0;
#pragma unroll
                for (int j = 0; j < Distances::C; ++j) {
                    if (tile.column(j) < column || tile.column(j) >= stop) continue;
                    part = root ? add_root(part, tile.at[i][j]) : part + tile.at[i][j];
                    pairs.meet(i, tile.at[i][j]);
                }
                pairs.sum[i] += part;
            }
            column = stop;
            if (left + stop == pairs.end) pairs.close();
        }
    }
    pairs.finish(to, k);
}
