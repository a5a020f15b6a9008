// The terms of the linear-time validity indices, in double. The host code sums the per-row ones by label.
//
// In the kernels that reduce, a thread owns one column of one range of rows and takes those rows in order.
#include "common.cuh"

// The range and the column of this thread, with neighbouring threads on neighbouring columns.
struct Cell {
    i64 range, column, begin, end;

    __device__ __forceinline__ Cell(i64 n, i64 columns, i64 range_rows)
        : range(global_thread() / columns), column(global_thread() % columns), begin(range * range_rows),
          end(lesser(begin + range_rows, n)) {}
};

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
