// Exact nearest neighbours. No distance matrix is written: each query keeps its best candidates in a max-heap,
// ordered by distance and then by row number. A heap lies in shared memory, or else in its row of the result.
//
// Few features: rows are sorted along a Z-order curve and cut into chunks with bounding boxes. A thread holds
// one query, and a block reads only the chunks that can still improve one of its queries.
// Many features: a block sweeps a tile of queries across all rows, and half a warp keeps each query's heap.
#include "tiles.cuh"

static_assert(Tile<float>::ROWS == BOX_ROWS && Tile<double>::ROWS == BOX_ROWS, "both searches share a grid");

template <typename T>
struct Strided {
    T* first;
    int stride;

    __device__ __forceinline__ T& operator[](int i) const { return first[i * stride]; }
};

template <typename T>
struct Heap {
    Strided<T> values;
    Strided<int> numbers;
    int count;

    static __device__ __forceinline__ Heap in_row(T* distances, int* indices, i64 row, i64 count) {
        return {{distances + row * count, 1}, {indices + row * count, 1}, int(count)};
    }

    static __device__ __forceinline__ bool nearer(T value, int number, T other, int other_number) {
        return value < other || (value == other && number < other_number);
    }

    __device__ __forceinline__ void clear() {
        for (int i = 0; i < count; ++i) values[i] = infinity<T>(), numbers[i] = 0x7fffffff;
    }

    __device__ __forceinline__ void replace_top(int size, T value, int number) {
        int hole = 0;
        while (hole < size / 2) {
            int child = 2 * hole + 1;
            child += child + 1 < size && nearer(values[child], numbers[child], values[child + 1], numbers[child + 1]);
            if (nearer(values[child], numbers[child], value, number)) break;
            values[hole] = values[child], numbers[hole] = numbers[child];
            hole = child;
        }
        values[hole] = value, numbers[hole] = number;
    }

    // Returns the distance that a further candidate must not exceed. Nothing beats a full heap of copies.
    __device__ __forceinline__ T offer(T value, int number) {
        if (nearer(value, number, values[0], numbers[0])) replace_top(count, value, number);
        return values[0] > 0 ? values[0] : T(-1);
    }

    __device__ __forceinline__ void sort_into(const Heap& out, bool root, double unit) {
        for (int last = count - 1; last >= 0; --last) {
            const T value = values[0];
            const int number = numbers[0];
            replace_top(last, values[last], numbers[last]);
            out.values[last] = T((root ? sqrt(value) : value) * unit), out.numbers[last] = number;
        }
    }
};

// boxes[chunk] holds each feature's least value, then each feature's greatest. A warp takes a chunk.
template <typename T>
__global__ void bound_chunks(const T* __restrict__ rows, i64 n, i64 d, T* __restrict__ boxes) {
    const i64 chunk = blockIdx.x, stop = lesser(n, (chunk + 1) * BOX_ROWS);
    for (int f = 0; f < d; ++f) {
        T low = infinity<T>(), high = -low;
        for (i64 row = chunk * BOX_ROWS + threadIdx.x; row < stop; row += WARP)
            low = lesser(low, rows[row * d + f]), high = greater(high, rows[row * d + f]);
        low = warp_reduce(low, Least()), high = warp_reduce(high, Greatest());
        if (threadIdx.x == 0) boxes[2 * chunk * d + f] = low, boxes[(2 * chunk + 1) * d + f] = high;
    }
}

// Each row's place on the Z-order curve through the cube that starts at `corner` and has sides of 1 / `scale`.
template <typename T>
__global__ void curve_positions(const T* __restrict__ rows, i64 n, i64 d, const double* __restrict__ corner,
                                double scale, u64* __restrict__ positions) {
    const i64 row = global_thread();
    if (row >= n) return;
    const int bits = lesser(48, 63 / int(d));
    const double cells = double(1ull << bits);
    u64 position = 0;
    for (int f = 0; f < d; ++f) {
        const u64 cell = u64(lesser(greater((rows[row * d + f] - corner[f]) * scale * cells, 0.0), cells - 1));
        for (int bit = 0; bit < bits; ++bit) position |= (cell >> bit & 1) << (bit * d + f);
    }
    positions[row] = position;
}

// The sum runs as in a distance, and rounding is monotonic, so it never exceeds a distance between the boxes.
template <typename Metric, typename T, int D>
__device__ __forceinline__ T gap(const Point<T, D>& low, const Point<T, D>& high, const T* __restrict__ box, i64 d) {
    T sum = 0;
#pragma unroll
    for (int f = 0; f < D; ++f)
        if (f < d) sum = Metric::add(sum, greater(greater(box[f] - high.at[f], low.at[f] - box[d + f]), T(0)), T(0));
    return sum;
}

