// The parts of the tensor-core screen that labels and neighbours share: rounding rows, and listing close candidates.
#include "screen_bounds.cuh"
#include "screen_tile.cuh"

// Rounds to 11 significant bits. Subnormal halves become 0, so nothing rests on how a card treats them.
__device__ __forceinline__ float nearest_half(float value) {
    return fabs(value) < 0x1p-14f ? 0.f : __uint_as_float(__float_as_uint(value) + 0x1000 & ~0x1fffu);
}

__device__ __forceinline__ unsigned half_bits(float rounded) {
    const unsigned bits = __float_as_uint(rounded);
    return rounded == 0 ? 0 : (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10);
}

// Writes row `place * stride % n` at each place, as `depth` halves, with its squared length and a bound on its
// rounding error. Places from n on fill up the last tile. 16 lanes share a row. Candidates raise `extremes`.
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
round_rows(const T* __restrict__ rows, i64 n, int d, i64 stride, const T* __restrict__ middle, double scale, int depth,
           unsigned* __restrict__ halves, float* __restrict__ squares, float* __restrict__ errors, int* extremes) {
    constexpr int LANES = SCREEN_DEPTH / 2;
    const i64 place = global_thread() / LANES;
    const T* row = rows + (stride == 1 ? place : place * stride % n) * d;
    const T factor = T(scale);
    float square = 0, lost = 0;
#pragma unroll 4
    for (int word = threadIdx.x % LANES; word < depth / 2; word += LANES) {
        unsigned pair = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int f = 2 * word + i;
            const float moved = place < n && f < d ? float((row[f] - middle[f]) * factor) : 0.f;
            const float value = fmin(fmax(moved, -CLAMP), CLAMP), rounded = nearest_half(value);
            square = fma(rounded, rounded, square);
            lost = fma(value - rounded, value - rounded, lost);
            pair |= half_bits(rounded) << 16 * i;
        }
        halves[first_word(place, depth) + word / LANES * STAGE_WORDS + word % LANES] = pair;
    }
    square = warp_reduce(square, Plus(), LANES), lost = warp_reduce(lost, Plus(), LANES);
    // The margins cover the rounding of the centring, of these sums, and of the bounds that use them.
    const float length = sqrt(square) * 1.001f, error = sqrt(lost) * 1.001f + length * 0x1p-20f + 0x1p-40f;
    if (threadIdx.x % LANES == 0) squares[place] = place < n ? square : ABSENT, errors[place] = error;
    if (!extremes) return;
    const float ratio = block_reduce(error / (length / 1.002f + SMALL_LENGTH), Greatest());
    const float longest = block_reduce(length, Greatest());
    if (threadIdx.x == 0)
        atomicMax(extremes + RATIO, __float_as_int(ratio)), atomicMax(extremes + LENGTH, __float_as_int(longest));
}

// Appends to each slot's list the candidates from `begin` to `end` whose estimate is at most its cutoff, in any order.
// `found` counts them, beyond the list's `width` too, and then the slot joins `overflowed`, if that is given.
// Slot s is query `listed[s]` of `*n_listed`; without a list it is query s of `n_slots`.
__global__ void __launch_bounds__(SCREEN_ROWS, 2)
collect_candidates(const unsigned* queries, const float* __restrict__ query_squares, const int* __restrict__ listed,
                   const int* __restrict__ n_listed, int n_slots, const unsigned* candidates,
                   const float* __restrict__ candidate_squares, int begin, int end, int depth,
                   const float* __restrict__ cutoffs, int width, int* found, int* __restrict__ numbers,
                   float* __restrict__ scores, int* __restrict__ overflowed, int* n_overflowed) {
    __shared__ int counts[SCREEN_ROWS];
    __shared__ float limits[SCREEN_ROWS];  // with any more, two blocks would not fit on a gaming card
    if (listed) n_slots = *n_listed;
    for (int top = blockIdx.x * SCREEN_ROWS; top < n_slots; top += gridDim.x * SCREEN_ROWS) {
        const auto query_of = [&](int place) {
            const int slot = lesser(top + place, n_slots - 1);
            return listed ? listed[slot] : slot;
        };
        const int own = top + threadIdx.x;
        limits[threadIdx.x] = own < n_slots ? cutoffs[own] - query_squares[query_of(threadIdx.x)] : -infinity<float>();
        counts[threadIdx.x] = own < n_slots ? found[own] : 0;
        ScreenTile tile;
        tile.sweep(queries, query_of, candidates, candidate_squares, begin, end, depth, [&](int first) {
#pragma unroll
            for (int i = 0; i < ScreenTile::ROWS; ++i) {
                const int place = ScreenTile::row(i);
                const float limit = limits[place];
                float least = tile.score(i, 0);
#pragma unroll
                for (int j = 1; j < ScreenTile::COLUMNS; ++j) least = fmin(least, tile.score(i, j));
                if (!(least <= limit)) continue;
                unsigned hits = 0;
#pragma unroll
                for (int j = 0; j < ScreenTile::COLUMNS; ++j) hits |= unsigned(tile.score(i, j) <= limit) << j;
#pragma unroll 1
                for (int at = atomicAdd(counts + place, __popc(hits)); hits && at < width; hits &= hits - 1, ++at) {
                    const int hit = __ffs(hits) - 1;
                    float score = 0;  // indexing the tile by a variable would push it out of the registers
#pragma unroll
                    for (int j = 0; j < ScreenTile::COLUMNS; ++j) score = j == hit ? tile.score(i, j) : score;
                    const i64 entry = i64(top + place) * width + at;
                    numbers[entry] = first + ScreenTile::column(hit);
                    if (scores) scores[entry] = score;
                }
            }
        });
        if (own >= n_slots) continue;
        found[own] = counts[threadIdx.x];
        if (overflowed && counts[threadIdx.x] > width) overflowed[atomicAdd(n_overflowed, 1)] = own;
    }
}
