// A fused step of fuzzy c-means for many features. fuzzy.cuh describes the sums.
//
// A tile of distances gives the pulls, which go to shared memory and are multiplied with the differences.
#include "fuzzy.cuh"

// Adds pulls^T (rows - centres) for one tile to `out`. A thread holds 4 centres by 4 features; with the narrow
// tile, four adjacent lanes split the rows. Inlined, it would spill registers on sm_120.
template <typename T, int ROWS, int LANES>
__device__ __noinline__ void add_pulls(const Point<T, 4> (&pulls)[ROWS][LANES], const T* __restrict__ rows,
                                          int count, int d, const T* __restrict__ centers, int n_centers,
                                          const double* units, bool written, double* out) {
    constexpr int SPLITS = 16 / LANES, FEATURES = TILE_THREADS / 16 * 4;
    const int split = threadIdx.x % SPLITS, lane = threadIdx.x % 16 / SPLITS;
    for (int slab = 0; slab < d; slab += FEATURES) {
        const int first = slab + threadIdx.x / 16 * 4;
        if (slab + threadIdx.x / WARP * 8 >= d) break;  // the whole warp is past the last feature
        Point<T, 4> own[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) own[j] = load_point<T, 4>(centers, lesser(lane * 4 + j, n_centers - 1), d, first);
        T sums[4][5] = {};
        const auto add = [&](int row, const Point<T, 4> point) {
            const Point<T, 4> pull = pulls[row][lane];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
#pragma unroll
                for (int f = 0; f < 4; ++f) sums[j][f] = fma(pull.at[j], point.at[f] - own[j].at[f], sums[j][f]);
                sums[j][4] += pull.at[j];
            }
        };
        // Features past the last one read another, and their sums are dropped.
        if (holds_points<T, 4>(rows, d)) {
            const T* source = rows + (split * d + lesser(first, d - 4));
#pragma unroll 2
            for (int row = split; row < count; row += SPLITS, source += SPLITS * d)
                add(row, *reinterpret_cast<const Point<T, 4>*>(source));
        } else {
            const T* source = rows + (split * d + lesser(first, d - 1));
            const int left = d - first;
#pragma unroll 2
            for (int row = split; row < count; row += SPLITS, source += SPLITS * d)
                add(row, {{source[0], left > 1 ? source[1] : 0, left > 2 ? source[2] : 0, left > 3 ? source[3] : 0}});
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int center = lane * 4 + j;
            const double scale = units[center];
#pragma unroll
            for (int f = 0; f < 5; ++f) {
                const T sum = warp_reduce(sums[j][f], Plus(), SPLITS);
                if (split || center >= n_centers || (f < 4 ? first + f >= d : first > 0)) continue;
                double& cell = out[i64(center) * (d + 1) + (f < 4 ? first + f : d)];
                cell = fma(double(sum), scale, written ? cell : 0.0);
            }
        }
    }
}

// Takes a tile's first `n_centers` columns into the Shares of its rows, which are `fresh` or else in `notes`.
template <typename Shape, typename T, typename Power>
__device__ __forceinline__ void take_in(const Shape& tile, int n_centers, const Power& rule, bool fresh,
                                        Point<T, 2> (&notes)[Shape::ROWS]) {
    constexpr int LANES = Shape::COLUMNS / 4;
#pragma unroll
    for (int i = 0; i < Shape::ROWS * LANES / TILE_THREADS; ++i) {
        T squares[4], nearest = infinity<T>(), shares = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            squares[j] = Shape::column(j) < n_centers ? tile.at[i][j] : infinity<T>();
            nearest = fmin(nearest, squares[j]);
        }
        nearest = warp_reduce(nearest, Least(), LANES);
#pragma unroll
        for (int j = 0; j < 4; ++j) shares += rule.share(ratio(nearest, squares[j]));
        Shares<T> row{nearest, warp_reduce(shares, Plus(), LANES)};
        if (threadIdx.x % LANES) continue;
        Point<T, 2>& note = notes[Shape::row(i)];
        if (!fresh) row.add(rule, note.at[0], note.at[1]);
        note = {{row.nearest, row.shares}};
    }
}

// Takes the centres `from` to `to` into the Shares of the rows, from block `first_block` on.
template <typename T, int SHAPE, bool M_IS_TWO>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
note_shares_tiles(const T* __restrict__ rows, const i64* spans, i64 n, int d, i64 first_block, int from, int to,
                  const i64* status, int k, const T* __restrict__ batch, double m, T* notes) {
    typedef TileOf<T, SHAPE> Shape;
    __shared__ typename Shape::Staging staging;
    __shared__ Point<T, 2> staged[Shape::ROWS];
    if (is_frozen(status)) return;
    const Rule<T, M_IS_TWO> rule(m);
    const i64 first = (first_block + blockIdx.x) * Shape::ROWS;
    const int count = int(lesser<i64>(Shape::ROWS, table_rows(n, spans) - first));
    if (count <= 0) return;
    rows += table_begin(spans) * d;
    Point<T, 2>* own = reinterpret_cast<Point<T, 2>*>(notes) + blockIdx.y * n + first;
    if (from && threadIdx.x < Shape::ROWS) staged[threadIdx.x] = own[lesser<int>(threadIdx.x, count - 1)];
    for (int center = from; center < to; center += Shape::COLUMNS) {
        Shape tile;
        const T* centers = batch + (i64(blockIdx.y) * k + center) * d;
        tile.template compute<Squared>(staging, rows + first * d, count, centers, to - center, d);
        take_in(tile, to - center, rule, center == 0, staged);
    }
    __syncthreads();
    if (threadIdx.x < count) own[threadIdx.x] = staged[threadIdx.x];
}

