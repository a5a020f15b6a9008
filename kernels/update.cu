// Adding up the ranges' partial sums, and the update-and-stop rule of backends/steps/runs.py.
#include "shapes.cuh"

// The block sums WARP columns of (n_ranges, width) partial sums: a warp a slice of the ranges, then the slices.
__device__ __forceinline__ void add_ranges(const double* partials, i64 n_ranges, i64 width, i64 first, double* sums) {
    __shared__ double of_slice[WARP][WARP];
    const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP, slices = blockDim.x / WARP;
    const i64 column = first + lane;
    double sum = 0;
    if (column < width) {
#pragma unroll 8
        for (i64 range = slice; range < n_ranges; range += slices) sum += partials[range * width + column];
    }
    of_slice[slice][lane] = sum;
    __syncthreads();
    if (slice == 0 && column < width) {
        for (int other = 1; other < slices; ++other) sum += of_slice[other][lane];
        sums[column] = sum;
    }
    __syncthreads();
}

__global__ void __launch_bounds__(TILE_THREADS)
combine_ranges(const double* partials, i64 n_ranges, i64 width, const i64* status, double* sums) {
    if (is_frozen(status)) return;
    add_ranges(partials + blockIdx.y * n_ranges * width, n_ranges, width, i64(blockIdx.x) * WARP,
               sums + blockIdx.y * width);
}

// A block a start, and `lanes` threads a cluster. If there are `partials`, they are few and are added here.
// A fuzzy step, told by its `objective`, has summed differences from the centres, and J after them.
template <typename T>
__global__ void __launch_bounds__(1024)
update_centers(const double* partials, i64 n_ranges, double* all_sums, i64 k, i64 d, i64 lanes, bool unit_length,
               i64 max_iter, double threshold, i64* status, i64* n_iter, T* batch, T* path, double* objective) {
    if (is_frozen(status)) return;
    const i64 start = blockIdx.y, width = k * (d + 1) + (objective != nullptr);
    double* sums = all_sums + start * width;
    if (partials)
        for (i64 first = 0; first < width; first += WARP)
            add_ranges(partials + start * n_ranges * width, n_ranges, width, first, sums);

    bool empty = false;
    if (!objective)
        for (i64 cluster = threadIdx.x; cluster < k; cluster += blockDim.x) empty |= sums[cluster * (d + 1) + d] <= 0;
    if (__syncthreads_or(empty)) {
        if (threadIdx.x == 0) status[start] = STALLED;
        return;
    }

    const int lane = threadIdx.x % int(lanes);
    double movement = 0;
    for (i64 first = 0; first < k; first += blockDim.x / int(lanes)) {
        const i64 cluster = first + threadIdx.x / int(lanes), features = cluster < k ? d : 0;
        const double* own = sums + lesser(cluster, k - 1) * (d + 1);
        const i64 offset = (start * k + cluster) * d;
        const double weight = own[d];
        auto total = [&](i64 f) { return objective ? fma(weight, double(batch[offset + f]), own[f]) : own[f]; };
        double divisor = weight;
        if (unit_length) {
            double squares = 0;
            for (i64 f = lane; f < features; f += lanes) squares = fma(total(f), total(f), squares);
            divisor = sqrt(warp_reduce(squares, Plus(), int(lanes)));
        }
        for (i64 f = lane; f < features; f += lanes) {
            const T before = batch[offset + f], after = divisor > 0 ? T(total(f) / divisor) : before;
            const double change = double(after) - double(before);
            movement = fma(change, change, movement);
            batch[offset + f] = after;
            if (path) path[offset + f] = after;
        }
    }
    movement = block_reduce(movement, Plus());
    if (threadIdx.x) return;
    if (objective) objective[start] = sums[width - 1];
    const i64 steps = ++n_iter[start];
    status[start] = movement <= threshold ? CONVERGED : steps >= max_iter ? OUT_OF_STEPS : RUNNING;
}
