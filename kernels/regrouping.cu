// The per-row parts of the k-means search; backends/steps/regrouping.py defines it. `lanes` threads share a row.
// The sums that follow each kernel are lloyd.cu's sums by label.
#include "tiles.cuh"

// Spare threads repeat the last row, as they still take part in the shuffles.
struct RowLanes {
    i64 place;
    int lane, lanes;
    bool writes;

    __device__ __forceinline__ RowLanes(i64 n, int lanes)
        : place(lesser(global_thread() / lanes, n - 1)), lane(threadIdx.x % lanes), lanes(lanes),
          writes(global_thread() == place * lanes) {}

    template <typename T>
    __device__ __forceinline__ T square(const T* __restrict__ row, const T* __restrict__ center, i64 d) const {
        T sum = 0;
        for (i64 f = lane; f < d; f += lanes) sum = Squared::add(sum, row[f], center[f]);
        return warp_reduce(sum, Plus(), lanes);
    }
};

// Raises farthest[label] to the leading bits of the squared distance, above the inverted number of the row.
// Rows of weight 0 are left out. `farthest` starts as zeros, and row numbers are below 2^32.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
find_farthest(const T* __restrict__ rows, const double* __restrict__ weights, const int* __restrict__ labels, i64 n,
              i64 d, int lanes, const T* __restrict__ centers, i64 first_row, u64* farthest) {
    const RowLanes at(n, lanes);
    const int label = labels[at.place];
    const double square = at.square(rows + at.place * d, centers + label * d, d);
    if (!at.writes || (weights && !(weights[at.place] > 0))) return;
    atomicMax(farthest + label, u64(__double_as_longlong(square)) >> 32 << 32 | ~unsigned(first_row + at.place));
}

// A row's height is its offset from its centre times that cluster's normal. `sides` gets 3 × label, plus the
// number of the cluster's two `levels` that the height exceeds.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
find_sides(const T* __restrict__ rows, const int* __restrict__ labels, i64 n, i64 d, int lanes,
           const T* __restrict__ centers, const T* __restrict__ normals, const double* __restrict__ levels,
           int* __restrict__ sides) {
    const RowLanes at(n, lanes);
    const i64 label = labels[at.place];
    T height = 0;
    for (i64 f = at.lane; f < d; f += lanes)
        height = fma(rows[at.place * d + f] - centers[label * d + f], normals[label * d + f], height);
    height = warp_reduce(height, Plus(), lanes);
    if (at.writes) sides[at.place] = int(3 * label) + (height > levels[2 * label]) + (height > levels[2 * label + 1]);
}

// Moves each row to the best of its label's `width` candidates. Rows are taken in the `order` of their labels,
// so that a block's candidates stay in its cache.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
move_rows(const T* __restrict__ rows, const double* __restrict__ weights, const int* __restrict__ labels, i64 n, i64 d,
          int lanes, const i64* __restrict__ order, const T* __restrict__ centers, const T* __restrict__ per_mass,
          const int* __restrict__ candidates, i64 width, int* __restrict__ moved, T* __restrict__ squares) {
    const RowLanes at(n, lanes);
    const i64 row = order[at.place];
    const T weight = weights ? T(weights[row]) : T(1);
    candidates += labels[row] * width;
    T least = 0, kept = 0;
    int best = 0;
    for (i64 choice = 0; choice < width; ++choice) {
        const int center = candidates[choice];
        const T square = at.square(rows + row * d, centers + center * d, d), share = weight * per_mass[center];
        const T score = choice ? square / (1 + share) : share > T(0.5) ? T(-1) : square / (1 - share);
        if (choice == 0 || score < least) least = score, kept = square, best = center;
    }
    if (at.writes) moved[row] = best, squares[row] = kept;
}
