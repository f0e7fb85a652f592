// Picks the loop for a batch. With few rows, decoding as they are multiplied costs less than
// filling panels. Each limit is the count of rows at which the two take about the same time.
#pragma once

#include "csrc/cpu/kernel/gemm.h"
#include "csrc/cpu/kernel/gemm_integer.h"
#include "csrc/cpu/kernel/gemv.h"
#include "csrc/cpu/kernel/gevm.h"

namespace moe::cpu {
namespace {

// Calls body(dot) with the fastest way to multiply floats that keeps all of x's bits.
template <bool AllowPairs, typename Body>
MOE_INLINE void with_dot([[maybe_unused]] Element x_type, Body body) {
#if MOE_AVX512
  if constexpr (AllowPairs) {
    if (x_type == Element::bfloat16) return body(BFloatDot{});
  }
#endif
  body(FloatDot{});
}

// Calls body(loop) with the batch's rows of x made ready for matrices of one format.
template <typename Body>
struct LoopChooser {
  const Matmul& matmul;
  const Batch& batch;
  const Format& format;
  Scratch& scratch;
  Body body;

  // False, with nothing multiplied, if the rows have to be invariant and need different loops.
  bool run() const {
    if (!matmul.transpose) return run_untransposed(), true;
#if MOE_BYTE_DOT
    if (matmul.int8_activations && try_bytes()) return true;
#endif
#if MOE_SHORT_DOT
    if (suits_shorts()) {
      if (try_shorts()) return true;
      if (matmul.is_invariant && batch.rows > 1 && format.bits <= kMostShiftedBits) return false;
    }
#endif
    return run_floats(), true;
  }

  // An invariant row takes the loop that it would take alone.
  bool has_more_rows_than(int limit) const { return !matmul.is_invariant && batch.rows > limit; }

  bool only_panels_pair() const {
    return kLanes == 16 && matmul.x_type == Element::bfloat16 && format.bits > kMostTableBits &&
           format.bits < 32;
  }

  void run_untransposed() const {
    if (has_more_rows_than(only_panels_pair() ? 2 : 3)) return run_panels();
    with_decoder(format, [&]<typename D>(D) { body(Gevm<D>(matmul, batch, scratch)); });
  }

  void run_floats() const {
    // Panels pay sooner where only they can use the faster multiplier, or registers are few.
    const bool pay_sooner = only_panels_pair() || kRegisters == 16;
    if (has_more_rows_than(pay_sooner ? kRowsPerPass : 2 * kRowsPerPass)) return run_panels();
    with_decoder(format, [&]<typename D>(D) {
      with_dot<(D::kBits <= kMostTableBits)>(matmul.x_type, [&]<typename Dot>(Dot) {
        body(Gemv<D, Dot>(matmul, batch, format, scratch));
      });
    });
  }

  void run_panels() const {
    // A lane of float32 codes holds too few for a pair.
    with_dot<true>(format.bits < 32 ? matmul.x_type : Element::float32,
                   [&]<typename Dot>(Dot) { body(Gemm<Dot>(matmul, batch, scratch)); });
  }

  template <typename Loop>
  bool try_loop() const {
    const Loop loop(matmul, batch, format, scratch);
    if (loop.holds_x()) body(loop);
    return loop.holds_x();
  }

#if MOE_BYTE_DOT
  bool try_bytes() const {
    bool done = false;
    with_decoder(format, [&]<typename D>(D) {
      if constexpr (D::kIsUnsigned &&
                    (D::kBits == 4 || (D::kBits == 8 && ByteDot::kTakesWholeBytes))) {
        done = has_more_rows_than(kRowsPerPass) ? try_loop<IntegerGemm<ByteDot>>()
                                                : try_loop<Gemv<D, ByteDot>>();
      }
    });
    return done;
  }
#endif

#if MOE_SHORT_DOT
  static constexpr int kMostShiftedBits = 4;

  bool suits_shorts() const {
    bool has_shorts = false;
    with_decoder(format,
                 [&]<typename D>(D) { has_shorts = requires { D::template shorts<0>(Words{}); }; });
    return has_shorts && matmul.x_type != Element::float32;
  }

  // The shifted loop beats float32 only on decoding, which rows share. Panels cannot shift, and
  // there float16's longer significand would leave too many outliers.
  bool try_shorts() const {
    if (has_more_rows_than(kRowsPerPass - 1))
      return matmul.x_type == Element::bfloat16 && try_loop<IntegerGemm<ShortDot>>();
    bool done = false;
    with_decoder(format, [&]<typename D>(D) {
      if constexpr (D::kBits <= kMostShiftedBits && requires { D::template shorts<0>(Words{}); })
        done = !has_more_rows_than(kMostShiftedRows) && try_loop<Gemv<D, ShiftedDot>>();
    });
    return done;
  }
#endif
};

}  // namespace
}  // namespace moe::cpu
