// Exact nearest neighbours. No distance matrix is written: each query keeps its best candidates in a max-heap,
// ordered by distance and then by row number. A heap lies in shared memory, or else in its row of the result.
//
// Few features: rows are sorted along a Z-order curve and cut into chunks with bounding boxes, and groups of chunks
// have boxes too. A thread holds one query, and a block reads only the chunks that can still improve one of them.
// Many features: a block sweeps a tile of queries across all rows, and half a warp keeps each query's heap.
//
// How long a block takes depends on the data. So it counts its work, and pauses once it has spent its `budget`.
// Its entry of `progress` starts as 0, says where to go on in a later launch, and ends as FINISHED.
#include "tiles.cuh"

static_assert(Tile<float>::ROWS == BOX_ROWS && Tile<double>::ROWS == BOX_ROWS, "both searches share a grid");

constexpr int FINISHED = -1;
constexpr int GROUP_CHUNKS = BOX_ROWS / 2;  // their corners are as many as the rows of a chunk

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

    // The distance that a further candidate must not exceed. Nothing beats a full heap of copies.
    __device__ __forceinline__ T limit() const { return values[0] > 0 ? values[0] : T(-1); }

    __device__ __forceinline__ T offer(T value, int number) {
        if (nearer(value, number, values[0], numbers[0])) replace_top(count, value, number);
        return limit();
    }

    __device__ __forceinline__ void copy_into(const Heap& out) const {
        for (int i = 0; i < count; ++i) out.values[i] = values[i], out.numbers[i] = numbers[i];
    }

    // Writes the farthest entries, of the ranks `from` to `to`, to their places.
    __device__ __forceinline__ void sort_into(const Heap& out, int from, int to, bool root, double unit) {
        for (int last = count - 1 - from; last >= count - to; --last) {
            const T value = root ? sqrt(values[0]) : values[0];
            const int number = numbers[0];
            replace_top(last, values[last], numbers[last]);
            out.values[last] = unit == 1 ? value : T(value * unit), out.numbers[last] = number;
        }
    }
};

// boxes[chunk] holds each feature's least value, then each feature's greatest. A warp takes a chunk.
// Given those boxes as its rows, it bounds the groups.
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

// Goes 0, -1, +1, -2, ... from `home`, around the ends.
__device__ __forceinline__ int outward(int home, int turn, int count) {
    return (home + count + (turn & 1 ? ~(turn / 2) : turn / 2)) % count;
}

