// Choosing rows: greedy k-means++ with no word from the host, and samples by cost.
#include "phases.cuh"
#include "shapes.cuh"

constexpr int SEED_ROWS = TileOf<float, NARROW_TILE>::ROWS;

// A block takes one tile of rows. For each trial, it writes the rows' squared distances to the nearest chosen
// row if that trial were taken, (trials, n), and their weighted sums, (trials, tiles).
// Before the first choice, at step -1, every row counts as being at distance 1. `rows` begin at `first_row` of the n.
template <typename T>
__device__ __forceinline__ void try_candidates(i64 number, const T* rows, i64 first_row, const double* weights, i64 n,
                                               i64 d, i64 step, i64 trials, const T* candidates, const i64* winners,
                                               T* squares, double* sums) {
    typedef TileOf<T, NARROW_TILE> Shape;
    __shared__ typename Shape::Staging staging;
    __shared__ double of_warp[TILE_THREADS / WARP][Shape::COLUMNS];
    const Range range(n - first_row, SEED_ROWS, number);
    const i64 count = range.end - range.begin, tried = step > 0 ? trials : 1;
    const i64 offset = first_row + range.begin, tiles = (n + SEED_ROWS - 1) / SEED_ROWS;
    squares += offset;
    T before[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        before[i] = step > 0 && Shape::row(i) < count ? squares[*winners * n + Shape::row(i)] : infinity<T>();

    for (i64 first = 0; first < tried; first += Shape::COLUMNS) {
        Shape tile;
        if (step >= 0)  // its barriers also put every read above before the writes below
            tile.template compute<Squared>(staging, rows + range.begin * d, count,
                                           candidates + first * d, tried - first, d);
        double sum[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (Shape::row(i) >= count) break;
            const double weight = weights ? weights[offset + Shape::row(i)] : 1.0;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                if (first + Shape::column(j) >= tried) break;
                const T after = step >= 0 ? fmin(before[i], tile.at[i][j]) : T(1);
                squares[(first + Shape::column(j)) * n + Shape::row(i)] = after;
                sum[j] = fma(weight, widened(after), sum[j]);
            }
        }
        Shape::reduce_columns(of_warp, sum, Plus());
        if (threadIdx.x < Shape::COLUMNS && first + threadIdx.x < tried)
            sums[(first + threadIdx.x) * tiles + offset / SEED_ROWS] =
                Shape::column_total(of_warp, threadIdx.x, Plus());
    }
}

// The warp finds the first of `count` costs at which their running sum exceeds `target`, and takes the sum of
// the earlier ones off it. If rounding lets none exceed it, the last positive cost is taken; if there is none, 0.
template <typename Cost>
__device__ __forceinline__ i64 locate(Cost cost_of, i64 count, double& target) {
    const int lane = threadIdx.x % WARP;
    i64 last = 0;
    for (i64 first = 0; first < count; first += WARP) {
        const double cost = first + lane < count ? cost_of(first + lane) : 0.0;
        double running = cost;
        for (int step = 1; step < WARP; step *= 2) {
            const double earlier = __shfl_up_sync(ALL_LANES, running, step);
            if (lane >= step) running += earlier;
        }
        const unsigned positive = __ballot_sync(ALL_LANES, cost > 0);
        const unsigned beyond = __ballot_sync(ALL_LANES, running > target) & positive;
        if (beyond) {
            target -= __shfl_sync(ALL_LANES, running - cost, __ffs(beyond) - 1);
            return first + __ffs(beyond) - 1;
        }
        if (positive) last = first + WARP - 1 - __clz(positive);
        target -= __shfl_sync(ALL_LANES, running, WARP - 1);
    }
    target = infinity<double>();
    return last;
}

