// Sparse rows, and rows with missing cells: distances to dense points, and sums without float atomics.
// Distances: `lanes` threads share a row, a point each, and read the points feature by feature. Sums: a thread owns
// one cluster's sum of one feature, and adds its rows in order. See backends/sparse.py and backends/gapped.py.
#include "common.cuh"

constexpr double CANCELLED = 0.125;  // as in backends/irregular.py

// The square of one of a point's values, as two parts on fixed grids. Any sum of either is exact.
struct SquareParts {
    double high, low;

    __device__ __forceinline__ SquareParts(double value, double coarse, double fine) {
        high = fma(value, value, coarse) - coarse;
        low = (fma(value, value, -high) + fine) - fine;
    }
};

// A block a point. Writes its (d, k) column, and five numbers: its grids, its parts' sums and its squared length.
template <typename P>
__global__ void __launch_bounds__(ROW_THREADS, 2)
learn_points(const P* __restrict__ points, i64 k, i64 d, P* __restrict__ columns, double* __restrict__ known) {
    const i64 point = blockIdx.x;
    points += point * d;
    double length = 0, highs = 0, lows = 0;
    for (i64 f = threadIdx.x; f < d; f += ROW_THREADS) {
        columns[f * k + point] = points[f];
        length = fma(double(points[f]), double(points[f]), length);
    }
    length = block_reduce(length, Plus());
    int exponent, bits;
    frexp(length, &exponent);
    frexp(double(d), &bits);
    const double coarse = ldexp(1.0, exponent + 1), fine = ldexp(1.5 * coarse, bits - 51);
    for (i64 f = threadIdx.x; f < d; f += ROW_THREADS) {
        const SquareParts parts(points[f], coarse, fine);
        highs += parts.high, lows += parts.low;
    }
    highs = block_reduce(highs, Plus()), lows = block_reduce(lows, Plus());
    if (threadIdx.x) return;
    known += 5 * point;
    known[0] = coarse, known[1] = fine, known[2] = highs, known[3] = lows, known[4] = length;
}

// The entries of a sparse row or, without `indptr`, the cells of a row of `d` values with NaN for the missing.
template <typename T>
struct Row {
    const T* values;
    const int* indices;
    i64 size;

    __device__ __forceinline__ Row(const T* all, const i64* indptr, const int* columns, i64 d, i64 row)
        : values(all + (indptr ? indptr[row] : row * d)), indices(indptr ? columns + indptr[row] : nullptr),
          size(indptr ? indptr[row + 1] - indptr[row] : d) {}

    // `point` has its features `k` apart. An empty gapped row is at distance NaN.
    template <typename P>
    __device__ __forceinline__ double gapped_square(const P* point, i64 k) const {
        P sum = 0;
        int observed = 0;
        for (i64 f = 0; f < size; ++f) {
            const P gap = P(values[f]) - point[f * k];
            if (gap == gap) sum = fma(gap, gap, sum), ++observed;
        }
        return double(sum) * double(size) / double(observed);
    }

    template <typename P>
    __device__ __forceinline__ double sparse_square(const P* point, i64 k, const double* known, double length) const {
        P product = 0;
#pragma unroll 4
        for (i64 at = 0; at < size; ++at) product = fma(P(values[at]), point[indices[at] * k], product);
        const double sizes = length + known[4], estimate = sizes - 2 * double(product);
        if (estimate >= CANCELLED * sizes) return estimate;
        double square = 0, highs = known[2], lows = known[3];
        for (i64 at = 0; at < size; ++at) {
            const double theirs = point[indices[at] * k], gap = double(values[at]) - theirs;
            const SquareParts parts(theirs, known[0], known[1]);
            square = fma(gap, gap, square), highs -= parts.high, lows -= parts.low;
        }
        return square + (highs + lows);
    }
};

// What `out` gets: without `labels`, all (n, k) squared distances. With them, one a row: to the point that its label
// names if `given`, and else to the one that it chooses. With labels from `before`, Hartigan's rule chooses.
template <typename T, typename P>
__global__ void __launch_bounds__(ROW_THREADS, 2)
measure_rows(const T* values, const i64* indptr, const int* indices, const double* lengths, i64 n, i64 d, int lanes,
             const P* __restrict__ columns, const double* __restrict__ known, int k, bool given, const double* weights,
             const int* before, const double* per_mass, int* labels, double* __restrict__ out) {
    const i64 place = global_thread() / lanes, at = lesser(place, n - 1);  // spare threads join the shuffles
    const int lane = threadIdx.x % lanes, first = given ? labels[at] : 0, stop = given ? first + 1 : k;
    const Row<T> row(values, indptr, indices, d, at);
    double best = infinity<double>(), chosen = 0;
    int label = 0;
    for (int point = first + lane; point < stop; point += lanes) {
        const double square = indptr ? row.sparse_square(columns + point, k, known + 5 * i64(point), lengths[at])
                                     : row.gapped_square(columns + point, k);
        if (!labels && place < n) out[at * k + point] = square;
        double score = square;
        if (before) {
            const double share = (weights ? weights[at] : 1.0) * per_mass[point];
            score = point != before[at] ? square / (1 + share) : share > 0.5 ? -1.0 : square / greater(1 - share, 0.5);
        }
        if (score < best || point == first) best = score, chosen = square, label = point;
    }
    if (!labels) return;
    for (int step = lanes / 2; step > 0; step /= 2) {
        const double their_best = __shfl_xor_sync(ALL_LANES, best, step),
                     theirs = __shfl_xor_sync(ALL_LANES, chosen, step);
        const int their_label = __shfl_xor_sync(ALL_LANES, label, step);
        if (their_best < best || (their_best == best && their_label < label))
            best = their_best, chosen = theirs, label = their_label;
    }
    if (lane || place >= n) return;
    out[at] = chosen;
    if (!given) labels[at] = label;
}

