// The register tile: a few rows of x times a panel. It knows no format.
#pragma once

#include "csrc/cpu/kernel/panels.h"

namespace moe::cpu {
namespace {

// Spreads the prefetching of the next block evenly over the arithmetic on this one.
struct Prefetcher {
  uintptr_t address;
  int stride;  // Bytes per step.

  static Prefetcher for_block(const Block& block, const Lookahead& ahead, int step_bytes,
                              int tiles) {
    for (int w_row = 0; w_row < kPanelColumns; ++w_row) ahead.prefetch_scales(w_row);
    return {ahead.codes(kPanelColumns * block.row_bytes), int(divide_up(step_bytes, tiles))};
  }
};

// Divides rows into tiles of nearly equal height, since a low one cannot keep the multipliers busy.
template <typename Dot>
class Tiling {
 public:
  explicit Tiling(int rows)
      : count(divide_up(rows, kMostRows)), low_(rows / count), taller_(rows % count) {}

  // Calls body(first row, height as a constant).
  template <typename Body>
  MOE_INLINE void for_each(Body body) const {
    for (int tile = 0, row = 0; tile < count; ++tile) {
      const int height = low_ + (tile < taller_);
      with_constant<kMostRows>(height, [&](auto rows) MOE_LAMBDA { body(row, rows); });
      row += height;
    }
  }

  const int count;

 private:
  // Three quarters of the registers hold sums. AVX2 needs two more to multiply bytes.
  static constexpr int kMostRows =
      kRegisters * 3 / 4 / kPanelVectors - (Dot::kDepth == 4 && kRegisters == 16);

  const int low_, taller_;
};

// Multiplies `steps` steps, and calls finish(row, vector, sum). Rows of x are kPanelSteps apart.
template <typename Dot, int Rows, typename Finish>
MOE_INLINE void multiply_tile(const Words* panel, const float* x, int steps, Prefetcher& prefetcher,
                              Finish finish) {
  typename Dot::Sum tile[Rows][kPanelVectors];
  const auto for_each_sum = [&](auto body) MOE_LAMBDA {
    MOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      MOE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) body(r, v, tile[r][v]);
    }
  };
  const auto add_step = [&]() MOE_LAMBDA {
    for_each_sum([&](int r, int v, auto& sum) MOE_LAMBDA {
      sum = Dot::add(sum, panel[v], Words{} + load<uint32_t>(x + r * kPanelSteps));
    });
    panel += kPanelVectors;
    ++x;
  };
  for_each_sum([](int, int, auto& sum) MOE_LAMBDA { sum = typename Dot::Sum{}; });
  auto [ahead, stride] = prefetcher;
  for (; steps >= 2; steps -= 2, ahead += 2 * stride) {
    prefetch<Cache::second>(ahead);
    add_step();
    // Deeper operands can use up a cache line of codes in every step.
    if (Dot::kDepth > 1) prefetch<Cache::second>(ahead + stride);
    add_step();
  }
  // Groups of integers are always an even number of steps.
  if (!kInteger<Dot> && steps > 0) add_step();
  prefetcher.address = ahead;
  for_each_sum(finish);
}

// x as [stretches of K, rows, kPanelSteps], so that a tile reads it in one run.
template <typename Dot>
class TiledRows {
 public:
  static constexpr int kDepth = kPanelSteps * Dot::kDepth;

  TiledRows(int rows, int K, Scratch& scratch)
      : rows_(rows),
        words_(reserve<float>(scratch, Scratch::x, divide_up(K, kDepth) * rows * kPanelSteps)) {}

  // `k` is a multiple of kDepth.
  float* at(int row, int64_t k) const { return words_ + (k / kDepth * rows_ + row) * kPanelSteps; }

 private:
  int rows_;
  float* words_;
};

}  // namespace
}  // namespace moe::cpu
