// The terms of the linear-time validity indices. The host code sums the per-row ones by label.
//
// In the kernels that reduce, a thread owns one column of one range of rows and takes those rows in order.
#include "tiles.cuh"

// The range and the column of this thread, with neighbouring threads on neighbouring columns.
struct Cell {
    i64 range, column, begin, end;

    __device__ __forceinline__ Cell(i64 n, i64 columns, i64 range_rows, i64 thread = global_thread())
        : range(thread / columns), column(thread % columns), begin(range * range_rows),
          end(lesser(begin + range_rows, n)) {}
};

// A centre has more bits than T holds. Each of its values comes as a Point of two, which add up to it.
template <typename T>
__device__ __forceinline__ T squared_gap(T value, const T* __restrict__ centers, i64 at) {
    const Point<T, 2> center = reinterpret_cast<const Point<T, 2>*>(centers)[at];
    const T gap = (value - center.at[0]) - center.at[1];
    return gap * gap;
}

template <typename V>
__device__ __forceinline__ V raised(V base, V power) {
    return power == 2 ? base * base : pow(base, power);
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
// It works in double whatever T is, so that the SSE of float32 rows is exact.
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
                          U* __restrict__ out, u64* bad) {
    const i64 row = lesser(global_thread() / lanes, n - 1);
    LongSum<U> sums[3];
    bool negative = false;
    for (i64 j = threadIdx.x % lanes; j < k; j += lanes) {
        const U share = memberships[row * k + j];
        negative |= share < 0;
        sums[0] += share;
        sums[1] += share * share;
        if (share > 0) sums[2] += -share * log(share);
    }
    const U total = warp_reduce(negative ? infinity<U>() : sums[0].value, Plus(), lanes);
    const U square = warp_reduce(sums[1].value, Plus(), lanes), entropy = warp_reduce(sums[2].value, Plus(), lanes);
    if (global_thread() != row * lanes) return;
    if (!(fabs(total - 1) <= U(tolerance))) atomicMax(bad, ~u64(first + row));
    out[2 * row] = square;
    out[2 * row + 1] = entropy;
}

// `partials` is (ranges, 2, k): the sums of u^m and of u^m times the squared distance. `centers` is (d, k).
// A launch takes the rows `from` to `to` of each range. u^m can be far below the range of floats, so short runs
// are summed relative to their largest u.
template <typename T, typename U>
__global__ void fuzzy_scatter(const T* __restrict__ rows, const U* __restrict__ memberships,
                              const T* __restrict__ centers, i64 n, i64 d, i64 k, double m, i64 range_rows,
                              double* __restrict__ partials, i64 first_block, i64 from, i64 to) {
    typedef decltype(T() + U()) V;
    constexpr int RUN = 256;
    const Cell cell(n, k, range_rows, first_block * blockDim.x + global_thread());
    if (cell.begin >= n) return;
    const V power = V(fmin(m, 1e30));
    double *pulls = partials + 2 * cell.range * k + cell.column, *squares = pulls + k;
    if (!from) *pulls = *squares = 0;
    for (i64 first = cell.begin + from, end = lesser(cell.end, cell.begin + to); first < end; first += RUN) {
        const U* shares = memberships + first * k + cell.column;
        const int count = int(lesser<i64>(RUN, end - first));
        V top = 0, run_pulls = 0, run_squares = 0;
        for (int row = 0; row < count; ++row) top = greater<V>(top, shares[row * k]);
        if (top == 0) continue;
        // A row on the centre has the largest u and adds no square, so the squares need a scale of their own.
        V square_top = 0;
        for (int row = 0; row < count; ++row) {
            LongSum<T> square;
            for (i64 f = 0; f < d; ++f)
                square += squared_gap(rows[(first + row) * d + f], centers, f * k + cell.column);
            const V share = shares[row * k];
            run_pulls += raised(share / top, power);
            if (square.value == 0 || share == 0) continue;
            const V scale = raised(lesser(share, square_top) / greater(share, square_top), power);
            const V term = square.value;
            run_squares = share > square_top ? fma(run_squares, scale, term) : fma(term, scale, run_squares);
            square_top = greater(share, square_top);
        }
        *pulls += run_pulls * raised(double(top), m);
        *squares += run_squares * raised(double(square_top), m);
    }
}
