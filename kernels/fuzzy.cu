// A fused step of fuzzy c-means, and memberships. A row's pull on a centre is w u^m.
// A block takes one range of rows for one start. It writes (k, d + 1) float64 sums, of pull * (row - centre)
// and of the pulls, and then J. Sums of differences keep tight, distant clusters accurate in float32.
// Pulls can lie far outside float32's range (m = 50), so they are summed relative to the largest one nearby.
#include "shapes.cuh"

__device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quotient(double a, double b) { return a / b; }
__device__ __forceinline__ float quick_log2(float x) { return __log2f(x); }
__device__ __forceinline__ double quick_log2(double x) { return log2(x); }

// The nearest squared distance over another. It is at most 1, and 1 for a row on coincident centres.
template <typename T>
__device__ __forceinline__ T ratio(T nearest, T square) {
    return square > nearest ? quotient(nearest, square) : T(1);
}

template <typename T>
__device__ __forceinline__ double wide_exp2(T exponent) {
    const T whole = floor(fmax(exponent, T(-2000)));
    return ldexp(double(exp2(exponent - whole)), int(whole));
}

// A `level` stands for a pull and rises with it. With m = 2 it is the pull's square root: no power is needed.
template <typename T, bool M_IS_TWO>
struct Rule {
    static constexpr T LOWEST = sizeof(T) == 4 ? 1e-36 : 1e-150;
    static constexpr T NO_PULL = 0;

    __device__ __forceinline__ Rule(double) {}
    __device__ __forceinline__ T share(T ratio) const { return ratio; }
    __device__ __forceinline__ T factor(T shares, const double* weight) const {
        return (weight ? T(sqrt(*weight)) : T(1)) / shares;
    }
    __device__ __forceinline__ double objective(T nearest, T shares) const { return nearest / shares; }
    __device__ __forceinline__ T level(T ratio, T factor) const { return ratio * factor; }
    static __device__ __forceinline__ T above(T level) { return level * 16; }
    static __device__ __forceinline__ T pivot(T top) { return 1 / top; }
    static __device__ __forceinline__ T pull(T level, T pivot) { return (level * pivot) * (level * pivot); }
    static __device__ __forceinline__ double unit(T pivot) { return 1 / (double(pivot) * pivot); }
};

// Otherwise it is the pull's logarithm.
template <typename T>
struct Rule<T, false> {
    static constexpr T LOWEST = -1100;
    static constexpr T NO_PULL = -1e30;
    T m, exponent;

    __device__ __forceinline__ Rule(double m) : m(m), exponent(1 / (m - 1)) {}
    __device__ __forceinline__ T share(T ratio) const { return exp2(exponent * log_of(ratio)); }
    __device__ __forceinline__ T factor(T shares, const double* weight) const {
        return (weight ? T(log2(*weight)) : T(0)) - m * log2(shares);
    }
    __device__ __forceinline__ double objective(T nearest, T shares) const {
        return nearest * wide_exp2(-log2(shares) / exponent);
    }
    __device__ __forceinline__ T level(T ratio, T factor) const { return fma(1 + exponent, log_of(ratio), factor); }
    static __device__ __forceinline__ T above(T level) { return level + 4; }
    static __device__ __forceinline__ T pivot(T top) { return top; }
    static __device__ __forceinline__ T pull(T level, T pivot) { return exp2(level - pivot); }
    static __device__ __forceinline__ double unit(T pivot) { return wide_exp2(pivot); }

private:
    // The quick logarithm has an absolute error, which a huge exponent must not turn into a share above 1.
    static __device__ __forceinline__ T log_of(T ratio) { return ratio < 1 ? fmin(quick_log2(ratio), T(0)) : T(0); }
};

// A row's nearest squared distance, and the sum of its shares relative to that: u = share / shares.
template <typename T>
struct Shares {
    T nearest = infinity<T>(), shares = 0;

    // Takes in more centres in one pass, rescaling whichever side is farther.
    template <typename Rule>
    __device__ __forceinline__ void add(const Rule& rule, T square, T their_shares) {
        const T scale = rule.share(ratio(fmin(nearest, square), fmax(nearest, square)));
        shares = square < nearest ? fma(shares, scale, their_shares) : fma(their_shares, scale, shares);
        nearest = fmin(nearest, square);
    }
};

// One thread's sums for one centre: short runs in T, added up in float64.
template <typename T, int D, typename Rule>
struct Pulled {
    T top = Rule::LOWEST, pivot = Rule::pivot(Rule::LOWEST), recent[D + 1] = {};
    double sums[D + 1] = {};

    __device__ __forceinline__ void flush() {
        const double unit = Rule::unit(pivot);
#pragma unroll
        for (int f = 0; f <= D; ++f) {
            sums[f] = fma(double(recent[f]), unit, sums[f]);
            recent[f] = 0;
        }
    }

