// The matrix instructions of one warp, from Ampere on.
#pragma once

#include "metal/common.h"

namespace moe {

MOE_FUNC uint to_tf32(float value) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Four blocks of 8 rows by 16 bytes. Each lane gives the shared address of one row.
MOE_FUNC void load_fragment(uint address, uint (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// Of a block of 8 x 8 16-bit values.
MOE_FUNC uint transposed(uint pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// 16 x 8 sums, 32 bytes deep. float32 is taken as TF32.
template <typename X>
MOE_FUNC void multiply_fragments(float* c, const uint (&a)[4], uint b0, uint b1) {
#define MOE_MMA(k, type)                                                     \
  asm("mma.sync.aligned.m16n8k" k ".row.col.f32." type "." type              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same_v<X, half>) {
    MOE_MMA("16", "f16");
  } else if constexpr (is_same_v<X, bfloat>) {
    MOE_MMA("16", "bf16");
  } else {
    MOE_MMA("8", "tf32");
  }
#undef MOE_MMA
}

}  // namespace moe
