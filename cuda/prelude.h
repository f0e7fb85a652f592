// Metal's words in CUDA's terms, so that the shaders compile under NVRTC. A SIMD group is a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/array>

// Metal's attributes are unknown here. The launcher passes their values in a fixed order.
#pragma nv_diag_suppress 1097, 2803, 177, 550, 186, 128

#define device
#define thread
#define threadgroup
#define constant
#define MOE_UNROLL _Pragma("unroll")
#define MOE_THREADGROUP_VARIABLE __shared__

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using uint32_t = unsigned int;
using bfloat = __nv_bfloat16;

template <typename To, typename From>
__forceinline__ To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

namespace metal {

using cuda::std::is_same_v;

namespace precise {
__forceinline__ float exp(float value) { return expf(value); }
__forceinline__ float log(float value) { return logf(value); }
__forceinline__ float fmax(float a, float b) { return fmaxf(a, b); }
__forceinline__ float sqrt(float value) { return sqrtf(value); }
__forceinline__ float tanh(float value) { return tanhf(value); }
__forceinline__ float divide(float top, float bottom) { return __fdiv_rn(top, bottom); }
}  // namespace precise

__forceinline__ uint popcount(uint bits) { return __popc(bits); }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
__forceinline__ void threadgroup_barrier(mem_flags) { __syncthreads(); }
__forceinline__ void simdgroup_barrier(mem_flags) { __syncwarp(); }

// These need the whole warp, which is how the shaders call them.
template <typename T>
__forceinline__ T simd_shuffle_xor(T value, ushort mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

__forceinline__ float simd_sum(float value) {
  for (int mask = 16; mask > 0; mask /= 2) value += simd_shuffle_xor(value, mask);
  return value;
}

__forceinline__ float simd_max(float value) {
  for (int mask = 16; mask > 0; mask /= 2) value = fmaxf(value, simd_shuffle_xor(value, mask));
  return value;
}

__forceinline__ uint simd_max(uint value) { return __reduce_max_sync(~0u, value); }

__forceinline__ int simd_prefix_exclusive_sum(int value) {
  int sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  return sum - value;
}

struct simd_vote {
  using vote_t = uint;
};
__forceinline__ uint simd_ballot(bool condition) { return __ballot_sync(~0u, condition); }

enum memory_order { memory_order_relaxed };
struct atomic_int {
  int value;
};
__forceinline__ int atomic_load_explicit(const atomic_int* at, memory_order) { return at->value; }
__forceinline__ void atomic_store_explicit(atomic_int* at, int value, memory_order) {
  at->value = value;
}
__forceinline__ int atomic_fetch_add_explicit(atomic_int* at, int value, memory_order) {
  return atomicAdd(&at->value, value);
}

}  // namespace metal

namespace moe {

// (bits & mask) | others in one instruction, which the compiler splits when both are constants.
__forceinline__ uint masked_or(uint bits, uint mask, uint others) {
  uint result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// Ada and later convert e4m3 in hardware, with the rounding of the portable functions.
#if __CUDA_ARCH__ >= 890
#define MOE_CONVERTS_E4M3

__forceinline__ uint native_to_e4m3(float low, float high) {
  ushort codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

__forceinline__ float native_from_e4m3(uint codes, int byte) {
  uint halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(ushort(codes >> byte / 2 * 16)));
  return float(as_type<half>(ushort(halves >> byte % 2 * 16)));
}
#endif

// A buffer argument, which becomes whichever pointer the shader asks for.
struct Buffer {
  const void* address;

  template <typename T>
  __forceinline__ operator T*() const {
    return static_cast<T*>(const_cast<void*>(address));
  }
};

struct Strides {
  long along[10];
};

// The parameter bytes, which become whichever struct the shader asks for.
struct Params {
  Strides bytes[2];

  template <typename T>
  __forceinline__ operator T() const {
    static_assert(sizeof(T) <= sizeof(bytes), "the launcher carries too few bytes");
    T result;
    memcpy(&result, &bytes, sizeof(T));
    return result;
  }
};

}  // namespace moe
