// Sums, minima and maxima of runs of consecutive values. A thread takes a segment, from left to right, so the
// order depends on the segments alone.
#include "common.cuh"

// A segment runs from its entry of `starts` to the next, or has `width` values if that is null. An empty one
// gives 0. `of_piece`, if given, holds the result of every SEGMENT_PIECE values, which shortens long segments.
template <typename Op>
__global__ void reduce_segments(const double* __restrict__ values, i64 n, const i64* __restrict__ starts, i64 width,
                                i64 n_segments, const double* __restrict__ of_piece, double* __restrict__ out) {
    const i64 segment = global_thread();
    if (segment >= n_segments) return;
    i64 at = starts ? starts[segment] : segment * width;
    const i64 end = segment + 1 == n_segments ? n : starts ? starts[segment + 1] : at + width;
    double result = at < end ? values[at++] : 0;
    if (of_piece && end - at >= 2 * SEGMENT_PIECE) {
        for (; at % SEGMENT_PIECE; ++at) result = Op()(result, values[at]);
        for (; at + SEGMENT_PIECE <= end; at += SEGMENT_PIECE) result = Op()(result, of_piece[at / SEGMENT_PIECE]);
    }
    for (; at < end; ++at) result = Op()(result, values[at]);
    out[segment] = result;
}
