// The 8 x 8 SIMD-group matrices of every Apple GPU. A lane holds two adjacent elements of one row.
#pragma once

#include <metal_simdgroup_matrix>

#include "metal/common.h"

namespace moe {

// Apple leaves the layout undefined. This is the one that MLX's own kernels rely on.
MOE_FUNC int fragment_row(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
MOE_FUNC int fragment_column(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }

// The lane that holds the same columns of the neighbouring row differs in this bit.
MOE_CONSTANT ushort kNextRowLane = 2;

MOE_FUNC void multiply_add(thread float2& sums, float2 left, float2 right) {
  simdgroup_matrix<float, 8, 8> a, b, c, d;
  reinterpret_cast<thread float2&>(a.thread_elements()) = left;
  reinterpret_cast<thread float2&>(b.thread_elements()) = right;
  reinterpret_cast<thread float2&>(c.thread_elements()) = sums;
  simdgroup_multiply_accumulate(d, a, b, c);
  sums = reinterpret_cast<thread float2&>(d.thread_elements());
}

}  // namespace moe
