// The main loop of the screen: 128 queries against tile after tile of 128 candidates, on the tensor cores.
//
// Four warps each hold 64 × 64 sums. Stages of 32 features pass through three buffers in shared memory, and the
// copies run two stages ahead, across the ends of tiles too. A staged row is four pieces of 16 bytes, swapped by
// its number so that the 8 rows of a matrix lie in different banks.
#pragma once
#include "tensor_cores.cuh"

// Rounded rows lie tile by tile, and within a tile stage by stage, so that the candidates are one stream.
// Two spare stages follow the last tile.
constexpr int STAGE_WORDS = SCREEN_ROWS * SCREEN_DEPTH / 2;

__device__ __forceinline__ i64 first_word(i64 row, int depth) {
    return row / SCREEN_ROWS * SCREEN_ROWS * (depth / 2) + row % SCREEN_ROWS * (SCREEN_DEPTH / 2);
}

struct ScreenTile {
    static constexpr int ROWS = 8, COLUMNS = 16;  // of a thread

    float sums[ROWS / 2][COLUMNS / 2][4];
    float squares[COLUMNS];  // the squared lengths of this thread's candidates

    static __device__ __forceinline__ int side() { return threadIdx.x / WARP % 2; }
    static __device__ __forceinline__ int row(int i) {
        return threadIdx.x / (2 * WARP) * 64 + threadIdx.x % WARP / 4 + 8 * i;
    }
    static __device__ __forceinline__ int column(int j) { return side() * 64 + threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2; }

    // The estimate of a squared distance, less the query's squared length.
    __device__ __forceinline__ float score(int i, int j) const {
        return fma(sums[i / 2][j / 2][i % 2 * 2 + j % 2], -2.f, squares[j]);
    }

    // Calls visit(first candidate) when each tile is ready. Rows hold `depth` halves, and query_of(place) is the
    // number of one of the block's queries. Candidates fill whole tiles. Shared memory is free afterwards.
    template <typename QueryOf, typename Visit>
    __device__ __forceinline__ void sweep(const unsigned* queries, QueryOf query_of, const unsigned* candidates,
                                          const float* __restrict__ candidate_squares, int begin, int end, int depth,
                                          Visit visit) {
        constexpr int ROW_BYTES = 2 * SCREEN_DEPTH, SIDE_BYTES = SCREEN_ROWS * ROW_BYTES, STAGE_BYTES = 2 * SIDE_BYTES;
        static_assert(3 * STAGE_BYTES == SCREEN_SHARED_BYTES, "three stages");
        const auto staged = [](int row, int piece) { return unsigned(row * ROW_BYTES + (piece ^ row / 2 % 4) * 16); };
        const unsigned base = shared_address(dynamic_shared<unsigned char>());
        const int lane = threadIdx.x % WARP, own = threadIdx.x / 4, piece = threadIdx.x % 4;
        const unsigned target = base + staged(own, piece);
        const int left_row = threadIdx.x / (2 * WARP) * 64 + lane % 16,
                  right_row = side() * 64 + lane / 16 * 8 + lane % 8;
        unsigned left_at[2], right_at[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            left_at[half] = base + staged(left_row, 2 * half + lane / 16);
            right_at[half] = base + SIDE_BYTES + staged(right_row, 2 * half + lane / 8 % 2);
        }

        const unsigned* left[4];
#pragma unroll
        for (int part = 0; part < 4; ++part)
            left[part] = queries + first_word(unsigned(query_of(own + 32 * part)), depth) + 4 * piece;
        const unsigned* right = candidates + first_word(begin, depth) + 4 * threadIdx.x;
        unsigned copied = 0, filled = 0, used = 0;
        const auto next = [](unsigned offset) { return offset == 2 * STAGE_BYTES ? 0 : offset + STAGE_BYTES; };
        const auto copy_stage = [&] {
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                const unsigned place = target + filled + part * 32 * ROW_BYTES;
                copy_async<true>(place, left[part] + copied);
                copy_async<false>(place + SIDE_BYTES, right + part * STAGE_WORDS / 4);
            }
            commit_copies();
            filled = next(filled), right += STAGE_WORDS, copied += STAGE_WORDS;
            if (copied == SCREEN_ROWS * (depth / 2)) copied = 0;
        };

        copy_stage();
        copy_stage();
#pragma unroll 1
        for (int first = begin; first < end; first += SCREEN_ROWS) {
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j) {
                squares[j] = candidate_squares[first + column(j)];
#pragma unroll
                for (int i = 0; i < ROWS; ++i) sums[i / 2][j / 2][i % 2 * 2 + j % 2] = 0;
            }
#pragma unroll 1
            for (int feature = 0; feature < depth; feature += SCREEN_DEPTH) {
                wait_for_copies<1>();
                __syncthreads();  // this stage has arrived, and the one before has been read
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    unsigned ours[4][4], theirs[4][4];
#pragma unroll
                    for (int part = 0; part < 4; ++part) {
                        load_matrices(ours[part], left_at[half] + used + part * 16 * ROW_BYTES);
                        load_matrices(theirs[part], right_at[half] + used + part * 16 * ROW_BYTES);
                    }
                    if (half == 0) copy_stage();
#pragma unroll
                    for (int i = 0; i < 4; ++i)
#pragma unroll
                        for (int j = 0; j < 8; ++j)
                            multiply_add(sums[i][j], ours[i], theirs[j / 2][j % 2 * 2], theirs[j / 2][j % 2 * 2 + 1]);
                }
                used = next(used);
            }
            visit(first);
        }
        wait_for_copies<0>();
        __syncthreads();
    }
};