    __device__ __forceinline__ void add(T level, const Point<T, D>& row, const Point<T, D>& center) {
        if (level > top) {
            flush();
            top = Rule::above(level);
            pivot = Rule::pivot(top);
        }
        const T pull = Rule::pull(level, pivot);
#pragma unroll
        for (int f = 0; f < D; ++f) recent[f] = fma(pull, row.at[f] - center.at[f], recent[f]);
        recent[D] += pull;
    }
};

// Few features. First a thread a row finds its Shares. Then a thread a centre, in as many groups as fit the
// block, walks the rows in shared memory and sums in registers.
template <typename T, int D, bool M_IS_TWO>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) * D <= 64 ? 2 : 1)
fuzzy_step_points(const T* __restrict__ rows, const double* __restrict__ weights, i64 n, int d, i64 range_rows,
                  double* partials, i64 first_range, i64 n_ranges, const i64* status, int k,
                  const T* __restrict__ batch, double m) {
    typedef PointRows<T, D, 64> Shape;
    typedef Rule<T, M_IS_TWO> Power;
    __shared__ typename Shape::Staging staging;
    __shared__ Point<T, D> points[Shape::ROWS];
    __shared__ Point<T, 2> notes[Shape::ROWS];  // a row's nearest square and its factor
    __shared__ double of_thread[TILE_THREADS];
    if (is_frozen(status)) return;
    const Range range(n, range_rows);
    const Power rule(m);
    const T* centers = batch + i64(blockIdx.y) * k * d;
    double* out = own_partial(partials, first_range, n_ranges, i64(k) * (d + 1) + 1);
    const int together = lesser(k, int(TILE_THREADS)), groups = TILE_THREADS / together;
    const int slot = threadIdx.x % together, group = threadIdx.x / together;

    Pulled<T, D, Power> pulled;
    double objective = 0;
    for (i64 first = range.begin; first < range.end; first += Shape::ROWS) {
        const int count = range.rows_from(first, Shape::ROWS);
        Shape shape;
        Shares<T> shares[Shape::P];
        shape.sweep(staging, first > range.begin, rows + first * d, count, d, centers, k,
                    [&](int p, int, T square) { shares[p].add(rule, square, T(1)); });
        __syncthreads();
#pragma unroll
        for (int p = 0; p < Shape::P; ++p) {
            const int place = Shape::row(p);
            if (place >= count) break;
            const double* weight = weights ? weights + first + place : nullptr;
            points[place] = shape.at[p];
            notes[place] = {{shares[p].nearest, rule.factor(shares[p].shares, weight)}};
            objective += rule.objective(shares[p].nearest, shares[p].shares) * (weight ? *weight : 1.0);
        }
        __syncthreads();

        for (int center = slot; center - slot < k; center += together) {
            const bool active = center < k && group < groups;
            if (active) {
                const Point<T, D> own = load_point<T, D>(centers, center, d);
#pragma unroll(D <= 4 ? 2 : 1)
                for (int place = group; place < count; place += groups) {
                    const Point<T, D> point = points[place];
                    const Point<T, 2> note = notes[place];
                    const T square = distance<Squared>(point, own);
                    pulled.add(rule.level(ratio(note.at[0], square), note.at[1]), point, own);
                }
                pulled.flush();
            }
            if (k == together && first + count < range.end) break;  // the sums stay in registers
            const bool written = k > together && first > range.begin;
#pragma unroll
            for (int f = 0; f <= D; ++f) {
                if (f < D && f >= d) continue;
                double sum = pulled.sums[f];
                if (groups > 1) {
                    __syncthreads();
                    of_thread[threadIdx.x] = sum;
                    __syncthreads();
                }
                if (!active || group) continue;
                for (int other = 1; other < groups; ++other) sum += of_thread[other * together + slot];
                double& cell = out[i64(center) * (d + 1) + (f < D ? f : d)];
                cell = written ? cell + sum : sum;
            }
            pulled = Pulled<T, D, Power>();
        }
    }
    objective = block_reduce(objective, Plus());
    if (threadIdx.x == 0) out[i64(k) * (d + 1)] = objective;
}

