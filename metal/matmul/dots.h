// Dot products of a few rows of x with a SIMD group's worth of weight rows, with no staging.
#pragma once

#include "metal/matmul/loader.h"
#include "portable/tiles.h"

namespace moe {

// Eight lanes share a weight row, each taking one pack per step. That reads 128 adjacent bytes of a
// 4-bit row at once, and keeps all lanes busy for lengths such as 768.
MOE_CONSTANT int kRowsPerLane = kRowsPerSimd * kLanesPerRow / kSimdSize;

MOE_FUNC float sum_along_row(float value) {
  MOE_UNROLL
  for (ushort mask = 1; mask < kLanesPerRow; mask *= 2) value += simd_shuffle_xor(value, mask);
  return value;
}

// A lane's share: kRowsPerLane columns for `M` rows of x. With a gate, the upper half of the lanes
// take it, for the lower half's columns.
template <typename P, int M>
struct Dots {
  using X = typename P::X;
  using F = typename P::Up;
  // Several rows of x leave fewer registers for codes.
  static MOE_CONSTANT int kPack = M > 1 && P::kPack > 16 ? 16 : P::kPack;
  using Loader = WeightLoader<P, kRowsPerLane, kPack>;
  static MOE_CONSTANT int kDistance = Loader::kDistance;
  // Scaling a pack's sum saves an operation per weight, and lets codes and biases cancel in
  // float32's last bits. Several rows share that operation, and float32 input needs the bits.
  static MOE_CONSTANT bool kScalesSums =
      M == 1 && sizeof(X) == 2 && F::kHasScale && !Loader::kMixed;

  // Such scales are used last, and a compiler may load them last, so that a step waits for memory
  // twice. So each step fetches the next one's. The widest packs leave no registers for that.
  static MOE_CONSTANT bool kFetchesScales = kScalesSums && F::kBits * kPack <= 128;

  const device X* rows[M];
  float sums[M][kRowsPerLane];

  MOE_FUNC static bool takes_gate(int lane) { return P::kGated && lane >= kSimdSize / 2; }
  MOE_FUNC static int first_column(int lane) {
    return lane % (kSimdSize / P::kProjections) / kLanesPerRow * kRowsPerLane;
  }

  // Sums over one of `splits` stretches of K. Set `rows` first.
  MOE_FUNC void run(Matrix own, int column, int split, int splits, int lane) thread {
    constexpr int kStep = kLanesPerRow * kPack;
    const int stretch = ceil_div(ceil_div(own.length, kStep), splits) * kStep;
    const int first = split * stretch + lane % kLanesPerRow * kPack;
    int left = min(own.length, (split + 1) * stretch) - first;
    Loader weights;
    weights.start(own, takes_gate(lane), column, 1, first);
    MOE_UNROLL
    for (int m = 0; m < M; m++) {
      rows[m] += first;
      MOE_UNROLL
      for (int r = 0; r < kRowsPerLane; r++) sums[m][r] = 0.0f;
    }
    if (kFetchesScales && left > 0) weights.usual.load_scales();
    for (int k = first; left > 0; k += kStep, left -= kStep) {
      if constexpr (kScalesSums) {
        add_codes(weights.usual);
      } else {
        weights.load();
        add_weights(weights);
      }
      weights.advance(k, kStep);
      if (kFetchesScales && left > kStep) weights.usual.load_scales();
      MOE_UNROLL
      for (int m = 0; m < M; m++) rows[m] += kStep;
    }
  }

  MOE_FUNC void add_weights(const thread Loader& weights) thread {
    MOE_UNROLL
    for (int octet = 0; octet < kPack; octet += 8) {
      Elements<X, 8> x[M];
      MOE_UNROLL
      for (int m = 0; m < M; m++) x[m].load(rows[m] + octet);
      MOE_UNROLL
      for (int j = 0; j < 4; j++) {
        const int i = pair_start<kDistance>(j);
        MOE_UNROLL
        for (int r = 0; r < kRowsPerLane; r++) {
          const Pair w = weights.pair(r, octet + i);
          MOE_UNROLL
          for (int m = 0; m < M; m++) {
            sums[m][r] = fma(w.high, x[m].at(i + kDistance), fma(w.low, x[m].at(i), sums[m][r]));
          }
        }
      }
    }
  }

  // The codes' differing gains go to x, which the lane's rows share.
  MOE_FUNC void add_codes(thread PackLoader<F, kRowsPerLane, kPack>& pack) thread {
    using Codes = typename F::Codes;
    float dots[kRowsPerLane] = {};
    float x_sum = 0.0f;
    pack.load_codes();
    MOE_UNROLL
    for (int octet = 0; octet < kPack; octet += 8) {
      if (!kFetchesScales && octet == kPack / 2) pack.load_scales();
      Elements<X, 8> x;
      x.load(rows[0] + octet);
      MOE_UNROLL
      for (int j = 0; j < 4; j++) {
        const int i = pair_start<kDistance>(j);
        const float low = x.at(i) * (Codes::gain(i) / Codes::kGain);
        const float high = x.at(i + kDistance) * (Codes::gain(i + kDistance) / Codes::kGain);
        x_sum += x.at(i) + x.at(i + kDistance);
        MOE_UNROLL
        for (int r = 0; r < kRowsPerLane; r++) {
          const Pair codes = Codes::pair(pack.words[r], octet + i);
          dots[r] = fma(codes.high, high, fma(codes.low, low, dots[r]));
        }
      }
    }
    MOE_UNROLL
    for (int r = 0; r < kRowsPerLane; r++) {
      const Scale scale = pack.scales[r].widen();
      sums[0][r] = fma(dots[r] * Codes::kGain, scale.factor, sums[0][r]);
      if (F::kHasBias) sums[0][r] = fma(x_sum, scale.bias, sums[0][r]);
    }
  }
};

}  // namespace moe
