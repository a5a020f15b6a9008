// DBCV's passes over rows that are sorted by cluster; backends/steps/reachability.py defines them.
// `labels` holds each row's cluster, and cluster j lies from bounds[j] to bounds[j + 1].
// A sweep takes the columns `from` to `to` of those that a block meets, and goes on from what `out` holds.
#include "shapes.cuh"

template <typename T>
using Pairs = Tile<T, 4>;

static_assert(Pairs<float>::ROWS == REACH_ROWS, "the host launches a block for each REACH_ROWS rows");

// The least positive distance so far, and the sum of (least / distance)^power, which cannot overflow.
template <typename T, typename Sum>
struct Closeness {
    T least = infinity<T>();
    Sum sum = 0;

    // Takes in `weight` distances of this size.
    __device__ __forceinline__ void add(T distance, Sum weight, T power) {
        if (!(distance > 0 && distance < infinity<T>())) return;
        const T ratio = lesser(distance, least) / greater(distance, least);
        const Sum share = ratio > 0 ? exp2(power * log2(ratio)) : T(0);
        sum = distance < least ? fma(sum, share, weight) : fma(weight, share, sum);
        least = lesser(least, distance);
    }
};

// A block takes a tile of rows, and sweeps the clusters that they belong to. `out` is (2, n).
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, 1)
inner_closeness(const T* __restrict__ rows, const int* __restrict__ labels, const i64* __restrict__ bounds, i64 n,
                i64 d, double power, double* out, i64 first_block, i64 from, i64 to) {
    __shared__ typename Pairs<T>::Staging staging;
    constexpr int RUN = 32 * Pairs<T>::COLUMNS;  // is summed in T, as gaming cards add doubles slowly
    const i64 top = (first_block + blockIdx.x) * REACH_ROWS, begin = bounds[labels[top]];
    const i64 end = lesser(begin + to, bounds[labels[lesser(top + REACH_ROWS, n) - 1] + 1]);
    const T exponent = power;
    Closeness<T, double> found[4];
    Closeness<T, T> recent[4];
    for (i64 start = begin + from; start < end; start += Pairs<T>::COLUMNS) {
        Pairs<T> tile;
        tile.template compute<Metric>(staging, rows + top * d, n - top, rows + start * d, end - start, d);
#pragma unroll
        for (int j = 0; j < Pairs<T>::C; ++j) {
            const i64 column = start + Pairs<T>::column(j);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (column < end && labels[column] == labels[lesser(top + Pairs<T>::row(i), n - 1)])
                    recent[i].add(tile.at[i][j], T(1), exponent);
        }
        if ((start + Pairs<T>::COLUMNS - begin) % RUN && start + Pairs<T>::COLUMNS < end) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) found[i].add(recent[i].least, recent[i].sum, exponent), recent[i] = {};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        for (int step = TILE_LANES / 2; step > 0; step /= 2) {
            const T least = __shfl_xor_sync(ALL_LANES, found[i].least, step);
            const double sum = __shfl_xor_sync(ALL_LANES, found[i].sum, step);
            found[i].add(least, sum, exponent);
        }
        const i64 row = top + Pairs<T>::row(i);
        if (threadIdx.x % TILE_LANES || row >= n) continue;
        if (from) found[i].add(T(out[row]), out[n + row], exponent);
        out[row] = found[i].least, out[n + row] = found[i].sum;
    }
}

// The same tile of rows sweeps all rows, and heeds those of other clusters.
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, 1)
outer_reach(const T* __restrict__ rows, const int* __restrict__ labels, const T* __restrict__ core, i64 n, i64 d,
            double* out, i64 first_block, i64 from, i64 to) {
    __shared__ typename Pairs<T>::Staging staging;
    const i64 top = (first_block + blockIdx.x) * REACH_ROWS;
    T least[4];
    int own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) least[i] = infinity<T>(), own[i] = labels[lesser(top + Pairs<T>::row(i), n - 1)];
    for (i64 start = from; start < to; start += Pairs<T>::COLUMNS) {
        Pairs<T> tile;
        tile.template compute<Metric>(staging, rows + top * d, n - top, rows + start * d, n - start, d);
#pragma unroll
        for (int j = 0; j < Pairs<T>::C; ++j) {
            const i64 column = lesser(start + Pairs<T>::column(j), n - 1);  // as the tile repeats the last row
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (labels[column] != own[i]) least[i] = lesser(least[i], greater(tile.at[i][j], core[column]));
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const T reach = warp_reduce(least[i], Least(), TILE_LANES);
        const i64 row = top + Pairs<T>::row(i);
        if (threadIdx.x % TILE_LANES == 0 && row < n) out[row] = from ? lesser<double>(out[row], reach) : reach;
    }
}

// Prim's algorithm takes one step in every unfinished cluster in two launches. Entry bounds[j] + step of
// `lightest` and `chosen` describes cluster j's row of that step. Both start as zeros and hold inverted
// bits, so that integer atomics give minima whatever their order.

// Raises an entry that is the same for neighbouring rows. The whole warp calls it; a key of 0 changes nothing.
__device__ __forceinline__ void raise_entry(u64* entries, i64 at, u64 key) {
    const i64 first = __shfl_sync(ALL_LANES, at, 0);
    if (__all_sync(ALL_LANES, at == first)) {
        key = warp_reduce(key, Greatest());
        if (threadIdx.x % WARP) return;
    }
    if (key) atomicMax(entries + at, key);
}

// `lanes` threads offer a row its edge to the row that joined at `step`. Clusters from row `top` on have more
// than step + 1 rows.
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, 4)
offer_edges(const T* __restrict__ rows, const int* __restrict__ labels, const i64* __restrict__ bounds,
            const T* __restrict__ core, i64 n, i64 d, i64 top, i64 step, int lanes, const u64* __restrict__ chosen,
            u64* lightest, T* weight, i64* parent, bool* joined) {
    const i64 row = lesser(top + global_thread() / lanes, n - 1);  // spare threads still take part in the shuffles
    const i64 entry = bounds[labels[row]] + step, newest = i64(~chosen[entry]);
    T distance = 0;
    for (i64 f = threadIdx.x % lanes; f < d; f += lanes)
        distance = Metric::add(distance, rows[row * d + f], rows[newest * d + f]);
    distance = warp_reduce(distance, Plus(), lanes);
    u64 key = 0;
    if (global_thread() == (row - top) * lanes) {
        if (row == newest) joined[row] = true;
        if (!joined[row]) {
            const T reach = greater(greater(distance, core[newest]), core[row]);
            if (reach < weight[row] || (reach == weight[row] && newest < parent[row]))
                weight[row] = reach, parent[row] = newest;
            key = ~bits_of(weight[row]);
        }
    }
    raise_entry(lightest, entry + 1, key);
}

// A thread a row. Of the rows with the lightest edge, the first joins at step + 1.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
choose_rows(const int* __restrict__ labels, const i64* __restrict__ bounds, i64 n, i64 top, i64 step, u64* chosen,
            const u64* __restrict__ lightest, const T* __restrict__ weight, const bool* __restrict__ joined) {
    const i64 row = lesser(top + global_thread(), n - 1), entry = bounds[labels[row]] + step + 1;
    raise_entry(chosen, entry, !joined[row] && ~bits_of(weight[row]) == lightest[entry] ? ~u64(row) : 0);
}
