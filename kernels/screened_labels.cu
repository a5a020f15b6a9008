// Nearest centres by the tensor-core screen, with the labels that assign_rows gives.
//
// select_rows drops the rows whose bounds keep their label. screen_nearest labels the others where one centre is
// clearly nearest. For the close calls, collect_candidates lists the centres that may be, and recheck_labels
// measures those directly. A row with too many goes through assign_spans, which is the direct search.
#include "assigner.cuh"
#include "screen_bounds.cuh"
#include "screen_tile.cuh"

// Marks the sums that a new label outdates, for sum_by_warps.
struct Labels {
    int *labels, *changed;
    i64 first_row, range_rows;
    int k, stamp;

    __device__ __forceinline__ void set(int row, int label) const {
        if (changed && labels[row] != label) {
            int* of_range = changed + (first_row + row) / range_rows * k;
            atomicMax(of_range + labels[row], stamp), atomicMax(of_range + label, stamp);
        }
        labels[row] = label;
    }
};

// Bounds how far each centre has moved since `before`, which it then replaces. A warp takes a centre.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
measure_drifts(const T* __restrict__ centers, T* __restrict__ before, int k, int d, double scale, int depth,
               const i64* status, float* __restrict__ drifts, int* greatest) {
    const i64 center = global_thread() / WARP;
    if (is_frozen(status) || center >= k) return;
    float sum = 0;
    for (i64 at = center * d + threadIdx.x % WARP; at < (center + 1) * d; at += WARP) {
        const float change = float((centers[at] - before[at]) * T(scale));
        sum = fma(change, change, sum);
        before[at] = centers[at];
    }
    const float drift = sqrt(warp_reduce(sum, Plus())) * (1 + screen_rounding(depth)) + 0x1p-40f;
    if (threadIdx.x % WARP == 0) drifts[center] = drift, atomicMax(greatest, __float_as_int(drift));
}

// Hamerly's test. A row has an `upper` bound on the distance to its centre, and a `lower` one for all others.
// Loosens both by the drifts, and lists the rows where they meet, in any order. A thread takes a row.
__global__ void __launch_bounds__(TILE_THREADS)
select_rows(const int* __restrict__ labels, float* __restrict__ upper, float* __restrict__ lower, int n, int depth,
            const float* __restrict__ drifts, const int* __restrict__ greatest, const i64* status,
            int* __restrict__ active, int* n_active) {
    __shared__ int count, first;
    if (is_frozen(status)) return;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    const int row = global_thread();
    int place = -1;
    if (row < n) {
        const float most = upper[row] = (upper[row] + drifts[labels[row]]) * (1 + 0x1p-22f);
        const float least = lower[row] = (lower[row] - __int_as_float(*greatest)) * (1 - 0x1p-22f);
        if (!(reach(most, depth) < least)) place = atomicAdd(&count, 1);
    }
    __syncthreads();
    if (threadIdx.x == 0) first = atomicAdd(n_active, count);
    __syncthreads();
    if (place >= 0) active[first + place] = row;
}

// The two least estimates, as integers that sort alike; those below 0 are all too near 0 to tell apart.
struct TwoLeast {
    int best, second, center;

    __device__ __forceinline__ void see(int key) { second = min(second, max(best, key)), best = min(best, key); }

    __device__ __forceinline__ void merge(const TwoLeast& other) {
        if (other.best < best) center = other.center;
        see(other.best);
        second = min(second, other.second);
    }
};

// Takes the `*n_active` rows in `active` or, without that list, all n. Close calls are appended to `close`.
__global__ void __launch_bounds__(SCREEN_ROWS, 2)
screen_nearest(const unsigned* queries, const float* __restrict__ query_squares, const float* __restrict__ errors,
               const int* __restrict__ active, const int* __restrict__ n_active, int n, const unsigned* candidates,
               const float* __restrict__ candidate_squares, const int* __restrict__ extremes, int k, int depth,
               int* labels, int* changed, i64 first_row, i64 range_rows, int stamp, float* __restrict__ upper,
               float* __restrict__ lower, int* __restrict__ close, int* n_close, float* __restrict__ cutoffs,
               int* __restrict__ found) {
    constexpr int ROWS = ScreenTile::ROWS, COLUMNS = ScreenTile::COLUMNS;
    __shared__ float own_squares[SCREEN_ROWS];
    const int leading = ~0u * COLUMNS << depth % SCREEN_DEPTH;  // as a constant, it would cost an instruction a pair
    if (active) n = *n_active;
    for (int top = blockIdx.x * SCREEN_ROWS; top < n; top += gridDim.x * SCREEN_ROWS) {
        const auto query_of = [&](int place) {
            const int slot = lesser(top + place, n - 1);
            return active ? active[slot] : slot;
        };
        own_squares[threadIdx.x] = query_squares[query_of(threadIdx.x)];
        TwoLeast least[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) least[i] = {__float_as_int(ABSENT), __float_as_int(ABSENT), 0};
        ScreenTile tile;
        tile.sweep(queries, query_of, candidates, candidate_squares, 0, k, depth, [&](int first) {
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                const float square = own_squares[ScreenTile::row(i)];
                const int before = least[i].best;
                // The last four bits say which of this thread's columns it is.
#pragma unroll
                for (int j = 0; j < COLUMNS; ++j) least[i].see(__float_as_int(tile.score(i, j) + square) & leading | j);
                if (least[i].best != before) least[i].center = first;
            }
        });

        // Eight threads have met each row's centres. A padded pitch keeps the reads in different banks.
        constexpr int SHARES = SCREEN_ROWS / COLUMNS, PITCH = SHARES + 1;
        TwoLeast* shares = dynamic_shared<TwoLeast>();
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            least[i].center += ScreenTile::column(least[i].best & (COLUMNS - 1));
            shares[ScreenTile::row(i) * PITCH + ScreenTile::side() * 4 + threadIdx.x % 4] = least[i];
        }
        __syncthreads();
        TwoLeast all = shares[threadIdx.x * PITCH];
