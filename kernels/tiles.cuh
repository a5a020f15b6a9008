// Distances as sums of direct differences: points in registers for few features, and a tile for many.
// Both add a pair's features in ascending order with the same instructions, so they give the same bits.
#pragma once
#include "common.cuh"

struct Squared {
    template <typename T>
    static __device__ __forceinline__ T add(T sum, T a, T b) { return fma(a - b, a - b, sum); }
};

struct Manhattan {
    template <typename T>
    static __device__ __forceinline__ T add(T sum, T a, T b) { return sum + fabs(a - b); }
};

// D values, D a power of two, aligned so that copying one takes the widest loads. Unused features are 0.
template <typename T, int D>
struct alignas(sizeof(T) * D < 16 ? sizeof(T) * D : 16) Point {
    T at[D];
};

// Whether rows of d values that begin at `rows` can be read as whole Points.
template <typename T, int D>
__device__ __forceinline__ bool holds_points(const T* rows, i64 d) {
    return d % D == 0 && reinterpret_cast<u64>(rows) % alignof(Point<T, D>) == 0;
}

// Features `first` to `first + D` of a row, `first` being a multiple of D.
template <typename T, int D>
__device__ __forceinline__ Point<T, D> load_point(const T* rows, i64 row, i64 d, i64 first = 0) {
    const T* source = rows + row * d + first;
    if (first < d && holds_points<T, D>(rows, d)) return *reinterpret_cast<const Point<T, D>*>(source);
    Point<T, D> point;
#pragma unroll
    for (int f = 0; f < D; ++f) point.at[f] = first + f < d ? source[f] : T(0);
    return point;
}

// The block copies `count` rows of d <= D features to shared memory. The caller sets barriers around it.
template <typename T, int D>
__device__ __forceinline__ void stage_points(Point<T, D>* staged, const T* rows, i64 first, int count, i64 d) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = load_point<T, D>(rows, first + i, d);
}

template <typename Metric, typename T, int D>
__device__ __forceinline__ T distance(const Point<T, D>& a, const Point<T, D>& b) {
    T sum = 0;
#pragma unroll
    for (int f = 0; f < D; ++f) sum = Metric::add(sum, a.at[f], b.at[f]);
    return sum;
}

// The same sum for any d, by one thread.
template <typename T>
__device__ __forceinline__ T squared_distance(const T* a, const T* b, i64 d) {
    T sum = 0;
    if (holds_points<T, 4>(a, d) && holds_points<T, 4>(b, d)) {
#pragma unroll 4
        for (int group = 0; group < int(d) / 4; ++group) {
            const Point<T, 4> ours = reinterpret_cast<const Point<T, 4>*>(a)[group];
            const Point<T, 4> theirs = reinterpret_cast<const Point<T, 4>*>(b)[group];
#pragma unroll
            for (int f = 0; f < 4; ++f) sum = Squared::add(sum, ours.at[f], theirs.at[f]);
        }
    } else {
#pragma unroll 8
        for (int f = 0; f < int(d); ++f) sum = Squared::add(sum, a[f], b[f]);
    }
    return sum;
}

// Where the rows of a tile begin. Offsets of consecutive rows fit an int, as d is at most 2^20. That saves registers.
struct Consecutive {
    __device__ __forceinline__ int operator()(int place, int d) const { return place * d; }
};

struct Picked {
    const int* numbers;
    __device__ __forceinline__ i64 operator()(int place, int d) const { return i64(numbers[place]) * d; }
};

constexpr int TILE_LANES = 16;  // the threads that share some left rows: half a warp

// Distances from ROWS left rows to COLUMNS right rows, for any d, by a block of TILE_THREADS threads.
// Thread t holds at[i][j] for left row `row(i)` and right row `column(j)` of the tile. Reduce along a
// left row with warp_reduce(value, op, LANES).
template <typename T, int R = 8, int LANES = TILE_LANES>
struct Tile {
    static constexpr int C = 4;
    static constexpr int ROWS = R * TILE_THREADS / LANES;
    static constexpr int COLUMNS = C * LANES;
    static_assert(R % 4 == 0, "rows are read four at a time");
    typedef Point<T, 4> Four;

    // Declare one as __shared__. Features lie across, so that a thread reads its rows in wide loads.
    struct Staging {
        Four left[TILE_DEPTH][ROWS / 4 + 1];
        Four right[TILE_DEPTH][COLUMNS / 4 + 1];
    };

    T at[R][C];

    static __device__ __forceinline__ int row(int i) { return threadIdx.x / LANES * R + i; }
    static __device__ __forceinline__ int column(int j) { return threadIdx.x % LANES * C + j; }

