// The linear-time passes of the validity indices, in double.
//
// The rows are cut into ranges that depend on the shape alone. A thread owns one column of one range's
// partial sums and adds its rows in order, and `add_ranges` adds the ranges in order: no float atomics.
#include "common.cuh"

// The range and the column of this thread, with neighbouring threads on neighbouring columns.
struct Cell {
    i64 range, column, begin, end;

    __device__ __forceinline__ Cell(i64 n, i64 columns, i64 range_rows)
        : range(global_thread() / columns), column(global_thread() % columns), begin(range * range_rows),
          end(lesser(begin + range_rows, n)) {}
};

// `partials` is (ranges, k, d + 1), zeroed: the columns' sums and then the count. Null labels are all 0.
template <typename T>
__global__ void sum_by_label(const T* __restrict__ values, const int* __restrict__ labels, i64 n, i64 d, i64 k,
                             i64 range_rows, double* __restrict__ partials) {
    const Cell cell(n, d + 1, range_rows);
    for (i64 row = cell.begin; row < cell.end; ++row) {
        const i64 cluster = cell.range * k + (labels ? labels[row] : 0);
        partials[cluster * (d + 1) + cell.column] += cell.column < d ? double(values[row * d + cell.column]) : 1.0;
    }
}

// Continues the running `totals`, so that it does not matter how many ranges arrive at a time.
__global__ void add_ranges(const double* __restrict__ partials, i64 ranges, i64 width, double* __restrict__ totals) {
    const i64 place = global_thread();
    if (place >= width) return;
    double total = totals[place];
#pragma unroll 16
    for (i64 range = 0; range < ranges; ++range) total += partials[range * width + place];
    totals[place] = total;
}

// `bounds` is (ranges, 2, d): the least and the greatest value of the rows whose label is not `skipped`.
template <typename T>
__global__ void kept_bounds(const T* __restrict__ rows, const int* __restrict__ labels, i64 n, i64 d, i64 skipped,
                            i64 range_rows, double* __restrict__ bounds) {
    const Cell cell(n, d, range_rows);
    if (cell.begin >= n) return;
    T low = infinity<T>(), high = -low;
    for (i64 row = cell.begin; row < cell.end; ++row) {
        if (labels[row] == skipped) continue;
        low = lesser(low, rows[row * d + cell.column]);
        high = greater(high, rows[row * d + cell.column]);
    }
    bounds[2 * cell.range * d + cell.column] = low;
    bounds[(2 * cell.range + 1) * d + cell.column] = high;
}

// `out` is (n, 2): each row's distance to its own centre, and its square. `lanes` threads share a row.
template <typename T>
__global__ void own_distances(const T* __restrict__ rows, const int* __restrict__ labels,
                              const double* __restrict__ centers, i64 n, i64 d, int lanes, double* __restrict__ out) {
    const i64 row = lesser(global_thread() / lanes, n - 1);  // spare threads still take part in the shuffles
    const double* center = centers + labels[row] * d;
    double square = 0;
    for (i64 f = threadIdx.x % lanes; f < d; f += lanes) {
        const double gap = double(rows[row * d + f]) - center[f];
        square = fma(gap, gap, square);
    }
    square = warp_reduce(square, Plus(), lanes);
    if (global_thread() != row * lanes) return;
    out[2 * row] = sqrt(square);
    out[2 * row + 1] = square;
}

// `out` is (n, 2): each row's sum of squares and its entropy. `bad` grows to the inverted number of the first
// row that is no distribution. `lanes` threads share a row.
template <typename U>
__global__ void crispness(const U* __restrict__ memberships, i64 first, i64 n, i64 k, int lanes, double tolerance,
                          double* __restrict__ out, u64* bad) {
    const i64 row = lesser(global_thread() / lanes, n - 1);
    double total = 0, square = 0, entropy = 0;
    for (i64 j = threadIdx.x % lanes; j < k; j += lanes) {
        const double share = memberships[row * k + j];
        total += share < 0 ? infinity<double>() : share;
        square = fma(share, share, square);
        if (share > 0) entropy -= share * log(share);
    }
    total = warp_reduce(total, Plus(), lanes);
    square = warp_reduce(square, Plus(), lanes);
    entropy = warp_reduce(entropy, Plus(), lanes);
    if (global_thread() != row * lanes) return;
    if (fabs(total - 1) > tolerance) atomicMax(bad, ~u64(first + row));
    out[2 * row] = square;
    out[2 * row + 1] = entropy;
}

// `partials` is (ranges, 2, k): the sums of u^m and of u^m times the squared distance. `centers` is (d, k).
template <typename T, typename U>
__global__ void fuzzy_scatter(const T* __restrict__ rows, const U* __restrict__ memberships,
                              const double* __restrict__ centers, i64 n, i64 d, i64 k, double m, i64 range_rows,
                              double* __restrict__ partials) {
    const Cell cell(n, k, range_rows);
    if (cell.begin >= n) return;
    double pulls = 0, squares = 0;
    for (i64 row = cell.begin; row < cell.end; ++row) {
        double square = 0;
        for (i64 f = 0; f < d; ++f) {
            const double gap = double(rows[row * d + f]) - centers[f * k + cell.column];
            square = fma(gap, gap, square);
        }
        const double share = memberships[row * k + cell.column];
        const double pull = m == 2 ? share * share : pow(share, m);
        pulls += pull;
        squares = fma(pull, square, squares);
    }
    partials[2 * cell.range * k + cell.column] = pulls;
    partials[(2 * cell.range + 1) * k + cell.column] = squares;
}
