// The matrix instructions. Apple does not document which lane holds which element: these are the
// layouts that MLX's BaseMMAFrag and BaseNAXFrag rely on.
#pragma once

#include "state.h"

namespace __metalsim {

template <int Size>
using Floats = float __attribute__((ext_vector_type(Size)));

// A lane holds runs of elements of one row. A row has four runs.
constexpr int row_of(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
constexpr int run_of(int lane) { return (lane >> 2 & 2) | (lane & 1); }

template <int Count>
inline void copy(float* to, const float* from) {
  __builtin_memcpy(to, from, Count * sizeof(float));
}

// c += a b, eight columns at a time.
template <int M, int N, int K>
inline void multiply_add(const float (&a)[M][K], const float (&b)[K][N], float (&c)[M][N]) {
  for (int row = 0; row < M; row += 8) {
    for (int column = 0; column < N; column += 8) {
      Floats<8> sums[8], factors;
      for (int i = 0; i < 8; ++i) __builtin_memcpy(&sums[i], &c[row + i][column], sizeof(factors));
      for (int k = 0; k < K; ++k) {
        __builtin_memcpy(&factors, &b[k][column], sizeof(factors));
        for (int i = 0; i < 8; ++i) {
          sums[i] = __builtin_elementwise_fma(Floats<8>(a[row + i][k]), factors, sums[i]);
        }
      }
      for (int i = 0; i < 8; ++i) __builtin_memcpy(&c[row + i][column], &sums[i], sizeof(factors));
    }
  }
}

inline void start_matrix_instruction(int lanes) {
  if (lanes != simd_width) metalsim_absent_lane(lanes);
  ++job.matrix_instructions;
}

extern "C" void metalsim_simdgroup_multiply(void* const* operands, int lanes) {
  start_matrix_instruction(lanes);
  float a[8][8], b[8][8], c[8][8];
#pragma unroll
  for (int lane = 0; lane < simd_width; ++lane) {
    const auto& own = *static_cast<SimdgroupOperands*>(operands[lane]);
    const int row = row_of(lane), column = 2 * run_of(lane);
    copy<2>(&a[row][column], own.a);
    copy<2>(&b[row][column], own.b);
    copy<2>(&c[row][column], own.c);
  }
  multiply_add(a, b, c);
#pragma unroll
  for (int lane = 0; lane < simd_width; ++lane) {
    copy<2>(static_cast<SimdgroupOperands*>(operands[lane])->c, &c[row_of(lane)][2 * run_of(lane)]);
  }
}

// Puts a lane's eight elements of a 16 x 16 fragment into a matrix, from column `first`.
template <int Columns>
inline void place(float (&matrix)[16][Columns], int first, int lane, const float* elements,
                  bool transposed) {
  for (int half = 0; half < 2; ++half) {
    const int row = row_of(lane) + 8 * half, column = 4 * run_of(lane);
    if (transposed) {
      for (int i = 0; i < 4; ++i) matrix[column + i][first + row] = elements[4 * half + i];
    } else {
      copy<4>(&matrix[row][first + column], elements + 4 * half);
    }
  }
}

// Cuts to ten bits of mantissa, which errs twice as far as rounding to nearest. It leaves values
// that were half or bfloat as they are.
template <int Columns>
inline void truncate_to_tf32(float (&matrix)[16][Columns]) {
  for (auto& row : matrix) {
    for (float& value : row) {
      const float cut = __builtin_bit_cast(float, __builtin_bit_cast(u32, value) & ~0x1FFFu);
      value = value == value ? cut : value;
    }
  }
}

extern "C" void metalsim_nax_multiply(void* const* operands, int lanes) {
  start_matrix_instruction(lanes);
  float a[16][16], b[16][32], c[16][32];
  for (int lane = 0; lane < simd_width; ++lane) {
    const auto& own = *static_cast<NaxOperands*>(operands[lane]);
    place(a, 0, lane, own.a, own.transpose_a);
    for (int fragment = 0; fragment < 2; ++fragment) {
      place(b, 16 * fragment, lane, own.b + 8 * fragment, own.transpose_b);
      place(c, 16 * fragment, lane, own.c + 8 * fragment, false);
    }
  }
  if (job.tf32 && static_cast<NaxOperands*>(operands[0])->relaxed_precision) {
    truncate_to_tf32(a);
    truncate_to_tf32(b);
  }
  multiply_add(a, b, c);
  for (int lane = 0; lane < simd_width; ++lane) {
    for (int run = 0; run < 4; ++run) {
      copy<4>(static_cast<NaxOperands*>(operands[lane])->c + 4 * run,
              &c[row_of(lane) + 8 * (run % 2)][16 * (run / 2) + 4 * run_of(lane)]);
    }
  }
}

}  // namespace __metalsim
