// A block finds the nearest centre of some rows, by direct differences.
#pragma once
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

    // The same in any order.
    __device__ __forceinline__ void merge(int center, T square) {
        if (square < best || (square == best && center < label)) label = center;
        best = fmin(best, square);
    }

    __device__ __forceinline__ void merge_lane(int step) {
        const int center = __shfl_xor_sync(ALL_LANES, label, step);
        merge(center, __shfl_xor_sync(ALL_LANES, best, step));
    }
};

// `run` calls found(row, closest) once for each of ROWS places. Those from `count` on repeat the last row.
template <typename T, int SHAPE, bool TILED = SHAPE <= NARROW_TILE>
struct Assigner : PointRows<T, SHAPE> {
    typedef PointRows<T, SHAPE> Base;

    template <typename Found>
    __device__ __forceinline__ void run(typename Base::Staging& staging, bool staged, const T* rows, int count, i64 d,
                                        const T* centers, int k, Found found) {
        Closest<T> closest[Base::P];
        this->template sweep<true>(staging, staged, rows, count, d, centers, k,
                                   [&](int p, int center, T square) { closest[p].see(center, square); });
#pragma unroll
        for (int p = 0; p < Base::P; ++p) found(Base::row(p), closest[p]);
    }
};

template <typename T, int SHAPE>
struct Assigner<T, SHAPE, true> : TileOf<T, SHAPE> {
    typedef TileOf<T, SHAPE> Base;
    static constexpr int LANES = Base::COLUMNS / Base::C, R = Base::ROWS * LANES / TILE_THREADS;

    // With `picks`, these are the numbers of the rows.
    template <typename Found, typename Picks = Consecutive>
    __device__ __forceinline__ void run(typename Base::Staging& staging, bool, const T* rows, int count, i64 d,
                                        const T* centers, int k, Found found, Picks picks = {}) {
        Closest<T> closest[R];
        for (int first = 0; first < k; first += Base::COLUMNS) {
            this->template compute<Squared>(staging, rows, count, centers + first * d, k - first, d, picks);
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
            if (threadIdx.x % LANES == 0) found(Base::row(i), closest[i]);
        }
    }
};
