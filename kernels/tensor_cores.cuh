// The tensor-core instructions of sm_80 and later. Shared memory is named by 32-bit addresses.
#pragma once
#include "common.cuh"

__device__ __forceinline__ unsigned shared_address(const void* place) {
    return unsigned(__cvta_generic_to_shared(place));
}

// Begins to copy 16 bytes. Only what this multiprocessor will read again should pass through its L1 cache.
template <bool REUSED>
__device__ __forceinline__ void copy_async(unsigned target, const void* source) {
    if (REUSED) asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" : : "r"(target), "l"(source) : "memory");
    else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target), "l"(source) : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all but the last PENDING groups. Other threads see the bytes after a barrier.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Lanes 8 i to 8 i + 7 name the rows of matrix i, each of 8 halves. Lane l gets word l % 4 of each matrix's row l / 4.
__device__ __forceinline__ void load_matrices(unsigned (&words)[4], unsigned row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
}

// Adds the products of 16 left rows with 8 right rows, over 16 features. Lane l holds the sums of the left rows
// l / 4 and l / 4 + 8 with the right rows 2 (l % 4) and the next.
__device__ __forceinline__ void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned right_low,
                                             unsigned right_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}