// Turns (n, k) squared distances into w u^m in place, and writes each row's part of J. A thread a row.
__global__ void __launch_bounds__(ROW_THREADS, 2)
to_pulls(double* table, const double* weights, i64 n, int k, double m, double* objectives) {
    const i64 row = global_thread();
    if (row >= n) return;
    table += row * k;
    double least = infinity<double>(), summed = 0;
    for (int j = 0; j < k; ++j) least = lesser(least, table[j]);
    for (int j = 0; j < k; ++j) {
        const double ratio = table[j] > least ? least / table[j] : 1.0, share = m == 2 ? ratio : pow(ratio, 1 / (m - 1));
        summed += share, table[j] = share * ratio;
    }
    const double factor = (weights ? weights[row] : 1.0) * pow(summed, -m);
    for (int j = 0; j < k; ++j) table[j] *= factor;
    objectives[row] = factor > 0 ? least * summed * factor : 0.0;
}

// How much a row counts in a cluster: its entry of `pulls`, or else its weight if it has that label.
struct Pulls {
    const double *pulls, *weights;
    const int* labels;
    int k;

    __device__ __forceinline__ double operator()(i64 row, int cluster) const {
        return pulls ? pulls[row * k + cluster] : labels[row] != cluster ? 0.0 : weights ? weights[row] : 1.0;
    }
};

// Adds a block of sparse rows to (d + 1, k) sums. The block is given by its `n_used` columns that have entries.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS, 2)
add_columns(const T* __restrict__ values, const i64* __restrict__ starts, const int* __restrict__ rows,
            const int* __restrict__ used, i64 n_used, const double* pulls, const double* weights, const int* labels,
            int k, double* sums) {
    const i64 column = global_thread() / k;
    const int cluster = global_thread() % k;
    if (column >= n_used) return;
    const Pulls pull{pulls, weights, labels, k};
    double sum = 0;
#pragma unroll 4
    for (i64 at = starts[column]; at < starts[column + 1]; ++at)
        sum = fma(pull(rows[at], cluster), double(values[at]), sum);
    sums[i64(used[column]) * k + cluster] += sum;
}

// Writes d / o for each gapped row, or 0 for an empty one.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS) count_cells(const T* __restrict__ rows, i64 n, i64 d, double* factors) {
    const i64 row = global_thread();
    if (row >= n) return;
    int observed = 0;
    for (i64 f = 0; f < d; ++f) observed += rows[row * d + f] == rows[row * d + f];
    factors[row] = observed ? double(d) / observed : 0.0;
}

// Writes (k, 2 d + 1) sums for each range of gapped rows, a range to a row of the grid: totals, cells' weights, weight.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS, 2)
sum_cells(const T* __restrict__ rows, const double* __restrict__ factors, i64 n, i64 d, i64 range_rows,
          const double* pulls, const double* weights, const int* labels, int k, double* partials) {
    const i64 f = global_thread() % d, first = blockIdx.y * range_rows;
    const i64 cluster = global_thread() / d;
    if (cluster >= k) return;
    const Pulls pull{pulls, weights, labels, k};
    double total = 0, observed = 0, weight = 0;
    for (i64 row = first; row < lesser(first + range_rows, n); ++row) {
        const double counted = pull(row, int(cluster));
        if (counted == 0) continue;
        const double x = rows[row * d + f], scaled = counted * factors[row];
        if (x == x) total = fma(scaled, x, total), observed += scaled;
        weight += counted;
    }
    partials += (blockIdx.y * i64(k) + cluster) * (2 * d + 1);
    partials[f] = total, partials[d + f] = observed;
    if (f == 0) partials[2 * d] = weight;
}

// Adds ranges' sums one after another, so that where a streamed block ends changes no bit.
__global__ void __launch_bounds__(ROW_THREADS)
    add_in_order(const double* partials, i64 n_ranges, i64 width, double* sums) {
    const i64 at = global_thread();
    if (at >= width) return;
    double sum = sums[at];
    for (i64 range = 0; range < n_ranges; ++range) sum += partials[range * width + at];
    sums[at] = sum;
}

// All squared or Manhattan distances between two sets of sparse rows. A thread merges one pair's sorted entries.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS, 2)
sparse_pairs(const T* left, const i64* left_indptr, const int* left_indices, i64 n_left, const T* right,
             const i64* right_indptr, const int* right_indices, i64 n_right, bool manhattan, double* out) {
    const i64 pair = global_thread();
    if (pair >= n_left * n_right) return;
    const Row<T> a(left, left_indptr, left_indices, 0, pair / n_right),
        b(right, right_indptr, right_indices, 0, pair % n_right);
    constexpr int PAST = 0x7fffffff;
    double sum = 0;
    for (i64 i = 0, j = 0; i < a.size || j < b.size;) {
        const int ours = i < a.size ? a.indices[i] : PAST, theirs = j < b.size ? b.indices[j] : PAST;
        const double gap =
            (ours <= theirs ? double(a.values[i++]) : 0.0) - (theirs <= ours ? double(b.values[j++]) : 0.0);
        sum += manhattan ? fabs(gap) : gap * gap;
    }
    out[pair] = sum;
}
