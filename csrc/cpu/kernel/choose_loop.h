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

  void run() const {
    if (!matmul.transpose) return run_untransposed();
#if MOE_BYTE_DOT
    if (matmul.int8_activations && try_bytes()) return;
#endif
#if MOE_SHORT_DOT
    if (try_shorts()) return;
#endif
    run_floats();
  }

  bool only_panels_pair() const {
    return kLanes == 16 && matmul.x_type == Element::bfloat16 && format.bits > kMostTableBits;
  }

  void run_untransposed() const {
    if (batch.rows > (only_panels_pair() ? 2 : 3)) return run_panels();
    with_decoder(format,
                 [&]<typename Decoder>(Decoder) { body(Gevm<Decoder>(matmul, batch, scratch)); });
  }

  void run_floats() const {
    // Panels pay sooner where only they can use the faster multiplier, or registers are few.
    const bool pay_sooner = only_panels_pair() || kRegisters == 16;
    if (batch.rows > (pay_sooner ? kRowsPerPass : 2 * kRowsPerPass)) return run_panels();
    with_decoder(format, [&]<typename Decoder>(Decoder) {
      with_dot<(Decoder::kBits <= kMostTableBits)>(matmul.x_type, [&]<typename Dot>(Dot) {
        body(Gemv<Decoder, Dot>(matmul, batch, format, scratch));
      });
    });
  }

  void run_panels() const {
    with_dot<true>(matmul.x_type,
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
    const bool whole_bytes = format.bits == 8 && ByteDot::kTakesWholeBytes;
    if (format.code != Code::integer || !(format.bits == 4 || whole_bytes)) return false;
    if (batch.rows > kRowsPerPass) return try_loop<IntegerGemm<ByteDot>>();
    if constexpr (ByteDot::kTakesWholeBytes) {
      if (whole_bytes) return try_loop<Gemv<IntegerDecoder<8>, ByteDot>>();
    }
    return try_loop<Gemv<IntegerDecoder<4>, ByteDot>>();
  }
#endif

#if MOE_SHORT_DOT
  // The shifted loop beats float32 only on decoding, which rows share. Panels cannot shift, and
  // there float16's longer significand would leave too many outliers.
  bool try_shorts() const {
    if (matmul.x_type == Element::float32 || format.code == Code::e4m3) return false;
    if (batch.rows >= kRowsPerPass)
      return matmul.x_type == Element::bfloat16 && try_loop<IntegerGemm<ShortDot>>();
    bool done = false;
    with_decoder(format, [&]<typename Decoder>(Decoder) {
      if constexpr (Decoder::kBits <= 4)
        done = batch.rows <= kMostShiftedRows && try_loop<Gemv<Decoder, ShiftedDot>>();
    });
    return done;
  }
#endif
};

}  // namespace
}  // namespace moe::cpu
