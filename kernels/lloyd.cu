// Assigning rows to their nearest centres, and summing by label without float atomics.
// A block takes one range of rows for one start, and writes that range's (k, d + 1) float64 sums: the
// weighted rows and, last, the weights.
#include "shapes.cuh"

template <typename T>
struct Closest {
    T best = infinity<T>();
    int label = 0;

    // Centres come in ascending order, so the lowest wins a tie.
    __device__ __forceinline__ void see(int center, T square) {
        label = square < best ? center : label;
        best = fmin(best, square);
    }

    __device__ __forceinline__ void merge_lane(int step) {
        const T their_best = __shfl_xor_sync(ALL_LANES, best, step);
        const int their_label = __shfl_xor_sync(ALL_LANES, label, step);
        if (their_best < best || (their_best == best && their_label < label)) label = their_label;
        best = fmin(best, their_best);
    }
};

// `run` calls found(row, closest) once for each of up to ROWS rows.
template <typename T, int SHAPE, bool TILED = SHAPE <= NARROW_TILE>
struct Assigner : PointRows<T, SHAPE> {
    typedef PointRows<T, SHAPE> Base;

    template <typename Found>
    __device__ __forceinline__ void run(typename Base::Staging& staging, bool staged, const T* rows, int count, i64 d,
                                        const T* centers, int k, Found found) {
        Closest<T> closest[Base::P];
        this->sweep(staging, staged, rows, count, d, centers, k,
                    [&](int p, int center, T square) { closest[p].see(center, square); });
#pragma unroll
        for (int p = 0; p < Base::P; ++p)
            if (Base::row(p) < count) found(Base::row(p), closest[p]);
    }
};

template <typename T, int SHAPE>
struct Assigner<T, SHAPE, true> : TileOf<T, SHAPE> {
    typedef TileOf<T, SHAPE> Base;
    static constexpr int LANES = Base::COLUMNS / Base::C, R = Base::ROWS * LANES / TILE_THREADS;

    template <typename Found>
    __device__ __forceinline__ void run(typename Base::Staging& staging, bool, const T* rows, int count, i64 d,
                                        const T* centers, int k, Found found) {
        Closest<T> closest[R];
        for (int first = 0; first < k; first += Base::COLUMNS) {
            this->template compute<Squared>(staging, rows, count, centers + first * d, k - first, d);
#pragma unroll
            for (int j = 0; j < Base::C; ++j) {
                const int center = first + Base::column(j);
                if (center >= k) break;
#pragma unroll
                for (int i = 0; i < R; ++i) closest[i].see(center, this->at[i][j]);
            }
        }
#pragma unroll
        for (int i = 0; i < R; ++i) {
#pragma unroll
            for (int step = LANES / 2; step > 0; step /= 2) closest[i].merge_lane(step);
            if (threadIdx.x % LANES == 0 && Base::row(i) < count) found(Base::row(i), closest[i]);
        }
    }
};

// Sums by label in dynamic shared memory, as cells[label][column]. A column holds one feature of every
// `groups`-th row and belongs to one thread, so nothing collides, whatever the labels: adjacent threads
// read adjacent values and update different banks.
struct LabelTable {
    double* cells;
    int k, width, groups, pitch;

    __device__ __forceinline__ LabelTable(i64 k, i64 d, i64 groups, i64 pitch)
        : cells(dynamic_shared<double>()), k(k), width(d + 1), groups(groups), pitch(pitch) {
        for (int i = threadIdx.x; i < k * pitch; i += TILE_THREADS) cells[i] = 0;
    }

    template <typename T>
    __device__ __forceinline__ void add(const T* __restrict__ rows, const double* __restrict__ weights,
                                        const int* labels, int count) {
        constexpr int BATCH = 8;
        const int d = width - 1;
        for (int column = threadIdx.x; column < groups * width; column += TILE_THREADS) {
            const int f = column % width;
            auto value_of = [&](int row) { return f < d && row < count ? rows[row * d + f] : T(1); };
            // Updates of a column follow one another, so the next batch's loads are in flight meanwhile.
            T next[BATCH];
#pragma unroll
            for (int b = 0; b < BATCH; ++b) next[b] = value_of(column / width + b * groups);
            for (int first = column / width; first < count; first += BATCH * groups) {
                double value[BATCH];
                int label[BATCH];
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    const int row = first + b * groups;
                    label[b] = row < count ? labels[row] : -1;
                    value[b] = next[b];
                    if (weights && row < count) value[b] *= weights[row];
                }
#pragma unroll
                for (int b = 0; b < BATCH; ++b) next[b] = value_of(first + (BATCH + b) * groups);
#pragma unroll
                for (int b = 0; b < BATCH; ++b)
                    if (label[b] >= 0) cells[label[b] * pitch + column] += value[b];
            }
        }
    }

    __device__ __forceinline__ void write(double* out) const {
        for (int i = threadIdx.x; i < k * width; i += TILE_THREADS) {
            const double* cell = cells + i / width * pitch + i % width;
            double sum = 0;
#pragma unroll 4
            for (int group = 0; group < groups; ++group) sum += cell[group * width];
            out[i] = sum;
        }
    }
};