#pragma unroll
        for (int share = 1; share < SHARES; ++share) all.merge(shares[threadIdx.x * PITCH + share]);
        __syncthreads();
        if (top + threadIdx.x >= n) continue;

        const int row = query_of(threadIdx.x);
        const QueryBounds bounds(own_squares[threadIdx.x], errors[row], extremes, depth);
        const float best = __int_as_float(all.best), second = __int_as_float(all.second), cutoff = bounds.cutoff(best);
        const bool clear = second > cutoff;
        if (upper) upper[row] = bounds.upper(best), lower[row] = clear ? bounds.lower(second) : 0;
        if (clear) {
            Labels{labels, changed, first_row, range_rows, k, stamp}.set(row, all.center);
        } else {
            const int slot = atomicAdd(n_close, 1);
            close[slot] = row, cutoffs[slot] = cutoff, found[slot] = 0;
        }
    }
}

// For the slots that overflowed, lists the nearest of each `span` centres instead. A task is a tile of those slots
// and a span, and a launch takes the tasks from `begin` to `end`.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
assign_spans(const T* __restrict__ rows, int d, const T* __restrict__ centers, int k, int span, int begin, int end,
             const int* __restrict__ close, const int* __restrict__ overflowed, const int* __restrict__ n_overflowed,
             int width, int* __restrict__ numbers) {
    typedef Assigner<T, WIDE_TILE> Shape;
    __shared__ typename Shape::Staging staging;
    __shared__ int picks[Shape::ROWS];
    const int spans = (k + span - 1) / span;
    for (int task = begin + blockIdx.x; task < end; task += gridDim.x) {
        const int top = task / spans * Shape::ROWS, count = lesser(int(Shape::ROWS), *n_overflowed - top);
        if (count <= 0) return;
        __syncthreads();
        if (threadIdx.x < count) picks[threadIdx.x] = close[overflowed[top + threadIdx.x]];
        __syncthreads();
        const int part = task % spans, first = part * span;
        Shape shape;
        shape.run(staging, false, rows, count, d, centers + i64(first) * d, lesser(span, k - first),
                  [&](int place, const Closest<T>& closest) {
                      if (place < count) numbers[i64(overflowed[top + place]) * width + part] = first + closest.label;
                  }, Picked{picks});
    }
}

// Four lanes share a slot's candidates.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2)
recheck_labels(const T* __restrict__ rows, int d, const T* __restrict__ centers, int k, int span,
               const int* __restrict__ close, const int* __restrict__ n_close, const int* __restrict__ found, int width,
               const int* __restrict__ numbers, int* labels, int* changed, i64 first_row, i64 range_rows, int stamp) {
    constexpr int LANES = 4, SLOTS = TILE_THREADS / LANES;
    for (int top = blockIdx.x * SLOTS; top < *n_close; top += gridDim.x * SLOTS) {
        const int slot = top + threadIdx.x / LANES;
        const int count = slot >= *n_close ? 0 : found[slot] > width ? (k + span - 1) / span : found[slot];
        Closest<T> closest;
        for (int at = threadIdx.x % LANES; at < count; at += LANES) {
            const int center = numbers[i64(slot) * width + at];
            closest.merge(center, squared_distance(rows + i64(close[slot]) * d, centers + i64(center) * d, d));
        }
#pragma unroll
        for (int step = LANES / 2; step > 0; step /= 2) closest.merge_lane(step);
        if (slot < *n_close && threadIdx.x % LANES == 0)
            Labels{labels, changed, first_row, range_rows, k, stamp}.set(close[slot], closest.label);
    }
}

// Each row's squared distance to its own centre. A thread takes a row.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2)
measure_costs(const T* __restrict__ rows, i64 n, int d, const T* __restrict__ centers, const int* __restrict__ labels,
              T* __restrict__ costs) {
    const i64 row = global_thread();
    if (row < n) costs[row] = squared_distance(rows + row * d, centers + i64(labels[row]) * d, d);
}
