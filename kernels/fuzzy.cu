// A fused step of fuzzy c-means for few features, and memberships. fuzzy.cuh describes the sums.
//
// A thread keeps a few centres and their sums in registers. Adjacent lanes that hold different centres form a
// group, which takes one row at a time and adds up its shares by shuffles. So each difference is taken once, for
// both the distance and the sum. Each warp stages its own rows, and the block meets only to add up a run.
#include "fuzzy.cuh"

// `size` adjacent lanes of a warp.
struct Group {
    int place, size;

    __device__ __forceinline__ Group(int size) : place(threadIdx.x % WARP % size), size(size) {}

    // The whole warp calls these, and all get their group's result. No value of a sum may be infinite.
    template <typename T>
    __device__ __forceinline__ T sum(T value) const {
        return reduce(value, [](T own, T other, bool inside) { return fma(other, T(inside), own); });
    }

    template <typename T>
    __device__ __forceinline__ T least(T value) const {
        return reduce(value, [](T own, T other, bool inside) { return inside ? fmin(own, other) : own; });
    }

private:
    template <typename T, typename Op>
    __device__ __forceinline__ T reduce(T value, Op op) const {
#pragma unroll
        for (int step = WARP / 2; step > 0; step /= 2)
            value = op(value, __shfl_down_sync(ALL_LANES, value, step), place + step < size);
        return __shfl_sync(ALL_LANES, value, threadIdx.x % WARP - place);
    }
};

// Sums in units of 2^top.
template <typename T, int N>
struct Scaled {
    T top, at[N];

    __device__ __forceinline__ void clear(T new_top) {
        top = new_top;
#pragma unroll
        for (int f = 0; f < N; ++f) at[f] = 0;
    }

    // Makes room for a term of 2^level, and for somewhat larger ones.
    __device__ __forceinline__ void cover(T level) {
        const T raised = level > top ? ceil(level) + 4 : top, factor = exp2(top - raised);
        top = raised;
#pragma unroll
        for (int f = 0; f < N; ++f) at[f] *= factor;
    }
};

template <typename T, int D, bool NOTED>
struct Puller {
    static constexpr int BYTES = sizeof(Point<T, D>), WARPS = TILE_THREADS / WARP;
    static constexpr int HELD = sizeof(T) == 4 ? FUZZY_HELD_FLOATS : FUZZY_HELD_DOUBLES;
    static constexpr int C = FUZZY_CENTERS * D <= HELD ? FUZZY_CENTERS : HELD / D;
    static constexpr int ROWS = BYTES <= 16 ? 128 : BYTES <= 64 ? 64 : 32;  // that a warp stages
    static constexpr int PART = BYTES <= 16 ? D : 16 / sizeof(T);
    static constexpr T LOWEST = Rule<T, false>::LOWEST;

    struct Staging {
        Point<T, PART> parts[D / PART][ROWS];  // groups read adjacent rows, which then lie in different banks
        Point<T, 2> notes[NOTED ? ROWS : 1];
        T weights[ROWS];
    };
    union Memory {
        Staging of_warp[WARPS];
        T sums[WARPS][D + 2][WARP];
    };

    const T* rows;
    const double* weights;
    const Point<T, 2>* notes;
    int d, first_center, k;
    int warp;
    Group group;
    int n_groups, own_group;  // in the warp. Lanes that make no whole group are spare
    Point<T, D> centers[C];
    Scaled<T, D + 1> sums[C];
    Scaled<T, 1> objective;

    __device__ __forceinline__ int center(int lane, int c) const { return first_center + lane * C + c; }
    __device__ __forceinline__ bool is_spare() const { return own_group == n_groups; }
    __device__ __forceinline__ int tile_rows() const { return ROWS - ROWS % n_groups; }

    __device__ __forceinline__ void hold(const T* all_centers) {
#pragma unroll
        for (int c = 0; c < C; ++c) {
            centers[c] = load_point<T, D>(all_centers, lesser(center(group.place, c), k - 1), d);
            if (center(group.place, c) >= k) centers[c].at[0] = infinity<T>();  // it gets no share
        }
    }

