// What an estimate of the tensor-core screen proves about a distance.
//
// Rows are centred, scaled, clamped to ±CLAMP and rounded to float16. Take a query and a candidate whose rounded
// forms have the lengths a and b and lie e apart, and whose true distance in those units is t.
//
// 1. The estimate of e² errs by at most γ (a² + b²). That allows the tensor cores' sum an error of 2^-22 a b for
//    each feature, 1.8 times what truncating every term would cost, and covers the float32 steps around it.
// 2. By the triangle inequality, t is within the two rounding errors of e. The query's is measured. A candidate's
//    is at most ρ (b + SMALL_LENGTH), where ρ is the greatest measured ratio.
// 3. b is at most the greatest measured length, and at most a + e. So a far candidate loosens no bound.
// 4. Clamping brings no two rows farther apart, so lower bounds hold. Where it may have struck, no upper one does.
// 5. A direct sum errs by less than γ of itself, plus its underflow. `reach` adds both.
#pragma once
#include "common.cuh"

constexpr float CLAMP = 32768, SMALL_LENGTH = 16;
constexpr float UNDERFLOW_LENGTH = 0x1p-13f;  // the host limits the scale so that this holds
constexpr float ABSENT = 0x1p100f;            // the squared length of the rows that fill up a tile

// The greatest ratio and length among the candidates, as the bits of floats, which sort as integers.
enum Extreme { RATIO, LENGTH };

__device__ __forceinline__ float screen_rounding(int depth) { return (1.04f * depth + 24) * 0x1p-22f; }

// No row beyond this distance can be as near as one at `distance`, by their direct sums.
__device__ __forceinline__ float reach(float distance, int depth) {
    return distance * (1 + screen_rounding(depth)) + UNDERFLOW_LENGTH;
}

struct QueryBounds {
    float square, a, error, rho, longest, gamma;
    int depth;

    __device__ __forceinline__ QueryBounds(float square, float error, const int* extremes, int depth)
        : square(square), a(sqrt(square)), error(error), rho(__int_as_float(extremes[RATIO])),
          longest(__int_as_float(extremes[LENGTH])), gamma(screen_rounding(depth)), depth(depth) {}

    // The most that the distance of a candidate with this estimate can be.
    __device__ __forceinline__ float upper(float estimate) const {
        estimate = fmax(estimate, 0.f);
        const float b = length_within(sqrt((estimate + 3 * gamma * square) / (1 - 2 * gamma)));
        return fmax(a, b) < 0.99f * CLAMP ? sqrt(estimate + slack(b)) + rounding(b) : infinity<float>();
    }

    // The least that the distance of a candidate with this estimate, or a greater one, can be.
    __device__ __forceinline__ float lower(float estimate) const {
        const float b = length_within(sqrt(fmax(estimate, 0.f)));
        return sqrt(fmax(estimate - slack(b), 0.f)) - rounding(b);
    }

    // The greatest estimate of a candidate that may be as near as one with this estimate.
    __device__ __forceinline__ float cutoff(float estimate) const {
        const float t = reach(upper(estimate), depth);
        const float b = length_within((t + rounding(a)) / (1 - rho)), e = t + rounding(b);
        return fmin(e * e + slack(b), ABSENT / 2);
    }

private:
    __device__ __forceinline__ float length_within(float e) const { return fmin(longest, a + e); }
    __device__ __forceinline__ float slack(float b) const { return gamma * (square + b * b); }
    __device__ __forceinline__ float rounding(float b) const { return error + rho * (b + SMALL_LENGTH); }
};