// Queries and rows are in curve order, and `*_names` give their former positions. `landing` is where each
// query falls among the rows, or null if the queries are the rows.
template <typename T, int D, typename Metric>
__global__ void __launch_bounds__(BOX_ROWS, 4)
    search_chunks(const T* __restrict__ queries, const i64* __restrict__ query_names,
                  const T* __restrict__ query_boxes, i64 n_queries, const i64* __restrict__ landing,
                  const T* __restrict__ rows, const i64* __restrict__ row_names, const T* __restrict__ boxes, i64 n,
                  bool shared_heaps, i64 first_block, i64 d, i64 count, bool root, double unit, T* distances,
                  int* indices) {
    __shared__ Point<T, D> staged[BOX_ROWS];
    __shared__ int staged_names[BOX_ROWS];
    __shared__ unsigned in_reach[BOX_ROWS / WARP];
    const i64 block = first_block + blockIdx.x, query = lesser(block * BOX_ROWS + threadIdx.x, n_queries - 1);
    const bool real = block * BOX_ROWS + threadIdx.x < n_queries;
    const Point<T, D> point = load_point<T, D>(queries, query, d);
    const int own = landing ? -1 : int(query_names[query]);
    const Heap<T> result = Heap<T>::in_row(distances, indices, query_names[query], count);
    Heap<T> heap = result;
    if (shared_heaps) {
        heap.values = {dynamic_shared<T>() + threadIdx.x, BOX_ROWS};
        heap.numbers = {reinterpret_cast<int*>(dynamic_shared<T>() + count * BOX_ROWS) + threadIdx.x, BOX_ROWS};
    }
    if (real) heap.clear();
    T worst = real ? infinity<T>() : T(-1);

    // Chunks take turns outward from the block's own: 0, -1, +1, -2, ..., around the ends.
    const int n_chunks = int((n + BOX_ROWS - 1) / BOX_ROWS);
    const int first_chunk = int(landing ? lesser(landing[block * BOX_ROWS], n - 1) / BOX_ROWS : block);
    const auto chunk_at = [=](int turn) { return (first_chunk + n_chunks + (turn & 1 ? ~(turn / 2) : turn / 2)) % n_chunks; };
    for (int first = 0, batch = 4; first < n_chunks; first += batch, batch = BOX_ROWS) {
        // Each thread tests one chunk against the box of all the block's queries.
        const T reach = block_reduce(worst, Greatest());
        bool near = threadIdx.x < batch && first + threadIdx.x < n_chunks;
        if (near) {
            const Point<T, D> low = load_point<T, D>(query_boxes, 2 * block, d);
            const Point<T, D> high = load_point<T, D>(query_boxes, 2 * block + 1, d);
            near = gap<Metric>(low, high, boxes + 2 * d * chunk_at(first + threadIdx.x), d) <= reach;
        }
        const unsigned votes = __ballot_sync(ALL_LANES, near);
        if (threadIdx.x % WARP == 0) in_reach[threadIdx.x / WARP] = votes;
        __syncthreads();
        for (int warp = 0; warp < BOX_ROWS / WARP; ++warp)
            for (unsigned left = in_reach[warp]; left; left &= left - 1) {
                const i64 chunk = chunk_at(first + warp * WARP + __ffs(left) - 1);
                const bool wanted = gap<Metric>(point, point, boxes + 2 * d * chunk, d) <= worst;
                if (!__syncthreads_or(wanted)) continue;
                const int size = int(lesser<i64>(BOX_ROWS, n - chunk * BOX_ROWS));
                stage_points<T, D>(staged, rows, chunk * BOX_ROWS, size, d);
                if (threadIdx.x < size) staged_names[threadIdx.x] = int(row_names[chunk * BOX_ROWS + threadIdx.x]);
                __syncthreads();
                if (!wanted) continue;
                for (int i = 0; i < size; ++i) {
                    const T value = distance<Metric>(point, staged[i]);
                    if (value <= worst && staged_names[i] != own) worst = heap.offer(value, staged_names[i]);
                }
            }
    }
    if (real) heap.sort_into(result, root, unit);
}

