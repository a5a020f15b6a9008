// Adding up the ranges' partial sums, and the update-and-stop rule of backends/steps/runs.py.
// A whole block of TILE_THREADS threads calls each function.
#pragma once
#include "shapes.cuh"

// Sums WARP columns of (n_ranges, width) partial sums: a warp a slice of the ranges, then the slices.
__device__ __forceinline__ void add_ranges(const double* partials, i64 n_ranges, i64 width, i64 first, double* sums) {
    constexpr int SLICES = TILE_THREADS / WARP;
    __shared__ double of_slice[SLICES][WARP];
    const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP;
    const i64 column = first + lane;
    double sum = 0;
    if (column < width) {
#pragma unroll 8
        for (i64 range = slice; range < n_ranges; range += SLICES) sum += partials[range * width + column];
    }
    of_slice[slice][lane] = sum;
    __syncthreads();
    if (slice == 0 && column < width) {
        for (int other = 1; other < SLICES; ++other) sum += of_slice[other][lane];
        sums[column] = sum;
    }
    __syncthreads();
}

// Moves the clusters from `begin` to `end`, with `lanes` threads each, and returns their summed squared movement.
// A fuzzy step has summed `offsets` from the centres. Otherwise an empty cluster moves nothing, and gives -1.
template <typename T>
__device__ __forceinline__ double move_centers(const double* sums, i64 k, i64 d, i64 begin, i64 end, int lanes,
                                               bool unit_length, bool offsets, T* centers, T* path) {
    bool empty = false;
    if (!offsets)
        for (i64 cluster = threadIdx.x; cluster < k; cluster += TILE_THREADS) empty |= sums[cluster * (d + 1) + d] <= 0;
    if (__syncthreads_or(empty)) return -1;

    const int lane = threadIdx.x % lanes;
    double movement = 0;
    for (i64 first = begin; first < end; first += TILE_THREADS / lanes) {
        const i64 cluster = first + threadIdx.x / lanes, features = cluster < end ? d : 0, offset = cluster * d;
        const double* own = sums + lesser(cluster, k - 1) * (d + 1);
        const double weight = own[d];
        auto total = [&](i64 f) { return offsets ? fma(weight, double(centers[offset + f]), own[f]) : own[f]; };
        double divisor = weight;
        if (unit_length) {
            double squares = 0;
            for (i64 f = lane; f < features; f += lanes) squares = fma(total(f), total(f), squares);
            divisor = sqrt(warp_reduce(squares, Plus(), lanes));
        }
        for (i64 f = lane; f < features; f += lanes) {
            const T before = centers[offset + f], after = divisor > 0 ? T(total(f) / divisor) : before;
            const double change = double(after) - double(before);
            movement = fma(change, change, movement);
            centers[offset + f] = after;
            if (path) path[offset + f] = after;
        }
    }
    return block_reduce(movement, Plus());
}

// Counts the step of start blockIdx.y, whose centres have moved this much.
__device__ __forceinline__ void conclude(double movement, i64 max_iter, const double* thresholds, i64* status,
                                         i64* n_iter) {
    if (threadIdx.x) return;
    const i64 steps = n_iter[blockIdx.y] += !(movement < 0);
    status[blockIdx.y] = movement < 0 ? STALLED : movement <= thresholds[blockIdx.y] ? CONVERGED
                                      : steps >= max_iter ? OUT_OF_STEPS : RUNNING;
}