// Adds pulls^T (rows - centres) for one tile to `out`. A thread holds 4 centres by 4 features; with the narrow
// tile, four adjacent lanes split the rows.
template <typename T, int ROWS, int LANES>
__device__ __forceinline__ void add_pulls(const Point<T, 4> (&pulls)[ROWS][LANES], const T* __restrict__ rows,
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
#pragma unroll 2
        for (int row = split; row < count; row += SPLITS) {
            const Point<T, 4> point = load_point<T, 4>(rows, row, d, first), pull = pulls[row][lane];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
#pragma unroll
                for (int f = 0; f < 4; ++f) sums[j][f] = fma(pull.at[j], point.at[f] - own[j].at[f], sums[j][f]);
                sums[j][4] += pull.at[j];
            }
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

// Many features. A tile of distances gives the Shares; the pulls go to shared memory and are multiplied with
// the differences. Distances are computed twice only when the centres fill more than one tile.
template <typename T, int SHAPE, bool M_IS_TWO>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
fuzzy_step_tiles(const T* __restrict__ rows, const double* __restrict__ weights, i64 n, int d, i64 range_rows,
                 double* partials, i64 first_range, i64 n_ranges, const i64* status, int k,
                 const T* __restrict__ batch, double m) {
    typedef TileOf<T, SHAPE> Shape;
    typedef Rule<T, M_IS_TWO> Power;
    constexpr int LANES = Shape::COLUMNS / 4, R = Shape::ROWS * LANES / TILE_THREADS;
    union Memory {
        typename Shape::Staging staging;
        Point<T, 4> pulls[Shape::ROWS][LANES];
    };
    __shared__ Memory memory;
    __shared__ Point<T, 2> notes[Shape::ROWS];  // a row's nearest square, and its shares and then its factor
    __shared__ T tops[TILE_THREADS / WARP][Shape::COLUMNS];
    __shared__ Point<T, 4> pivots[LANES];
    __shared__ double units[Shape::COLUMNS];
    __shared__ double objectives[TILE_THREADS];  // here, as the registers are full
    if (is_frozen(status)) return;
    const Range range(n, range_rows);
    const Power rule(m);
    const T* centers = batch + i64(blockIdx.y) * k * d;
    double* out = own_partial(partials, first_range, n_ranges, i64(k) * (d + 1) + 1);
    const int chunks = (k - 1) / Shape::COLUMNS + 1;

    objectives[threadIdx.x] = 0;
    for (i64 first = range.begin; first < range.end; first += Shape::ROWS) {
        const int count = range.rows_from(first, Shape::ROWS);
        // Out and back, so that the last chunk's distances serve twice.
        for (int turn = 1 - chunks; turn < chunks; ++turn) {
            const int center = (chunks - 1 - (turn < 0 ? -turn : turn)) * Shape::COLUMNS;
            const int n_centers = lesser(k - center, int(Shape::COLUMNS));
            Shape tile;
            tile.template compute<Squared>(memory.staging, rows + first * d, count, centers + i64(center) * d, n_centers, d);
            if (turn <= 0) {
#pragma unroll
                for (int i = 0; i < R; ++i) {
                    Point<T, 2>& note = notes[Shape::row(i)];
                    const bool keeper = threadIdx.x % LANES == 0;
                    Shares<T> row;
                    if (keeper && center) row = {note.at[0], note.at[1]};
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        if (Shape::column(j) < n_centers) row.add(rule, tile.at[i][j], T(1));
#pragma unroll
                    for (int step = LANES / 2; step > 0; step /= 2)
                        row.add(rule, __shfl_xor_sync(ALL_LANES, row.nearest, step),
                                __shfl_xor_sync(ALL_LANES, row.shares, step));
                    if (keeper) note = {{row.nearest, row.shares}};
                }
                if (turn < 0) continue;
                __syncthreads();
                if (threadIdx.x < Shape::ROWS) {
                    Point<T, 2>& note = notes[threadIdx.x];
                    const bool real = threadIdx.x < count;
                    const double* weight = weights && real ? weights + first + threadIdx.x : nullptr;
                    if (real)
                        objectives[threadIdx.x] += rule.objective(note.at[0], note.at[1]) * (weight ? *weight : 1.0);
                    note.at[1] = real ? rule.factor(note.at[1], weight) : T(Power::NO_PULL);
                }
                __syncthreads();
            }

            T top[4] = {Power::LOWEST, Power::LOWEST, Power::LOWEST, Power::LOWEST};
#pragma unroll
            for (int i = 0; i < R; ++i) {
                const Point<T, 2> note = notes[Shape::row(i)];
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
            add_pulls(memory.pulls, rows + first * d, count, d, centers + i64(center) * d, n_centers, units,
                      first > range.begin, out + i64(center) * (d + 1));
        }
    }
    const double objective = block_reduce(objectives[threadIdx.x], Plus());
    if (threadIdx.x == 0) out[i64(k) * (d + 1)] = objective;
}

// Turns (n, k) squared distances into memberships, in place. `lanes` threads share a row.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS) to_memberships(T* values, i64 n, i64 k, i64 lanes, double m) {
    const i64 row = global_thread() / lanes, columns = row < n ? k : 0;
    const int lane = threadIdx.x % int(lanes);
    const T exponent = 1 / (m - 1);
    T* own = values + lesser(row, n - 1) * k;
    T nearest = infinity<T>();
    for (i64 j = lane; j < columns; j += lanes) nearest = fmin(nearest, own[j]);
    nearest = warp_reduce(nearest, Least(), int(lanes));
    double shares = 0;
    for (i64 j = lane; j < columns; j += lanes) {
        const T plain = own[j] > nearest ? nearest / own[j] : T(1);
        shares += own[j] = m == 2 ? plain : exp2(exponent * log2(plain));
    }
    const T total = warp_reduce(shares, Plus(), int(lanes));
    for (i64 j = lane; j < columns; j += lanes) own[j] /= total;
}
