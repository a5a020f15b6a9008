// Sums by label in shared memory, without float atomics.
#pragma once
#include "shapes.cuh"

// The sums are cells[label][column], in dynamic shared memory. A column holds one feature of every `groups`-th row
// and belongs to one thread, so nothing collides, whatever the labels: adjacent threads read adjacent values and
// update different banks. Weights are one more feature. Without them, rows are counted in integers.
struct LabelTable {
    double* cells;
    int* counts;
    int k, d, width, groups, pitch, own_group, own_feature;

    // A barrier must come before `add`.
    __device__ __forceinline__ LabelTable(int k, int d, bool weighted, int groups, int pitch)
        : cells(dynamic_shared<double>()), counts(reinterpret_cast<int*>(cells + k * pitch)), k(k), d(d),
          width(d + weighted), groups(groups), pitch(pitch), own_group(threadIdx.x / width),
          own_feature(threadIdx.x % width) {
        for (int i = threadIdx.x; i < k * pitch; i += TILE_THREADS) cells[i] = 0;
        for (int i = threadIdx.x; i <= k; i += TILE_THREADS) counts[i] = 0;
    }

    // To be called once for each row without a weight, by any thread. The label k counts for nothing.
    __device__ __forceinline__ void count(int label) { atomicAdd(counts + label, 1); }

    template <bool WEIGHTED, typename T>
    __device__ __forceinline__ void add(const T* rows, const double* weights, const int* labels, int n_rows) {
        constexpr int BATCH = 8;  // updates of a column follow one another, so loads come in batches
        const int pitch_bytes = pitch * sizeof(double);
        if (own_group >= groups) return;
#pragma unroll 1
        for (int f = own_feature; f < width; f += TILE_THREADS) {
            char* column = reinterpret_cast<char*>(cells + own_group * width + f);
            const auto value_of = [&](int row) { return !WEIGHTED || f < d ? rows[row * d + f] : T(1); };
            const auto update = [&](int label, T value, double weight) {
                double& cell = *reinterpret_cast<double*>(column + label * pitch_bytes);
                cell = WEIGHTED ? fma(weight, widened(value), cell) : cell + widened(value);
            };
            int row = own_group;
#pragma unroll 1
            for (; row + (BATCH - 1) * groups < n_rows; row += BATCH * groups) {
                T value[BATCH];
                double weight[BATCH];
                int label[BATCH];
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    const int at = row + b * groups;
                    value[b] = value_of(at), weight[b] = WEIGHTED ? weights[at] : 1, label[b] = labels[at];
                }
#pragma unroll
                for (int b = 0; b < BATCH; ++b) update(label[b], value[b], weight[b]);
            }
#pragma unroll 1
            for (; row < n_rows; row += groups) update(labels[row], value_of(row), WEIGHTED ? weights[row] : 1);
        }
    }

    // Writes (k, d + 1) sums: the weighted rows and, last, the weights. A barrier must come before.
    __device__ __forceinline__ void write(double* out) const {
        // Lanes share a sum, since few sums would otherwise leave a few threads adding many groups.
        int lanes = 1;
        while (lanes < WARP && 2 * lanes <= groups && 2 * lanes * k * (d + 1) <= TILE_THREADS) lanes *= 2;
        for (int first = 0; first < k * (d + 1); first += TILE_THREADS / lanes) {
            const int i = first + threadIdx.x / lanes, label = i / (d + 1), f = i % (d + 1);
            double sum = 0;
            if (label < k && f < width) {
#pragma unroll 4
                for (int group = threadIdx.x % lanes; group < groups; group += lanes)
                    sum += cells[label * pitch + group * width + f];
            }
            sum = warp_reduce(sum, Plus(), lanes);
            if (label < k && threadIdx.x % lanes == 0) out[i] = f < width ? sum : counts[label];
        }
    }
};