// The grid's z, from `first_chunk` on, counts tiles of centres.
template <typename T, int SHAPE, bool M_IS_TWO>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
fuzzy_step_tiles(const T* __restrict__ rows, const i64* spans, const double* __restrict__ weights, i64 n, int d,
                 i64 range_rows, i64 first_block, i64 from, i64 to, double* partials, i64 first_range, i64 n_ranges,
                 const i64* status, int k, const T* __restrict__ batch, double m, const T* __restrict__ notes,
                 int first_chunk) {
    typedef TileOf<T, SHAPE> Shape;
    typedef Rule<T, M_IS_TWO> Power;
    constexpr int LANES = Shape::COLUMNS / 4, R = Shape::ROWS * LANES / TILE_THREADS;
    union Memory {
        typename Shape::Staging staging;
        Point<T, 4> pulls[Shape::ROWS][LANES];
    };
    __shared__ Memory memory;
    __shared__ Point<T, 2> staged[Shape::ROWS];  // a row's nearest square, and its shares and then its factor
    __shared__ T tops[TILE_THREADS / WARP][Shape::COLUMNS];
    __shared__ Point<T, 4> pivots[LANES];
    __shared__ double units[Shape::COLUMNS];
    __shared__ double objectives[TILE_THREADS];  // here, as the registers are full
    if (is_frozen(status)) return;
    const Slice slice(table_rows(n, spans), range_rows, first_block, from, to);
    rows += table_begin(spans) * d;
    const Power rule(m);
    const int center = (first_chunk + blockIdx.z) * Shape::COLUMNS, n_centers = lesser(k - center, int(Shape::COLUMNS));
    const T* centers = batch + (i64(blockIdx.y) * k + center) * d;
    double* out = own_partial(partials, first_range + first_block, n_ranges, i64(k) * (d + 1) + 1);

    objectives[threadIdx.x] = 0;
    for (i64 first = slice.begin; first < slice.end; first += Shape::ROWS) {
        const int count = slice.rows_from(first, Shape::ROWS);
        Shape tile;
        tile.template compute<Squared>(memory.staging, rows + first * d, count, centers, n_centers, d);
        if (!notes) take_in(tile, n_centers, rule, true, staged);
        __syncthreads();
        if (threadIdx.x < Shape::ROWS) {
            const bool real = threadIdx.x < count;
            const i64 row = first + lesser<int>(threadIdx.x, count - 1);
            const Point<T, 2> note =
                notes ? reinterpret_cast<const Point<T, 2>*>(notes)[blockIdx.y * n + row] : staged[threadIdx.x];
            const double* weight = weights ? weights + row : nullptr;
            if (real && !center)
                objectives[threadIdx.x] += rule.objective(note.at[0], note.at[1]) * (weight ? *weight : 1.0);
            staged[threadIdx.x] = {{note.at[0], real ? rule.factor(note.at[1], weight) : T(Power::NO_PULL)}};
        }
        __syncthreads();

        T top[4] = {Power::LOWEST, Power::LOWEST, Power::LOWEST, Power::LOWEST};
#pragma unroll
        for (int i = 0; i < R; ++i) {
            const Point<T, 2> note = staged[Shape::row(i)];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                tile.at[i][j] = rule.level(ratio(note.at[0], tile.at[i][j]), note.at[1]);
                top[j] = fmax(top[j], tile.at[i][j]);
            }
        }
        Shape::reduce_columns(tops, top, Greatest());  // its barrier also ends all reading of the staging
        if (threadIdx.x < Shape::COLUMNS) {
            const T pivot = Power::pivot(Shape::column_total(tops, threadIdx.x, Greatest()));
            pivots[threadIdx.x / 4].at[threadIdx.x % 4] = pivot;
            units[threadIdx.x] = Power::unit(pivot);
        }
        __syncthreads();
        const Point<T, 4> pivot = pivots[threadIdx.x % LANES];
#pragma unroll
        for (int i = 0; i < R; ++i) {
            Point<T, 4> pulls;
#pragma unroll
            for (int j = 0; j < 4; ++j) pulls.at[j] = Power::pull(tile.at[i][j], pivot.at[j]);
            memory.pulls[Shape::row(i)][threadIdx.x % LANES] = pulls;
        }
        __syncthreads();
        add_pulls(memory.pulls, rows + first * d, count, d, centers, n_centers, units, from || first > slice.begin,
                  out + i64(center) * (d + 1));
    }
    const double objective = block_reduce(objectives[threadIdx.x], Plus());
    double& total = out[i64(k) * (d + 1)];
    if (threadIdx.x == 0 && !center) total = objective + (from ? total : 0.0);
}
