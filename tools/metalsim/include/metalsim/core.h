// What compiled shaders and the simulator's core agree on.
#pragma once

namespace __metalsim {

enum : int { simd_width = 32 };

enum class Use { load, store, update };

// Runs once for a SIMD group, when every lane has brought its operands.
using Combine = void (*)(void* const* operands, int lanes);

// One lane's share of an 8 x 8 x 8 product.
struct SimdgroupOperands {
  float a[2], b[2], c[2];
};

// One lane's share of a 16 x 32 x 16 product.
struct NaxOperands {
  float a[8], b[16], c[16];
  bool transpose_a, transpose_b, relaxed_precision;
};

}  // namespace __metalsim

extern "C" {
// A buffer's address, or one component of a position such as [[thread_position_in_grid]].
unsigned long metalsim_argument(int slot, int component);
int metalsim_lane();
void metalsim_threadgroup_barrier(int flags);
void metalsim_simdgroup_barrier(int flags);
void metalsim_collective(__metalsim::Combine combine, void* operands);
void metalsim_simdgroup_multiply(void* const* operands, int lanes);
void metalsim_nax_multiply(void* const* operands, int lanes);
// Checks an atomic access to a 32-bit word, and returns where that word is on the host.
void* metalsim_atomic(unsigned long address, __metalsim::Use use);
[[noreturn]] void metalsim_absent_lane(int lane);
[[noreturn]] void metalsim_bad_index();
}