    // Calls visit(offsets, squares, place) for this group's rows among `count` from `first` on.
    // Places past the end repeat the last row, with no weight. QUICK stages weights' roots, and else their logs.
    template <bool QUICK, typename Visit>
    __device__ __forceinline__ void sweep(Staging& staging, i64 first, int count, Visit visit) {
        for (int top = warp * tile_rows(); top < count; top += WARPS * tile_rows()) {
            __syncwarp();
#pragma unroll
            for (int turn = 0; turn < ROWS / WARP; ++turn) {
                const int place = turn * WARP + threadIdx.x % WARP;
                const i64 row = first + lesser(top + place, count - 1);
                const Point<T, D> point = load_point<T, D>(rows, row, d);
#pragma unroll
                for (int part = 0; part < D / PART; ++part) {
                    Point<T, PART> values;
#pragma unroll
                    for (int f = 0; f < PART; ++f) values.at[f] = point.at[part * PART + f];
                    staging.parts[part][place] = values;
                }
                T weight = QUICK ? T(1) : T(0);
                if (weights) weight = QUICK ? root_of<T>(weights[row]) : log2_of<T>(weights[row]);
                staging.weights[place] = top + place < count ? weight : QUICK ? T(0) : -infinity<T>();
                if (NOTED) staging.notes[place] = notes[row];
            }
            __syncwarp();
            const int size = lesser(tile_rows(), count - top), own = is_spare() ? 0 : own_group;
#pragma unroll(QUICK && BYTES <= 16 ? 2 : 1)
            for (int start = 0; start < size; start += n_groups) {
                Point<T, D> offsets[C];
                T squares[C] = {};
#pragma unroll
                for (int part = 0; part < D / PART; ++part) {
                    const Point<T, PART> values = staging.parts[part][start + own];
#pragma unroll
                    for (int f = 0; f < PART; ++f)
#pragma unroll
                        for (int c = 0; c < C; ++c) {
                            const T offset = values.at[f] - centers[c].at[part * PART + f];
                            offsets[c].at[part * PART + f] = offset;
                            squares[c] = fma(offset, offset, squares[c]);
                        }
                }
                visit(offsets, squares, start + own);
            }
        }
    }

    __device__ __forceinline__ void add(int c, T pull, const Point<T, D>& offset) {
#pragma unroll
        for (int f = 0; f < D; ++f) sums[c].at[f] = fma(pull, offset.at[f], sums[c].at[f]);
        sums[c].at[D] += pull;
    }

    __device__ __forceinline__ void clear(T top) {
#pragma unroll
        for (int c = 0; c < C; ++c) sums[c].clear(top);
        objective.clear(top);
    }

    // With m = 2, u is 1 / square over the sum of those. This guards against nothing as it goes. It returns false
    // to the whole warp if a row lay on a centre, or some pulls were too small to be sure of.
    __device__ __forceinline__ bool sum_quickly(Staging& staging, i64 first, int count) {
        clear(0);
        T greatest = 0;
        sweep<true>(staging, first, count, [&](const Point<T, D>(&offsets)[C], const T(&squares)[C], int place) {
            T shares[C], total;
#pragma unroll
            for (int c = 0; c < C; ++c) {
                shares[c] = quotient(T(1), squares[c]);
                total = c ? total + shares[c] : shares[c];
            }
            total = NOTED ? quotient(staging.notes[place].at[1], staging.notes[place].at[0]) : group.sum(total);
            const T root = staging.weights[place], factor = quotient(root, total);
            greatest = fmax(greatest, total);
            objective.at[0] = fma(root, factor, objective.at[0]);
#pragma unroll
            for (int c = 0; c < C; ++c) add(c, (shares[c] * factor) * (shares[c] * factor), offsets[c]);
        });
        const bool has_rows = warp * tile_rows() + own_group < count && !is_spare();
        bool sure = greatest < T(1e36);  // a sum that is NaN fails below
#pragma unroll
        for (int c = 0; c < C; ++c) {
            sure &= sums[c].at[D] > T(1e-18) || center(group.place, c) >= k;
            if (!has_rows) sums[c].clear(LOWEST);
        }
        return __all_sync(ALL_LANES, sure || !has_rows);
    }

