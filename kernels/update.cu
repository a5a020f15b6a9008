// The end of a step whose sums are a launch of their own. The grid's y is the start.
#include "update.cuh"

__global__ void __launch_bounds__(TILE_THREADS)
combine_ranges(const double* partials, i64 n_ranges, i64 width, const i64* status, double* sums) {
    if (is_frozen(status)) return;
    add_ranges(partials + blockIdx.y * n_ranges * width, n_ranges, width, i64(blockIdx.x) * WARP,
               sums + blockIdx.y * width);
}

// A block moves `share` clusters. Several blocks leave their `movements` to conclude_step. One block concludes the
// step itself and, if it is given `partials`, first adds those few. A fuzzy step's last sum is its `objective`.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2)
update_centers(const double* partials, i64 n_ranges, double* all_sums, i64 k, i64 d, i64 share, int lanes,
               bool unit_length, i64 max_iter, const double* thresholds, i64* status, i64* n_iter, T* batch, T* path,
               double* objective, double* movements) {
    if (is_frozen(status)) return;
    const i64 start = blockIdx.y, width = k * (d + 1) + (objective != nullptr), begin = blockIdx.x * share;
    double* sums = all_sums + start * width;
    if (partials)
        for (i64 first = 0; first < width; first += WARP)
            add_ranges(partials + start * n_ranges * width, n_ranges, width, first, sums);
    const double movement = move_centers(sums, k, d, begin, lesser(k, begin + share), lanes, unit_length,
                                         objective != nullptr, batch + start * k * d,
                                         path ? path + start * k * d : path);
    if (objective && global_thread() == 0) objective[start] = sums[width - 1];
    if (!movements) conclude(movement, max_iter, thresholds, status, n_iter);
    else if (threadIdx.x == 0) movements[start * gridDim.x + blockIdx.x] = movement;
}

__global__ void __launch_bounds__(TILE_THREADS)
conclude_step(const double* movements, int count, i64 max_iter, const double* thresholds, i64* status, i64* n_iter) {
    if (is_frozen(status)) return;
    double movement = 0;
    for (int i = threadIdx.x; i < count; i += TILE_THREADS) movement += movements[i64(blockIdx.y) * count + i];
    conclude(block_reduce(movement, Plus()), max_iter, thresholds, status, n_iter);
}
