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
    const double square = widened(at.square(rows + at.place * d, centers + label * d, d));
    if (!at.writes || (weights && !(weights[at.place] > 0))) return;
    const u64 key = u64(__double_as_longlong(square)) >> 32 << 32 | ~unsigned(first_row + at.place);
    if (key > farthest[label]) atomicMax(farthest + label, key);  // an old value only costs a needless atomic
}

// Each cluster's first cut faces its farthest row, and its levels are the centre and halfway to that row. Without
// `farthest`, `rows` are those rows. A cluster without rows has a key of 0, and any row will do. A warp a cluster.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
face_farthest(const T* __restrict__ rows, i64 n, const u64* __restrict__ farthest, i64 k, i64 d,
              const T* __restrict__ centers, T* __restrict__ normals, double* __restrict__ levels) {
    const i64 cluster = global_thread() / WARP;
    if (cluster >= k) return;
    rows += (farthest ? lesser<i64>(~unsigned(farthest[cluster]), n - 1) : cluster) * d;
    T square = 0;
    for (i64 f = threadIdx.x % WARP; f < d; f += WARP) {
        const T normal = normals[cluster * d + f] = rows[f] - centers[cluster * d + f];
        square = fma(normal, normal, square);
    }
    square = warp_reduce(square, Plus());
    if (threadIdx.x % WARP == 0) levels[2 * cluster] = 0, levels[2 * cluster + 1] = square / 2;
}

// Turns the (n_ranges, k, 3, d + 1) sums by side into the (3, k, d + 1) fields of `Cuts`, and moves each cut midway
// between the means of its halves, as `bisector` does. Only the first sums give `whole` and `far`. A warp a cluster.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2)
turn_cuts(const double* __restrict__ partials, i64 n_ranges, i64 k, i64 d, bool is_first, const T* __restrict__ centers,
          T* __restrict__ normals, double* __restrict__ levels, double* cuts) {
    const i64 cluster = global_thread() / WARP;
    if (cluster >= k) return;
    const auto sum_of = [&](int side, i64 f) {
        double sum = 0;
        for (i64 range = 0; range < n_ranges; ++range) sum += partials[((range * k + cluster) * 3 + side) * (d + 1) + f];
        return sum;
    };
    double *whole = cuts + cluster * (d + 1), *far = whole + k * (d + 1), *half = far + k * (d + 1);
    const double weights[] = {sum_of(0, d), sum_of(1, d), sum_of(2, d)}, half_weight = weights[2] + weights[1];
    const double weight = is_first ? half_weight + weights[0] : whole[d];
    const bool proper = half_weight > 0 && half_weight < weight;
    double level = 0;
    for (i64 f = threadIdx.x % WARP; f < d; f += WARP) {
        const auto offsets = [&](int side) { return sum_of(side, f) - weights[side] * centers[cluster * d + f]; };
        const double beyond = offsets(2), above = half[f] = beyond + offsets(1);
        if (is_first) far[f] = beyond, whole[f] = above + offsets(0);
        const double ours = proper ? above / half_weight : 0;
        const double theirs = proper ? (whole[f] - above) / (weight - half_weight) : 0;
        normals[cluster * d + f] = T(ours - theirs);
        level += (ours * ours - theirs * theirs) / 2;
    }
    level = warp_reduce(level, Plus());
    if (threadIdx.x % WARP) return;
    half[d] = half_weight, levels[2 * cluster] = level, levels[2 * cluster + 1] = infinity<double>();
    if (is_first) far[d] = weights[2], whole[d] = weight;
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