    // `left` and `right` point at the tile's first rows, and n_left, n_right >= 1 rows exist from there on.
    // Places past the end repeat the last row. The whole block calls it; it sets its own barriers.
    template <typename Metric, typename Picks = Consecutive>
    __device__ __forceinline__ void compute(Staging& staging, const T* left, i64 n_left, const T* right, i64 n_right,
                                            i64 d, Picks picks = {}) {
#pragma unroll
        for (int i = 0; i < R; ++i)
#pragma unroll
            for (int j = 0; j < C; ++j) at[i][j] = 0;

        Four next_left[ROWS / LOADED], next_right[1];
        fetch(next_left, left, n_left, d, 0, picks);
        fetch(next_right, right, n_right, d, 0, Consecutive());
        for (int first = 0; first < int(d); first += TILE_DEPTH) {
            __syncthreads();
            store(staging.left, next_left);
            store(staging.right, next_right);
            __syncthreads();
            if (first + TILE_DEPTH < int(d)) {  // these loads are in flight during the arithmetic
                fetch(next_left, left, n_left, d, first + TILE_DEPTH, picks);
                fetch(next_right, right, n_right, d, first + TILE_DEPTH, Consecutive());
            }
            const int depth = lesser(int(TILE_DEPTH), int(d) - first);
#pragma unroll 1
            for (int group = 0; group < depth; group += 2)  // more at once would spill registers
#pragma unroll
                for (int f = 0; f < 2; ++f) add_feature<Metric>(staging, group + f);
        }
    }

    // Combines each thread's value for its C columns over the whole block. `column_total` then gives any
    // column's result. A barrier must come between that and the next call.
    template <typename V, typename Op>
    static __device__ __forceinline__ void reduce_columns(V (&of_warp)[TILE_THREADS / WARP][COLUMNS], V (&value)[C],
                                                          Op op) {
#pragma unroll
        for (int j = 0; j < C; ++j) {
#pragma unroll
            for (int step = LANES; step < WARP; step *= 2)
                value[j] = op(value[j], __shfl_xor_sync(ALL_LANES, value[j], step));
            if (threadIdx.x % WARP < LANES) of_warp[threadIdx.x / WARP][column(j)] = value[j];
        }
        __syncthreads();
    }

    template <typename V, typename Op>
    static __device__ __forceinline__ V column_total(const V (&of_warp)[TILE_THREADS / WARP][COLUMNS], int place,
                                                     Op op) {
        V total = of_warp[0][place];
#pragma unroll
        for (int warp = 1; warp < TILE_THREADS / WARP; ++warp) total = op(total, of_warp[warp][place]);
        return total;
    }

private:
    static constexpr int LOADERS = TILE_DEPTH / 4;  // threads that read one row
    static constexpr int LOADED = TILE_THREADS / LOADERS;

    template <int N, typename Picks>
    static __device__ __forceinline__ void fetch(Four (&next)[N], const T* rows, i64 n, i64 d, int first, Picks picks) {
        const int last = int(lesser<i64>(n, N * LOADED)) - 1, feature = first + threadIdx.x % LOADERS * 4;
        const bool whole = feature < int(d) && holds_points<T, 4>(rows, d);
#pragma unroll
        for (int part = 0; part < N; ++part) {
            const T* source = rows + (picks(lesser<int>(part * LOADED + threadIdx.x / LOADERS, last), int(d)) + feature);
            if (whole) {
                next[part] = *reinterpret_cast<const Four*>(source);
            } else {
#pragma unroll
                for (int f = 0; f < 4; ++f) next[part].at[f] = feature + f < int(d) ? source[f] : T(0);
            }
        }
    }

    template <int WIDTH, int N>
    static __device__ __forceinline__ void store(Four (&staged)[TILE_DEPTH][WIDTH], const Four (&next)[N]) {
#pragma unroll
        for (int part = 0; part < N; ++part) {
            const int place = part * LOADED + threadIdx.x / LOADERS;
            if (4 * (WIDTH - 1) < LOADED && place >= 4 * (WIDTH - 1)) return;  // more loaders than rows
#pragma unroll
            for (int f = 0; f < 4; ++f)
                staged[threadIdx.x % LOADERS * 4 + f][place / 4].at[place % 4] = next[part].at[f];
        }
    }

    template <typename Metric>
    __device__ __forceinline__ void add_feature(const Staging& staging, int f) {
        const Four theirs = staging.right[f][threadIdx.x % LANES];
#pragma unroll
        for (int part = 0; part < R / 4; ++part) {
            const Four ours = staging.left[f][threadIdx.x / LANES * (R / 4) + part];
#pragma unroll
            for (int i = 0; i < 4; ++i)
#pragma unroll
                for (int j = 0; j < C; ++j)
                    at[part * 4 + i][j] = Metric::add(at[part * 4 + i][j], ours.at[i], theirs.at[j]);
        }
    }
};