    // For any m, in logarithms and relative to the nearest centre.
    __device__ __forceinline__ void sum_safely(Staging& staging, i64 first, int count, const Rule<T, false>& rule) {
        clear(LOWEST);
        sweep<false>(staging, first, count, [&](const Point<T, D>(&offsets)[C], const T(&squares)[C], int place) {
            T nearest = squares[0], levels[C], shares;
#pragma unroll
            for (int c = 1; c < C; ++c) nearest = fmin(nearest, squares[c]);
            nearest = NOTED ? staging.notes[place].at[0] : group.least(nearest);
#pragma unroll
            for (int c = 0; c < C; ++c) {
                // The quick logarithm has an absolute error, which a huge exponent must not turn into a share above 1.
                const T excess = fmax(quick_log2(quotient(squares[c], nearest)), T(0));
                levels[c] = squares[c] > nearest ? excess : T(0);
                const T share = exp2(-rule.exponent * levels[c]);
                shares = c ? shares + share : share;
            }
            shares = NOTED ? staging.notes[place].at[1] : group.sum(shares);
            const T log_shares = fmax(quick_log2(shares), T(0));
            const T factor = fma(-rule.m, log_shares, staging.weights[place]);
            // The row adds nearest * 2^cost to J.
            const T cost = factor + log_shares, cost_level = cost + quick_log2(nearest);
            bool rises = cost_level > objective.top;
#pragma unroll
            for (int c = 0; c < C; ++c) {
                levels[c] = fma(-1 - rule.exponent, levels[c], factor);
                rises |= levels[c] > sums[c].top;
            }
            if (rises) {
#pragma unroll
                for (int c = 0; c < C; ++c) sums[c].cover(levels[c]);
                objective.cover(cost_level);
            }
            const T most = sizeof(T) == 4 ? 126 : 1022;  // only a nearest square of 0 goes beyond it
            objective.at[0] = fma(nearest, exp2(fmin(cost - objective.top, most)), objective.at[0]);
#pragma unroll
            for (int c = 0; c < C; ++c) add(c, exp2(levels[c] - sums[c].top), offsets[c]);
        });
    }

    // Adds up the block's sums in T, so that each cell of `out` takes one float64 operation.
    __device__ __forceinline__ void flush(Memory& memory, double* out, bool written) {
#pragma unroll
        for (int c = 0; c < C; ++c) {
#pragma unroll 1
            for (int step = 1; step < n_groups; step *= 2) {
                // Group 0 ends with the warp's sums. What the others end with is not read.
                const bool adds = own_group + step < n_groups;
                const T their_top = __shfl_down_sync(ALL_LANES, sums[c].top, step * group.size);
                const T top = adds ? fmax(sums[c].top, their_top) : sums[c].top;
                const T ours = exp2(sums[c].top - top), theirs = exp2(their_top - top);
                sums[c].top = top;
#pragma unroll
                for (int f = 0; f <= D; ++f) {
                    const T other = __shfl_down_sync(ALL_LANES, sums[c].at[f], step * group.size);
                    if (adds) sums[c].at[f] = fma(other, theirs, sums[c].at[f] * ours);
                }
            }
            __syncthreads();
#pragma unroll
            for (int f = 0; f <= D; ++f) memory.sums[warp][f][threadIdx.x % WARP] = sums[c].at[f];
            memory.sums[warp][D + 1][threadIdx.x % WARP] = sums[c].top;
            __syncthreads();
#pragma unroll 1
            for (int cell = threadIdx.x; cell < group.size * (d + 1); cell += TILE_THREADS) {
                const int lane = cell / (d + 1), f = cell % (d + 1);
                if (center(lane, c) >= k) break;
                T top = LOWEST, sum = 0;
                for (int w = 0; w < WARPS; ++w) top = fmax(top, memory.sums[w][D + 1][lane]);
#pragma unroll 1
                for (int w = 0; w < WARPS; ++w)
                    sum = fma(memory.sums[w][f < d ? f : D][lane], exp2(memory.sums[w][D + 1][lane] - top), sum);
                double& total = out[i64(center(lane, c)) * (d + 1) + f];
                total = ldexp(double(sum), int(top)) + (written ? total : 0.0);
            }
        }
        const bool counts = group.place == 0 && !is_spare();
        const double cost = block_reduce(counts ? ldexp(double(objective.at[0]), int(objective.top)) : 0.0, Plus());
        double& total = out[i64(k) * (d + 1)];
        if (threadIdx.x == 0 && first_center == 0) total = cost + (written ? total : 0.0);
    }
};

