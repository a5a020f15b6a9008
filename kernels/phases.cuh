// Several dependent passes in one launch, so that a small fit does not wait for Python between them.
//
// A phase is a number of independent tasks, and a task is one block's work. Blocks take tasks in order, and wait
// until those of earlier phases have finished. Only running blocks hold tasks, so the lowest unfinished task can
// always go on, however few blocks fit on the GPU at once.
//
// What one task writes and a later one reads must not be `const __restrict__`: such loads may use a stale cache.
#pragma once
#include "common.cuh"

// Runs the phases from `begin` to `end`. Phase p has tasks_of(p) tasks, and work(p, task) returns false to end the
// run. `counters` are two zeros. If they are null, there is one phase and a block for each of its tasks.
template <typename TasksOf, typename Work>
__device__ __forceinline__ void run_phases(int* counters, int begin, int end, TasksOf tasks_of, Work work) {
    __shared__ int taken;
    int phase = begin, earlier = 0;
    for (bool goes_on = true; goes_on;) {
        int task = blockIdx.x;
        if (counters) {
            if (threadIdx.x == 0) taken = atomicAdd(counters, 1);
            __syncthreads();
            for (task = taken; phase < end && task >= earlier + tasks_of(phase); ++phase) earlier += tasks_of(phase);
            if (phase == end) return;
            if (threadIdx.x == 0) {
                while (*static_cast<volatile int*>(counters + 1) < earlier) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
                    __nanosleep(40);
#endif
                }
                __threadfence();
            }
            __syncthreads();
        }
        goes_on = work(phase, task - earlier);
        if (!counters) return;
        __syncthreads();
        if (threadIdx.x == 0) {
            if (!goes_on) atomicMax(counters, 1 << 30);  // leaves no task for blocks that start later
            __threadfence();
            atomicAdd(counters + 1, 1);
        }
    }
}