// Queries and rows are in curve order, and `*_names` give their former positions. `landing` is where each
// query falls among the rows, or null if the queries are the rows. Shared heaps end sorted; others do not.
template <typename T, int D, typename Metric>
__global__ void __launch_bounds__(BOX_ROWS, 4)
    search_chunks(const T* __restrict__ queries, const i64* __restrict__ query_names,
                  const T* __restrict__ query_boxes, i64 n_queries, const i64* __restrict__ landing,
                  const T* __restrict__ rows, const i64* __restrict__ row_names, const T* __restrict__ boxes,
                  const T* __restrict__ group_boxes, i64 n, i64 d, bool shared_heaps, i64 count, bool root,
                  double unit, T* distances, int* indices, const i64* __restrict__ blocks, i64 first_block,
                  int* progress, int budget, int chunk_work, int offer_work) {
    __shared__ Point<T, D> staged[BOX_ROWS];
    __shared__ int staged_names[BOX_ROWS];
    __shared__ unsigned in_reach[BOX_ROWS / WARP];
    const i64 block = blocks ? blocks[first_block + blockIdx.x] : first_block + blockIdx.x;
    const i64 query = lesser(block * BOX_ROWS + threadIdx.x, n_queries - 1);
    const bool real = block * BOX_ROWS + threadIdx.x < n_queries;
    const Point<T, D> point = load_point<T, D>(queries, query, d);
    const int own = landing ? -1 : int(query_names[query]);
    const Heap<T> result = Heap<T>::in_row(distances, indices, query_names[query], count);
    Heap<T> heap = result;
    if (shared_heaps) {
        heap.values = {dynamic_shared<T>() + threadIdx.x, BOX_ROWS};
        heap.numbers = {reinterpret_cast<int*>(dynamic_shared<T>() + count * BOX_ROWS) + threadIdx.x, BOX_ROWS};
    }
    const int resumed = progress[block];
    if (real && !resumed) heap.clear();
    if (real && resumed && shared_heaps) result.copy_into(heap);
    T worst = real ? heap.limit() : T(-1);

    // The first NEARBY turns go outward from the block's own chunk. Then whole groups go outward from its own group.
    constexpr int NEARBY = BOX_ROWS, TEST_WORK = BOX_ROWS * (6 * D + 20);
    const int n_chunks = int((n + BOX_ROWS - 1) / BOX_ROWS), n_groups = (n_chunks + GROUP_CHUNKS - 1) / GROUP_CHUNKS;
    const int home = int(landing ? lesser(landing[block * BOX_ROWS], n - 1) / BOX_ROWS : block);
    const auto group_at = [=](int turn) {
        return outward(home / GROUP_CHUNKS, (turn - NEARBY) / GROUP_CHUNKS, n_groups);
    };
    const auto chunk_at = [=](int turn) {
        return turn < NEARBY ? outward(home, turn, n_chunks) : group_at(turn) * GROUP_CHUNKS + turn % GROUP_CHUNKS;
    };
    const auto is_new = [=](int chunk) {
        const int ahead = (chunk - home + n_chunks) % n_chunks;
        return chunk < n_chunks && ahead >= NEARBY / 2 && ahead < n_chunks - NEARBY / 2;
    };
    const auto is_near = [&](const T* box, T reach) {
        const Point<T, D> low = load_point<T, D>(query_boxes, 2 * block, d);
        return gap<Metric>(low, load_point<T, D>(query_boxes, 2 * block + 1, d), box, d) <= reach;
    };
    const int turns = n_chunks <= NEARBY ? n_chunks : NEARBY + n_groups * GROUP_CHUNKS;
    const auto pause = [&](int turn) {
        if (real && shared_heaps) heap.copy_into(result);
        if (threadIdx.x == 0) progress[block] = turn;
    };
    for (int first = resumed, last; first < turns; first = last) {
        if (__syncthreads_or(budget < 0)) return pause(first);
        budget -= 4 * TEST_WORK;
        // Each thread tests one group, and then one chunk, against the box of all the block's queries.
        const T reach = block_reduce(worst, Greatest());
        if (first >= NEARBY && first % GROUP_CHUNKS == 0) {
            const int turn = first + threadIdx.x * GROUP_CHUNKS, untested = first + BOX_ROWS * GROUP_CHUNKS;
            const bool stops = turn >= turns || is_near(group_boxes + 2 * d * group_at(turn), reach);
            first = block_reduce(stops ? turn : untested, Least());
            if ((last = first) >= lesser(untested, turns)) continue;
        }
        last = lesser(turns, first < 4 ? 4 : first < NEARBY ? NEARBY : first - first % GROUP_CHUNKS + GROUP_CHUNKS);
        const int turn = first + threadIdx.x, tested = chunk_at(lesser(turn, last - 1));
        const bool near = turn < last && (turn < NEARBY || is_new(tested)) && is_near(boxes + 2 * d * tested, reach);
        const unsigned votes = __ballot_sync(ALL_LANES, near);
        if (threadIdx.x % WARP == 0) in_reach[threadIdx.x / WARP] = votes;
        __syncthreads();
        for (int warp = 0; warp < BOX_ROWS / WARP; ++warp)
            for (unsigned left = in_reach[warp]; left; left &= left - 1) {
                const int next = first + warp * WARP + __ffs(left) - 1;
                const i64 chunk = chunk_at(next);
                const bool wanted = gap<Metric>(point, point, boxes + 2 * d * chunk, d) <= worst;
                budget -= TEST_WORK;
                if (!__syncthreads_or(wanted)) continue;
                const int size = int(lesser<i64>(BOX_ROWS, n - chunk * BOX_ROWS));
                stage_points<T, D>(staged, rows, chunk * BOX_ROWS, size, d);
                if (threadIdx.x < size) staged_names[threadIdx.x] = int(row_names[chunk * BOX_ROWS + threadIdx.x]);
                if (__syncthreads_or(budget < 0) && next > resumed) return pause(next);
                int offers = 0;
                for (int i = 0; i < size && wanted; ++i) {
                    const T value = distance<Metric>(point, staged[i]);
                    if (value <= worst && staged_names[i] != own) worst = heap.offer(value, staged_names[i]), ++offers;
                }
                // At worst, each lane of a warp keeps the others waiting at rows of its own.
                budget -= chunk_work + lesser(WARP * offers, int(BOX_ROWS)) * offer_work;
            }
    }
    if (real && shared_heaps) heap.sort_into(result, 0, int(count), root, unit);
    if (threadIdx.x == 0) progress[block] = FINISHED;
}