// A block, with a warp a trial, takes the best trial of `step` and draws those of the next step.
// Without resident `rows`, the host fetches the candidates at `positions`.
template <typename T>
__device__ __forceinline__ void choose_candidate(const T* rows, const double* weights, i64 n, i64 d, i64 step,
                                                 i64 trials, T* candidates, i64* winners, const T* squares,
                                                 const double* sums, const double* draws, i64 k, i64* positions,
                                                 i64* chosen) {
    double* totals = dynamic_shared<double>();
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const i64 tiles = (n + SEED_ROWS - 1) / SEED_ROWS, tried = step > 0 ? trials : 1;
    for (i64 trial = warp; trial < tried; trial += warps) {
        double total = 0;
#pragma unroll 4
        for (i64 tile = lane; tile < tiles; tile += WARP) total += sums[trial * tiles + tile];
        total = warp_reduce(total, Plus());
        if (lane == 0) totals[trial] = total;
    }
    __syncthreads();
    i64 winner = 0;
    for (i64 trial = 1; trial < tried; ++trial)
        if (totals[trial] < totals[winner]) winner = trial;
    if (threadIdx.x == 0 && step >= 0) {
        *winners = winner;
        chosen[step] = positions[winner];
    }
    if (step + 1 == k) return;
    __syncthreads();

    squares += winner * n;
    for (i64 trial = warp; trial < (step >= 0 ? trials : 1); trial += warps) {
        double target = draws[(step + 1) * trials + trial] * totals[winner];
        const i64 first = SEED_ROWS * locate([&](i64 tile) { return sums[winner * tiles + tile]; }, tiles, target);
        auto cost_of = [&](i64 row) { return (weights ? weights[first + row] : 1.0) * squares[first + row]; };
        const i64 row = first + locate(cost_of, lesser<i64>(SEED_ROWS, n - first), target);
        if (lane == 0) positions[trial] = row;
        for (i64 f = lane; rows && f < d; f += WARP) candidates[trial * d + f] = rows[row * d + f];
    }
}

// Phase 2 (step + 1) tries the candidates of a step, and the next phase chooses. The grid's y is the start.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 1)
seed_plus_plus(int* counters, int begin, int end, const T* rows, const i64* spans, i64 first_row, const double* weights,
               i64 n, i64 d, i64 trials, T* candidates, i64* winners, T* squares, double* sums, const double* draws,
               i64 k, i64* positions, i64* chosen) {
    const i64 start = blockIdx.y;
    candidates += start * trials * d, positions += start * trials, draws += start * k * trials, chosen += start * k;
    squares += start * trials * n, sums += start * trials * ((n + SEED_ROWS - 1) / SEED_ROWS), winners += start;
    if (spans) rows += table_begin(spans) * d, n = table_rows(n, spans);
    const auto tasks = [&](int phase) { return phase % 2 ? 1 : int((n + SEED_ROWS - 1) / SEED_ROWS); };
    run_phases(counters ? counters + 2 * blockIdx.y : counters, begin, end, tasks, [&](int phase, int task) {
        const int step = phase / 2 - 1;
        if (phase % 2)
            choose_candidate(rows, weights, n, d, step, trials, candidates, winners, squares, sums, draws, k, positions,
                             chosen);
        else try_candidates(task, rows, first_row, weights, n, d, step, trials, candidates, winners, squares, sums);
        return true;
    });
}

// The greatest of each TILE_THREADS rows' costs from assign_rows, or -1 if all their weights are 0.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
greatest_costs(const T* __restrict__ costs, const double* __restrict__ weights, i64 n, T* __restrict__ out) {
    const i64 row = global_thread();
    const T cost = block_reduce(row < n && (!weights || weights[row] > 0) ? costs[row] : T(-1), Greatest());
    if (threadIdx.x == 0) out[blockIdx.x] = cost;
}

// SplitMix64's uniform number for a row number.
__device__ __forceinline__ double row_uniform(u64 seed, i64 row) {
    u64 bits = seed + u64(row + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return double((bits ^ bits >> 31) >> 11) * (1.0 / 9007199254740992.0);
}

// A thread a row. Appends (row number, weight over chance) to `drawn` in any order; the host sorts them.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
draw_rows(const T* __restrict__ costs, const double* __restrict__ weights, i64 n, const int* __restrict__ labels,
          double slope, const double* __restrict__ floors, u64 seed, i64 first_row, u64* count, double* drawn) {
    const i64 row = global_thread();
    if (row >= n) return;
    const double weight = weights ? weights[row] : 1.0;
    const double chance = weight * (slope * costs[row] + floors[labels[row]]);
    if (!(row_uniform(seed, first_row + row) < chance)) return;
    const u64 place = atomicAdd(count, 1ull);
    drawn[2 * place] = double(first_row + row);
    drawn[2 * place + 1] = weight / fmin(chance, 1.0);
}
