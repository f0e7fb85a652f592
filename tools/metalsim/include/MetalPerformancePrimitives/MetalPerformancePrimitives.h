// Stand-in for the one use that MLX makes of Apple's tensor operations: matmul2d, 16 x 32 x 16, on
// operands in the registers of one SIMD group.
#pragma once

#include <metal_stdlib>

namespace metal {
struct execution_simdgroup {};
}  // namespace metal

namespace __metalsim {

template <typename T, int Size>
struct CooperativeTensor {
  T elements[Size];

  __STAND_IN thread T& operator[](int index) thread {
    if (uint(index) >= Size) metalsim_bad_index();
    return elements[index];
  }

  __STAND_IN void widen(thread float* values) const thread {
    metal::vec<T, Size> narrow;
    __builtin_memcpy(&narrow, elements, sizeof(narrow));
    const auto wide = metal::vec<float, Size>(narrow);
    __builtin_memcpy(values, &wide, sizeof(wide));
  }
};

}  // namespace __metalsim

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  enum : int { __supported = 1, __transpose_a = 2, __transpose_b = 4, __relaxed = 8 };
  int __flags;

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_a, bool transpose_b,
                                bool relaxed_precision, mode kind) thread
      : __flags((m == 16 && n == 32 && k == 16 && kind == mode::multiply_accumulate) |
                transpose_a * __transpose_a | transpose_b * __transpose_b |
                relaxed_precision * __relaxed) {}

  // Metal takes the descriptor itself as a template argument, which C++17 cannot.
  constexpr operator int() const thread { return __flags; }
};

template <int Flags, typename Scope>
struct matmul2d {
  using __Descriptor = matmul2d_descriptor;
  template <typename T, int Size>
  using __Tensor = __metalsim::CooperativeTensor<T, Size>;
  static_assert(Flags & __Descriptor::__supported, "only MLX's use of matmul2d is simulated");

  template <typename A, typename B, typename C>
  __STAND_IN __Tensor<A, 8> get_left_input_cooperative_tensor() const thread {
    return {};
  }
  template <typename A, typename B, typename C>
  __STAND_IN __Tensor<B, 16> get_right_input_cooperative_tensor() const thread {
    return {};
  }
  template <typename Left, typename Right, typename C>
  __STAND_IN __Tensor<C, 16> get_destination_cooperative_tensor() const thread {
    return {};
  }

  template <typename A, typename B, typename C>
  __STAND_IN void run(thread __Tensor<A, 8>& a, thread __Tensor<B, 16>& b,
                      thread __Tensor<C, 16>& c) const thread {
    static_assert(__is_same(C, float), "only float32 sums are simulated");
    static_assert(__is_floating_point(A) && __is_floating_point(B), "integers are not simulated");
    static_assert(__is_same(A, B) || __is_same(A, float) || __is_same(B, float),
                  "matmul2d does not mix half with bfloat");
    __attribute__((uninitialized)) __metalsim::NaxOperands operands;
    a.widen(operands.a);
    b.widen(operands.b);
    c.widen(operands.c);
    operands.transpose_a = Flags & __Descriptor::__transpose_a;
    operands.transpose_b = Flags & __Descriptor::__transpose_b;
    operands.relaxed_precision = Flags & __Descriptor::__relaxed;
    metalsim_collective(metalsim_nax_multiply, &operands);
    __builtin_memcpy(c.elements, operands.c, sizeof(operands.c));
  }
};

}  // namespace mpp::tensor_ops