// A group has `lanes` lanes. The grid's z, from `first_chunk` on, counts chunks of as many centres as those hold.
template <typename T, int D, bool NOTED>
__global__ void __launch_bounds__(TILE_THREADS, sizeof(T) == 4 && D <= 4 ? 2 : 1)
fuzzy_step_points(const T* __restrict__ rows, const i64* spans, const double* __restrict__ weights, i64 n, int d,
                  i64 range_rows, i64 first_block, i64 from, i64 to, double* partials, i64 first_range, i64 n_ranges,
                  const i64* status, int k, const T* __restrict__ batch, double m, const T* __restrict__ notes,
                  int first_chunk, int lanes) {
    typedef Puller<T, D, NOTED> Own;
    __shared__ typename Own::Memory memory;
    if (is_frozen(status)) return;
    const Slice slice(table_rows(n, spans), range_rows, first_block, from, to);
    rows += table_begin(spans) * d;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);  // shows the compiler that its lanes agree
    Own own{rows, weights, reinterpret_cast<const Point<T, 2>*>(notes) + (NOTED ? blockIdx.y * n : 0),
            d, NOTED ? int(first_chunk + blockIdx.z) * lanes * Own::C : 0, k,
            warp, Group(lanes), WARP / lanes, int(threadIdx.x % WARP) / lanes};
    own.hold(batch + i64(blockIdx.y) * k * d);
    Rule<T, false> rule(m);
    // Otherwise the compiler converts them from float64 anew for each row.
    rule.m = __shfl_sync(ALL_LANES, rule.m, 0), rule.exponent = __shfl_sync(ALL_LANES, rule.exponent, 0);
    typename Own::Staging& staging = memory.of_warp[warp];
    // Within a run, a thread adds about FUZZY_RUN terms in T.
    const int run = Own::WARPS * own.tile_rows() * (FUZZY_RUN * own.n_groups / own.tile_rows());
    for (i64 first = slice.begin; first < slice.end; first += run) {
        const int count = slice.rows_from(first, run);
        if (m != 2 || !own.sum_quickly(staging, first, count)) own.sum_safely(staging, first, count, rule);
        double* out = own_partial(partials, first_range + first_block, n_ranges, i64(k) * (d + 1) + 1);
        own.flush(memory, out, from || first > slice.begin);
    }
}

// Takes the centres `from` to `to` into the Shares of the rows, from block `first_block` on.
template <typename T, int D, bool M_IS_TWO>
__global__ void __launch_bounds__(TILE_THREADS, 2)
note_shares_points(const T* __restrict__ rows, const i64* spans, i64 n, int d, i64 first_block, int from, int to,
                   const i64* status, int k, const T* __restrict__ batch, double m, T* notes) {
    typedef PointRows<T, D> Shape;
    __shared__ typename Shape::Staging staging;
    if (is_frozen(status)) return;
    const Rule<T, M_IS_TWO> rule(m);
    const i64 first = (first_block + blockIdx.x) * Shape::ROWS;
    const int count = int(lesser<i64>(Shape::ROWS, table_rows(n, spans) - first));
    if (count <= 0) return;
    rows += table_begin(spans) * d;
    Point<T, 2>* own = reinterpret_cast<Point<T, 2>*>(notes) + blockIdx.y * n + first;
    Shares<T> shares[Shape::P];
#pragma unroll
    for (int p = 0; p < Shape::P; ++p)
        if (from && Shape::row(p) < count) shares[p] = {own[Shape::row(p)].at[0], own[Shape::row(p)].at[1]};
    Shape().sweep(staging, false, rows + first * d, count, d, batch + (i64(blockIdx.y) * k + from) * d, to - from,
                  [&](int p, int, T square) { shares[p].add(rule, square, T(1)); });
#pragma unroll
    for (int p = 0; p < Shape::P; ++p)
        if (Shape::row(p) < count) own[Shape::row(p)] = {{shares[p].nearest, shares[p].shares}};
}

// Turns (n, k) squared distances into memberships, in place. `lanes` threads share a row. `power` is 1 / (m - 1).
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
to_memberships(T* values, i64 n, i64 k, i64 lanes, bool is_two, double power) {
    const i64 row = global_thread() / lanes, columns = row < n ? k : 0;
    const int lane = threadIdx.x % int(lanes);
    const T exponent = power;
    T* own = values + lesser(row, n - 1) * k;
    T nearest = infinity<T>();
    for (i64 j = lane; j < columns; j += lanes) nearest = fmin(nearest, own[j]);
    nearest = warp_reduce(nearest, Least(), int(lanes));
    LongSum<T> shares;
    for (i64 j = lane; j < columns; j += lanes) {
        const T plain = own[j] > nearest ? nearest / own[j] : T(1);
        shares += own[j] = is_two ? plain : exp2(exponent * log2(plain));
    }
    const T total = warp_reduce(shares.value, Plus(), int(lanes));
    for (i64 j = lane; j < columns; j += lanes) own[j] /= total;
}