// With `own`, the queries are the rows. So that few queries fill the GPU, the grid's y cuts the rows into
// ranges of `span`, each with a result of its own. With `jobs`, each block reads its first query, the end of
// its queries, and its range of rows from there, and `slots` names each query's row of the result.
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
    search_tiles(const T* __restrict__ queries, i64 n_queries, const T* __restrict__ rows, i64 n, bool own, i64 span,
                 i64 first_block, const i64* __restrict__ jobs, const i64* __restrict__ slots, i64 d, i64 count,
                 bool root, double unit, T* distances, int* indices) {
    typedef Tile<T> Pairs;
    constexpr int R = sizeof(Pairs::at) / sizeof(Pairs::at[0]);
    __shared__ typename Pairs::Staging staging;
    __shared__ T worst[Pairs::ROWS];
    __shared__ i64 slot[Pairs::ROWS];
    const i64* job = jobs ? jobs + 4 * i64(blockIdx.x) : nullptr;
    const i64 first = job ? job[0] : (first_block + blockIdx.x) * Pairs::ROWS;
    const auto heap_of = [&](int place) { return Heap<T>::in_row(distances, indices, slot[place], count); };
    if (job) n_queries = job[1];
    const bool keeps_query = threadIdx.x < Pairs::ROWS && first + threadIdx.x < n_queries;
    if (keeps_query) {
        slot[threadIdx.x] = job ? slots[first + threadIdx.x] : blockIdx.y * n_queries + first + threadIdx.x;
        heap_of(threadIdx.x).clear();
    }
    if (threadIdx.x < Pairs::ROWS) worst[threadIdx.x] = keeps_query ? infinity<T>() : T(-1);

    const int lane = threadIdx.x % WARP;
    const unsigned own_half = lane < TILE_LANES ? 0xffffu : 0xffff0000u;
    n = job ? job[3] : lesser(n, (blockIdx.y + 1) * span);
    for (i64 start = job ? job[2] : blockIdx.y * span; start < n; start += Pairs::COLUMNS) {
        Pairs tile;
        tile.template compute<Metric>(staging, queries + first * d, n_queries - first, rows + start * d, n - start, d);
        unsigned hits = 0;  // a bit for each of this thread's pairs that may enter a heap
#pragma unroll
        for (int i = 0; i < R; ++i)
#pragma unroll
            for (int j = 0; j < Pairs::C; ++j) hits |= unsigned(tile.at[i][j] <= worst[Pairs::row(i)]) << (i * Pairs::C + j);
        // Hits soon become rare. The lanes that share some queries take turns with them.
        for (unsigned waiting; (waiting = __ballot_sync(ALL_LANES, hits != 0)) != 0;) {
            __syncwarp();
            if (__ffs(waiting & own_half) - 1 == lane)
                for (; hits; hits &= hits - 1) {
                    const int pair = __ffs(hits) - 1, place = Pairs::row(pair / Pairs::C);
                    const i64 row = start + Pairs::column(pair % Pairs::C);
                    T value = 0;  // indexing the tile by a variable would push it out of the registers
#pragma unroll
                    for (int p = 0; p < R * Pairs::C; ++p) value = p == pair ? tile.at[p / Pairs::C][p % Pairs::C] : value;
                    if (value <= worst[place] && row < n && !(own && row == first + place))
                        worst[place] = heap_of(place).offer(value, int(row));
                }
        }
    }
    __syncthreads();
    if (keeps_query) heap_of(threadIdx.x).sort_into(heap_of(threadIdx.x), root, unit);
}

// Joins the sorted results of the ranges. A thread takes a query.
template <typename T>
__global__ void merge_ranges(const T* __restrict__ values, const int* __restrict__ numbers, i64 ranges,
                             i64 n_queries, i64 count, bool root, double unit, T* distances, int* indices) {
    const i64 query = global_thread();
    if (query >= n_queries) return;
    Heap<T> heap = Heap<T>::in_row(distances, indices, query, count);
    heap.clear();
    T worst = infinity<T>();
    for (i64 range = 0; range < ranges; ++range) {
        const i64 first = (range * n_queries + query) * count;
        for (i64 at = first; at < first + count && values[at] <= worst; ++at)
            worst = heap.offer(values[at], numbers[at]);
    }
    heap.sort_into(heap, root, unit);
}

// A hash of each row, for finding copies. A thread takes a row.
template <typename T>
__global__ void fingerprint_rows(const T* __restrict__ rows, i64 n, i64 d, u64* __restrict__ prints) {
    const i64 row = global_thread();
    if (row >= n) return;
    u64 print = 0;
    for (i64 f = 0; f < d; ++f) {
        const double value = rows[row * d + f];
        print += value == 0 ? 1 : u64(__double_as_longlong(value));  // -0.0 equals 0.0
        print = (print ^ print >> 32) * 0xbf58476d1ce4e5b9ull;
        print = (print ^ print >> 29) * 0x94d049bb133111ebull;
    }
    prints[row] = print;
}
