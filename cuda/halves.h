// A tile's transposed weights in the ring, as two halves of its weight rows.
#pragma once

#include "cuda/reader.h"

namespace moe {

template <typename P>
MOE_FUNC auto first_half(const Tile<P>& tile) {
  if constexpr (P::kGated) {
    return WeightHalf<typename P::Gate, 1>{tile.gate, tile.first_column};
  } else {
    return WeightHalf<typename P::Up, 2>{tile.up, tile.first_column};
  }
}

template <typename P>
MOE_FUNC auto second_half(const Tile<P>& tile) {
  return WeightHalf<typename P::Up, 2 / P::kProjections>{tile.up, tile.first_column + !P::kGated};
}

// Long enough for 32 bytes of a weight row's scales, which is the least that memory delivers.
template <typename F>
constexpr int kSpanOf = F::kGroup >= 128 ? 1024 : 32 / sizeof(typename F::Stored) * F::kGroup;

template <typename S, typename P, int BK>
struct Halves {
  static_assert(P::kTranspose);
  using Gate = typename P::Gate;
  using Up = typename P::Up;
  static constexpr int kBK = BK;
  static constexpr int kLeastSpan = kSpanOf<Gate> < kSpanOf<Up> ? kSpanOf<Gate> : kSpanOf<Up>;
  static constexpr int kSpan = kLeastSpan < BK ? BK : kLeastSpan;
  using FirstCodes = CodeStream<S, Gate, BK>;
  using SecondCodes = CodeStream<S, Up, BK>;
  using FirstScales = ScaleStream<S, Gate, kSpan>;
  using SecondScales = ScaleStream<S, Up, kSpan>;
  // Beside FP8 rows nothing is decoded, and a consumer fetches its few scales itself.
  static constexpr bool kHasScales = sizeof(typename S::X) > 1;
  static constexpr int kCodeBytes = FirstCodes::kBytes + SecondCodes::kBytes;
  static constexpr int kScaleBytes = kHasScales ? FirstScales::kBytes + SecondScales::kBytes : 0;

  // For the producers.

  FirstCodes first_codes;
  SecondCodes second_codes;

  MOE_FUNC Halves(const Tile<P>& tile, uint producer)
      : first_codes(first_half(tile), producer), second_codes(second_half(tile), producer) {}

  template <typename Stages>
  MOE_FUNC void copy(const Tile<P>& tile, Stages& ring, int first_k) const {
    const uint codes = hopper::shared_address(ring.codes());
    first_codes.copy(first_k, codes);
    second_codes.copy(first_k, codes + FirstCodes::kBytes);
    if (!kHasScales || !ring.enter_step(first_k)) return;
    // The buffer was last read just before the previous span, which may have been short.
    const int previous = first_k != 0 ? kSpan : uint(tile.K - 1) % kSpan + 1;
    ring.await_released(min(Stages::kStages, ceil_div(previous, BK) + 1));
    const uint scales = hopper::shared_address(ring.scales());
    FirstScales::copy(first_half(tile), first_codes.producer, first_k, scales);
    SecondScales::copy(second_half(tile), first_codes.producer, first_k,
                       scales + FirstScales::kBytes);
  }

  // For the consumers.

  template <typename X, typename Stages>
  MOE_FUNC static bool can_lift(const Tile<P>& tile, const Stages& ring, uint index, uint span_k) {
    using First = RowReader<S, PairDecoder<X, Gate>, Gate, BK, kSpan, BK, true>;
    using Second = RowReader<S, PairDecoder<X, Up>, Up, BK, kSpan, BK, true>;
    return First::can_lift(first_half(tile), index, ring.scales(), span_k) &
           Second::can_lift(second_half(tile), index, ring.scales() + FirstScales::kBytes, span_k);
  }

  // The slice from `k` on, in weight row `index` of each half.

  template <typename Decoder, int Slice, bool Lifts, typename Stages>
  MOE_FUNC static auto first(const Tile<P>& tile, const Stages& ring, uint index, uint k) {
    return RowReader<S, Decoder, Gate, BK, kSpan, Slice, Lifts>(first_half(tile), index,
                                                                ring.codes(), ring.scales(), k);
  }

  template <typename Decoder, int Slice, bool Lifts, typename Stages>
  MOE_FUNC static auto second(const Tile<P>& tile, const Stages& ring, uint index, uint k) {
    return RowReader<S, Decoder, Up, BK, kSpan, Slice, Lifts>(
        second_half(tile), index, ring.codes() + FirstCodes::kBytes,
        ring.scales() + FirstScales::kBytes, k);
  }
};

}  // namespace moe
