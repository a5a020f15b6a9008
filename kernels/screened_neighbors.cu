// Nearest neighbours by the tensor-core screen, with the result that search_tiles gives.
//
// collect_candidates meets ever more of the rows, in a scattered order. After each round, prune_candidates tightens
// every query's cutoff. At the end the few that are left are measured directly. A warp takes a query.
#include "screen_bounds.cuh"
#include "tiles.cuh"

// Sets the cutoff from the `wanted`-th least estimate, and drops what lies above it. A list that has overflowed is
// given up.
__global__ void __launch_bounds__(TILE_THREADS)
prune_candidates(const float* __restrict__ query_squares, const float* __restrict__ errors, int n_slots,
                 const int* __restrict__ extremes, int depth, int wanted, int width, int* found, int* numbers,
                 float* scores, float* cutoffs) {
    __shared__ int all_keys[TILE_THREADS / WARP][MOST_CANDIDATES];
    const int slot = global_thread() / WARP, lane = threadIdx.x % WARP;
    if (slot >= n_slots) return;
    const int count = found[slot];
    if (count > width && lane == 0) cutoffs[slot] = -infinity<float>();
    if (count > width || count < wanted) return;
    int* keys = all_keys[threadIdx.x / WARP];
    numbers += i64(slot) * width, scores += i64(slot) * width;
    const QueryBounds bounds(query_squares[slot], errors[slot], extremes, depth);
    for (int at = lane; at < count; at += WARP) keys[at] = __float_as_int(scores[at] + bounds.square);

    // Finds the key's leading bits one by one, and rounds the rest up. Estimates below 0 count as 0.
    constexpr int ROUGH_BITS = 8;
    int key = 0;
    for (int bit = 30; bit >= ROUGH_BITS; --bit) {
        int below = 0;
        for (int at = lane; at - lane < count; at += WARP)
            below += __popc(__ballot_sync(ALL_LANES, at < count && keys[at] < (key | 1 << bit)));
        if (below < wanted) key |= 1 << bit;
    }
    const float cutoff = bounds.cutoff(__int_as_float(key + (1 << ROUGH_BITS)));

    int kept = 0;
    for (int at = lane; at - lane < count; at += WARP) {
        const bool keeps = at < count && __int_as_float(keys[at]) <= cutoff;
        const int number = keeps ? numbers[at] : 0;
        const float score = keeps ? scores[at] : 0;
        __syncwarp();
        const unsigned votes = __ballot_sync(ALL_LANES, keeps);
        const int place = kept + __popc(votes & ((1u << lane) - 1));
        if (keeps) numbers[place] = number, scores[place] = score;
        kept += __popc(votes);
    }
    if (lane == 0) found[slot] = kept, cutoffs[slot] = cutoff;
}

// Writes each query's `count` nearest, by distance and then by row number. The candidate at a place is row
// `place * stride % n`. If the queries are the rows (`own`), slot 0 is at `first_place` of that order, and
// otherwise it is that query. Those whose lists overflowed are appended to `left_over`.
template <typename T>
__global__ void __launch_bounds__(SCREEN_ROWS, 4)
recheck_neighbors(const T* __restrict__ queries, const T* __restrict__ rows, i64 n, int d, i64 stride, bool own,
                  i64 first_place, int n_slots, int width, const int* __restrict__ found,
                  const int* __restrict__ numbers, i64 count, bool root, double unit, T* __restrict__ distances,
                  int* __restrict__ indices, i64* __restrict__ left_over, int* n_left_over) {
    __shared__ T all_values[SCREEN_ROWS / WARP][MOST_CANDIDATES];
    __shared__ int all_names[SCREEN_ROWS / WARP][MOST_CANDIDATES];
    const int slot = global_thread() / WARP, lane = threadIdx.x % WARP;
    if (slot >= n_slots) return;
    const i64 query = own ? (first_place + slot) * stride % n : first_place + slot;
    const int size = found[slot];
    if (size > width) {
        if (lane == 0) left_over[atomicAdd(n_left_over, 1)] = query;
        return;
    }
    T* values = all_values[threadIdx.x / WARP];
    int* names = all_names[threadIdx.x / WARP];
    for (int at = lane; at < size; at += WARP) {
        const i64 row = numbers[i64(slot) * width + at] * stride % n;
        names[at] = int(row);
        values[at] = own && row == query ? infinity<T>() : squared_distance(queries + query * d, rows + row * d, d);
    }
    __syncwarp();
    for (int at = lane; at < size; at += WARP) {
        const T value = values[at];
        int rank = 0;
        for (int other = 0; other < size; ++other)
            rank += values[other] < value || (values[other] == value && names[other] < names[at]);
        if (rank >= count) continue;
        distances[query * count + rank] = T((root ? sqrt(value) : value) * unit);
        indices[query * count + rank] = names[at];
    }
}

// Puts the direct search's results for the `left_over` queries in their rows. They have one neighbour too many if
// the queries are the rows (`own`), which is the query itself or else the last. A thread takes a query.
template <typename T>
__global__ void place_neighbors(const i64* __restrict__ left_over, i64 n_left_over, bool own, i64 count,
                                const T* __restrict__ values, const int* __restrict__ numbers,
                                T* __restrict__ distances, int* __restrict__ indices) {
    if (global_thread() >= n_left_over) return;
    const i64 query = left_over[global_thread()];
    i64 source = global_thread() * (count + own);
    for (i64 target = query * count; target < (query + 1) * count; ++target, ++source) {
        source += own && numbers[source] == query;
        distances[target] = values[source], indices[target] = numbers[source];
    }
}
