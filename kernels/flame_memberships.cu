// FLAME's update: a row's memberships become the weighted mean of its neighbours'.
//
// Rows are cut into stretches and columns into blocks of `width`. A patch is one stretch of one block. Only the
// patches that a column has reached hold values; elsewhere a row has full membership of its initial column.
// A sweep reads one buffer and writes another, so the order of the threads changes no bit.
#include "common.cuh"

struct Walk {
    const int* __restrict__ neighbors;  // a fixed row lists only itself
    const double* __restrict__ weights;
    i64 weight_stride;  // 0 where all rows share their weights
    i64 n;
    i64 count;

    template <typename Value>
    __device__ __forceinline__ double mean(i64 row, Value value_of) const {
        if (neighbors[row * count] == row) return value_of(int(row));
        double sum = 0;
        for (int k = 0; k < count; ++k)
            sum = fma(weights[row * weight_stride + k], value_of(neighbors[row * count + k]), sum);
        return sum;
    }
};

// One column's memberships.
struct Column {
    const int* __restrict__ slot_of;  // for each stretch of this column's block: 1 + its patch's slot, or 0
    const double* __restrict__ values;
    const int* __restrict__ initial;
    int number, lane, width;

    __device__ __forceinline__ double operator()(int row) const {
        const i64 slot = slot_of[row / STRETCH];
        return slot ? values[((slot - 1) * STRETCH + row % STRETCH) * width + lane] : double(initial[row] == number);
    }
};

// One more step of every walk's expected length. Sets `unsettled`, if given, where that adds more than a half.
__global__ void extend_walks(const int* neighbors, const double* weights, i64 weight_stride, i64 n, i64 count,
                             const double* __restrict__ before, double* __restrict__ after, int* unsettled) {
    const i64 row = global_thread();
    if (row >= n) return;
    const Walk walk{neighbors, weights, weight_stride, n, count};
    after[row] = (neighbors[row * count] != row) + walk.mean(row, [=](int other) { return before[other]; });
    if (unsettled && after[row] - before[row] > 0.5) atomicOr(unsettled, 1);
}

// A block updates one of `patches`, which may be more than `slot_of` knows. `new_slot_of` then learns of them.
__global__ void update_memberships(const int* neighbors, const double* weights, i64 weight_stride, i64 n, i64 count,
                                   const int* initial, i64 first_column, int width, const int* slot_of,
                                   const double* before, const i64* __restrict__ patches, i64 first_block,
                                   int* new_slot_of, double* __restrict__ after) {
    const Walk walk{neighbors, weights, weight_stride, n, count};
    const i64 slot = first_block + blockIdx.x;
    const i64 stretches = (n + STRETCH - 1) / STRETCH, patch = patches[slot], block = patch / stretches;
    if (new_slot_of && threadIdx.x == 0) new_slot_of[patch] = int(slot) + 1;
    for (int cell = threadIdx.x; cell < STRETCH * width; cell += blockDim.x) {
        const i64 row = patch % stretches * STRETCH + cell / width;
        const int lane = cell % width;
        const Column column{
            slot_of + block * stretches, before, initial, int(first_column + block * width + lane), lane, width};
        after[slot * STRETCH * width + cell] = row < n ? walk.mean(row, column) : 0;
    }
}

// Marks in `wanted` every patch with a residual above `limit`. A block takes a patch, and a thread a row.
__global__ void find_unsettled(const int* neighbors, const double* weights, i64 weight_stride, i64 n, i64 count,
                               const int* initial, i64 first_column, int width, const int* slot_of, const double* values,
                               i64 first_block, double limit, int* wanted, int* unsettled) {
    const Walk walk{neighbors, weights, weight_stride, n, count};
    const i64 stretches = (n + STRETCH - 1) / STRETCH, patch = first_block + blockIdx.x, block = patch / stretches;
    const i64 row = patch % stretches * STRETCH + threadIdx.x, first = first_column + block * width;
    if (row >= n) return;
    slot_of += block * stretches;
    const auto is_reached = [=](i64 at) {
        return slot_of[at / STRETCH] || (initial[at] >= first && initial[at] < first + width);
    };
    bool reached = is_reached(row);
    for (int k = 0; k < count && !reached; ++k) reached = is_reached(neighbors[row * count + k]);
    for (int lane = 0; lane < width && reached; ++lane) {
        const Column column{slot_of, values, initial, int(first + lane), lane, width};
        if (fabs(walk.mean(row, column) - column(int(row))) > limit) {
            atomicOr(wanted + patch, 1);
            atomicOr(unsettled, 1);
            return;
        }
    }
}