// The fused step. Labels never leave shared memory, and the rows are read again from cache.
template <typename T, int SHAPE>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
lloyd_step(const T* __restrict__ rows, const double* __restrict__ weights, i64 n, int d, i64 range_rows,
           double* partials, i64 first_range, i64 n_ranges, const i64* status, int k, const T* __restrict__ batch,
           i64 groups, i64 pitch) {
    typedef Assigner<T, SHAPE> Shape;
    __shared__ typename Shape::Staging staging;
    __shared__ int labels[Shape::ROWS];
    if (is_frozen(status)) return;
    const Range range(n, range_rows);
    LabelTable table(k, d, groups, pitch);
    for (i64 first = range.begin; first < range.end; first += Shape::ROWS) {
        const int count = range.rows_from(first, Shape::ROWS);
        Shape shape;
        shape.run(staging, first > range.begin, rows + first * d, count, d,
                  batch + i64(blockIdx.y) * k * d, k,
                  [&](int row, const Closest<T>& closest) { labels[row] = closest.label; });
        __syncthreads();
        table.add(rows + first * d, weights ? weights + first : nullptr, labels, count);
        __syncthreads();
    }
    table.write(own_partial(partials, first_range, n_ranges, i64(k) * (d + 1)));
}

// A block a tile of rows. Writes (starts, n) labels and, if wanted, their squared distances.
template <typename T, int SHAPE>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
assign_rows(const T* __restrict__ rows, i64 n, i64 d, const i64* status, i64 k, const T* __restrict__ batch,
            int* __restrict__ labels, T* __restrict__ costs) {
    typedef Assigner<T, SHAPE> Shape;
    __shared__ typename Shape::Staging staging;
    if (is_frozen(status)) return;
    const Range range(n, Shape::ROWS);
    const i64 offset = blockIdx.y * n + range.begin;
    Shape shape;
    shape.run(staging, false, rows + range.begin * d, int(range.end - range.begin), d,
              batch + i64(blockIdx.y) * k * d, k, [&](int row, const Closest<T>& closest) {
                  labels[offset + row] = closest.label;
                  if (costs) costs[offset + row] = closest.best;
              });
}

// Sums stored values by stored labels, where the table fits. `start_stride` values separate two starts' rows.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
sum_in_table(const T* __restrict__ rows, const double* __restrict__ weights, i64 n, int d, i64 range_rows,
             double* partials, i64 first_range, i64 n_ranges, const i64* status, int k, i64 start_stride,
             const int* __restrict__ labels, i64 groups, i64 pitch) {
    constexpr int PIECE = 1 << 16;  // keeps the table's offsets within an int
    if (is_frozen(status)) return;
    const Range range(n, range_rows);
    LabelTable table(k, d, groups, pitch);
    __syncthreads();
    for (i64 first = range.begin; first < range.end; first += PIECE)
        table.add(rows + blockIdx.y * start_stride + first * d, weights ? weights + first : nullptr,
                  labels + blockIdx.y * n + first, range.rows_from(first, PIECE));
    __syncthreads();
    table.write(own_partial(partials, first_range, n_ranges, i64(k) * (d + 1)));
}

// The same for any k and d. A warp takes one label and SLAB * WARP features, finds that label's rows in the
// range by ballot, and adds them in registers in row order.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
sum_by_warps(const T* __restrict__ rows, const double* __restrict__ weights, i64 n, int d, i64 range_rows,
             double* partials, i64 first_range, i64 n_ranges, const i64* status, int k, i64 start_stride,
             const int* __restrict__ labels) {
    constexpr int BATCH = 4;
    if (is_frozen(status)) return;
    const Range range(n, range_rows);
    const int lane = threadIdx.x % WARP, warps = TILE_THREADS / WARP;
    const i64 slabs = (d + SLAB * WARP - 1) / (SLAB * WARP);
    rows += blockIdx.y * start_stride;
    labels += blockIdx.y * n;
    for (i64 task = i64(blockIdx.z) * warps + threadIdx.x / WARP; task < k * slabs; task += i64(gridDim.z) * warps) {
        const int label = task / slabs;
        const i64 feature = task % slabs * SLAB * WARP + lane;
        double sum[SLAB] = {}, mass = 0;
        for (i64 first = range.begin; first < range.end; first += BATCH * WARP) {
            bool matches[BATCH], any = false;
#pragma unroll
            for (int b = 0; b < BATCH; ++b) {
                const i64 row = first + b * WARP + lane;
                any |= matches[b] = row < range.end && labels[row] == label;
            }
            if (!__any_sync(ALL_LANES, any)) continue;
#pragma unroll
            for (int b = 0; b < BATCH; ++b) {
                for (unsigned rest = __ballot_sync(ALL_LANES, matches[b]); rest; rest &= rest - 1) {
                    const i64 row = first + b * WARP + __ffs(rest) - 1;
                    const double weight = weights ? weights[row] : 1.0;
                    T value[SLAB];
#pragma unroll
                    for (int s = 0; s < SLAB; ++s)
                        value[s] = feature + s * WARP < d ? rows[row * d + feature + s * WARP] : T(0);
#pragma unroll
                    for (int s = 0; s < SLAB; ++s) sum[s] = fma(weight, double(value[s]), sum[s]);
                    mass += weight;
                }
            }
        }
        double* out = own_partial(partials, first_range, n_ranges, i64(k) * (d + 1)) + i64(label) * (d + 1);
#pragma unroll
        for (int s = 0; s < SLAB; ++s)
            if (feature + s * WARP < d) out[feature + s * WARP] = sum[s];
        if (feature == 0) out[d] = mass;
    }
}