// With `own`, the queries are the rows. So that few queries fill the GPU, the rows are cut into ranges of `span`,
// each with blocks and a result of its own. With `jobs`, each block reads its first query, the end of its queries,
// and its range of rows from there, and `slots` names each query's row of the result. The heaps end unsorted.
template <typename T, typename Metric>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 ? 2 : 1)
    search_tiles(const T* __restrict__ queries, i64 n_queries, const T* __restrict__ rows, i64 n, bool own, i64 span,
                 const i64* __restrict__ jobs, const i64* __restrict__ slots, i64 d, i64 count, T* distances,
                 int* indices, const i64* __restrict__ blocks, i64 first_block, int* progress, int budget,
                 int tile_work, int offer_work) {
    typedef Tile<T> Pairs;
    constexpr int R = sizeof(Pairs::at) / sizeof(Pairs::at[0]);
    __shared__ typename Pairs::Staging staging;
    __shared__ T worst[Pairs::ROWS];
    __shared__ i64 slot[Pairs::ROWS];
    __shared__ int* own_progress;  // here, as the registers are full
    const int block = int(blocks ? blocks[first_block + blockIdx.x] : first_block + blockIdx.x);
    const int across = int((n_queries + Pairs::ROWS - 1) / Pairs::ROWS), range = block / across;
    const int resumed = progress[block];
    const i64* job = jobs ? jobs + 4 * i64(block) : nullptr;
    const int first = job ? int(job[0]) : block % across * Pairs::ROWS;
    const auto heap_of = [&](int place) { return Heap<T>::in_row(distances, indices, slot[place], count); };
    const int n_own = int(job ? job[1] : n_queries) - first;
    if (threadIdx.x < Pairs::ROWS) worst[threadIdx.x] = T(-1);
    if (threadIdx.x < lesser(n_own, int(Pairs::ROWS))) {
        slot[threadIdx.x] = job ? slots[first + threadIdx.x] : range * n_queries + first + threadIdx.x;
        if (!resumed) heap_of(threadIdx.x).clear();
        worst[threadIdx.x] = heap_of(threadIdx.x).limit();
    }
    if (threadIdx.x == 0) own_progress = progress + block;

    const int lane = threadIdx.x % WARP;
    const unsigned own_half = lane < TILE_LANES ? 0xffffu : 0xffff0000u;
    const unsigned end = unsigned(job ? job[3] : lesser(n, (range + 1) * span));
    unsigned start = resumed ? resumed : unsigned(job ? job[2] : range * span);
    for (; !__syncthreads_or(budget < 0) && start < end; start += Pairs::COLUMNS) {
        Pairs tile;
        tile.template compute<Metric>(staging, queries + first * d, n_own, rows + start * d, end - start, d);
        unsigned hits = 0;  // a bit for each of this thread's pairs that may enter a heap
#pragma unroll
        for (int i = 0; i < R; ++i)
#pragma unroll
            for (int j = 0; j < Pairs::C; ++j)
                hits |= unsigned(tile.at[i][j] <= worst[Pairs::row(i)]) << (i * Pairs::C + j);
        // Hits soon become rare. The lanes that share some queries take turns with them.
        budget -= tile_work + TILE_LANES * __popc(hits) * offer_work;
        for (unsigned waiting; (waiting = __ballot_sync(ALL_LANES, hits != 0)) != 0;) {
            __syncwarp();
            if (__ffs(waiting & own_half) - 1 == lane)
                for (; hits; hits &= hits - 1) {
                    const int pair = __ffs(hits) - 1, place = Pairs::row(pair / Pairs::C);
                    const unsigned row = start + Pairs::column(pair % Pairs::C);
                    T value = 0;  // indexing the tile by a variable would push it out of the registers
#pragma unroll
                    for (int p = 0; p < R * Pairs::C; ++p)
                        value = p == pair ? tile.at[p / Pairs::C][p % Pairs::C] : value;
                    if (value <= worst[place] && row < end && !(own && row == first + place))
                        worst[place] = heap_of(place).offer(value, int(row));
                }
        }
    }
    if (threadIdx.x == 0) *own_progress = start < end ? int(start) : FINISHED;
}

// Joins the heaps of the ranges into one. A thread takes a query, and the entries `from` to `to` of all its heaps.
template <typename T>
__global__ void merge_ranges(const T* __restrict__ values, const int* __restrict__ numbers, i64 n_queries, i64 count,
                             T* distances, int* indices, i64 first_block, i64 from, i64 to) {
    const i64 query = first_block * blockDim.x + global_thread();
    if (query >= n_queries) return;
    Heap<T> heap = Heap<T>::in_row(distances, indices, query, count);
    if (!from) heap.clear();
    for (i64 range = from / count; range * count < to; ++range) {
        const i64 first = (range * n_queries + query) * count, stop = lesser(count, to - range * count);
        for (i64 at = greater<i64>(from - range * count, 0); at < stop; ++at)
            heap.offer(values[first + at], numbers[first + at]);
    }
}

// Turns heaps into results. A thread takes a query.
template <typename T>
__global__ void sort_heaps(i64 n_queries, i64 count, bool root, double unit, T* distances, int* indices,
                           i64 first_block, int from, int to) {
    const i64 query = first_block * blockDim.x + global_thread();
    if (query >= n_queries) return;
    Heap<T> heap = Heap<T>::in_row(distances, indices, query, count);
    heap.sort_into(heap, from, to, root, unit);
}

// A hash of each row, for finding copies. A thread takes a row.
template <typename T>
__global__ void fingerprint_rows(const T* __restrict__ rows, i64 n, i64 d, u64* __restrict__ prints) {
    const i64 row = global_thread();
    if (row >= n) return;
    u64 print = 0;
    for (i64 f = 0; f < d; ++f) {
        const T value = rows[row * d + f];
        print += value == 0 ? 1 : bits_of(value);  // -0.0 equals 0.0
        print = (print ^ print >> 32) * 0xbf58476d1ce4e5b9ull;
        print = (print ^ print >> 29) * 0x94d049bb133111ebull;
    }
    prints[row] = print;
}
