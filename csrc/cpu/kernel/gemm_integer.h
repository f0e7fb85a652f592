// Gemm for x as integers. Panels hold the bare codes, and each group's integer sum is scaled on
// its own.
#pragma once

#include "csrc/cpu/kernel/integer_row.h"
#include "csrc/cpu/kernel/tile.h"

namespace moe::cpu {
namespace {

template <typename Dot>
class IntegerGemm {
 public:
  IntegerGemm(const Matmul& matmul, const Batch& batch, const Format& format, Scratch& scratch)
      : K_(matmul.params.K),
        rows_(batch.rows),
        group_(format.group),
        step_(integer_step(format)),
        tiling_(rows_),
        x_(rows_, K_, scratch),
        outliers_(kExact<Dot> ? int64_t(rows_) * K_ / kElementsPerOutlier : 0, K_, scratch) {
    const int64_t groups = K_ / group_;
    x_groups_ = reserve<XGroup>(scratch, Scratch::x_sums, groups * rows_);
    IntegerRow<Dot> integers(K_, format, scratch);
    for (int row = 0; row < rows_; ++row) {
      integers.convert(matmul, batch, row, outliers_);
      if (!holds_x()) return;
      for (int64_t k = 0; k < K_; k += kDepth) {
        copy_bytes(x_.at(row, k), integers.digits + k * integers.kSize,
                   lesser(kDepth, K_ - k) * integers.kSize);
      }
      for (int64_t g = 0; g < groups; ++g) {
        x_groups_[g * rows_ + row] = {integers.units[g], integers.sums[g]};
      }
    }
    if (!kExact<Dot>) return;
    for (Outlier& outlier : outliers_)
      outlier.k = place_in_steps<Dot>(outlier.k, codes_per_lane(format.bits));
    outliers_.sort_along_k(K_, scratch);
  }

  bool holds_x() const { return !outliers_.too_many(); }

  void multiply(const Task& task, const WeightRows& w_rows, const WeightRows& next, Sums sums,
                Scratch& scratch) const {
    std::memset(sums.values, 0, sizeof(float) * rows_ * sums.stride);
    const int step_bytes = kPanelColumns * Dot::kDepth * w_rows.format().bits / 8;
    void (*unpack)(const Block&, int, int, Words*) = nullptr;
    with_decoder(w_rows.format(), [&]<typename D>(D) {
      if constexpr (requires { D::template bytes<0>(Words{}); }) unpack = unpack_transposed<D, Dot>;
    });
    Words panel[kPanelSteps * kPanelVectors];
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      const ScalesByGroup by_group(block, scratch);
      Prefetcher prefetcher = Prefetcher::for_block(block, ahead, step_bytes, tiling_.count);
      for (int64_t k = 0; k < K_; k += kDepth) {
        unpack(block, k, lesser(kDepth, K_ - k), panel);
        tiling_.for_each([&](int row, auto rows) MOE_LAMBDA {
          add_tile<rows>(panel, by_group, row, k, sums.from(row, column), prefetcher);
        });
        if constexpr (kExact<Dot>) add_outliers(panel, by_group, k, sums.from(0, column));
      }
    };
    for_each_block<kPanelColumns>(task, w_rows, next, scratch, multiply_block);
  }

 private:
  static constexpr int kDepth = TiledRows<Dot>::kDepth;
  static constexpr int kElementsPerOutlier = 12;  // With more outliers, float32 is faster.

  struct XGroup {
    float unit, sum;
  };

  template <int Rows>
  MOE_NOINLINE void add_tile(const Words* panel, const ScalesByGroup& by_group, int row, int64_t k,
                             Sums sums, Prefetcher& prefetcher) const {
    const int steps = group_ / Dot::kDepth, end = lesser(k + kDepth, K_) / group_;
    const float* x = x_.at(row, k);
    for (int64_t g = k / group_; g < end; ++g, panel += steps * kPanelVectors, x += steps) {
      const XGroup* __restrict x_group = x_groups_ + g * rows_ + row;
      const Floats* __restrict scales = by_group.scales + g;
      const Floats* __restrict biases = by_group.biases + g;
      const int64_t stride = by_group.stride;
      multiply_tile<Dot, Rows>(panel, x, steps, prefetcher, [&](int r, int v, Ints sum) MOE_LAMBDA {
        float* target = sums.at(r, v * kLanes);
        // The two terms may cancel, so they meet before they join the other groups.
        const Floats scaled = to_floats(Words(sum)) * x_group[r].unit * scales[v * stride];
        store(target, load<Floats>(target) + (scaled + biases[v * stride] * x_group[r].sum));
      });
    }
  }

  MOE_NOINLINE void add_outliers(const Words* panel, const ScalesByGroup& by_group, int64_t k,
                                 Sums sums) const {
    // Times one of these, a step gives the first or the second of its two codes.
    static constexpr uint32_t kPicks[2] = {1, 1 << 16};
    for (int64_t g = k / group_; g < lesser(k + kDepth, K_) / group_; ++g) {
      Floats scales[kPanelVectors], biases[kPanelVectors];
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[v] = by_group.scales[v * by_group.stride + g] * step_;
        biases[v] = by_group.biases[v * by_group.stride + g];
      }
      const Outlier* const end = outliers_.from((g + 1) * group_);
      for (const Outlier* outlier = outliers_.from(g * group_); outlier < end; ++outlier) {
        const size_t place = outlier->k % size_t(kDepth);
        const Words* step = panel + place / 2 * kPanelVectors;
        const Words pick = Words{} + kPicks[place % 2];
        const Floats value = splat(outlier->value);
        float* target = sums.at(outlier->row, 0);
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v, target += kLanes) {
          const Ints code = Dot::add(Ints{}, step[v], pick);
          const Floats w = to_floats(Words(code)) * scales[v] + biases[v];
          store(target, load<Floats>(target) + value * w);
        }
      }
    }
  }

  int K_, rows_, group_;
  float step_;
  Tiling<Dot> tiling_;
  TiledRows<Dot> x_;
  XGroup* x_groups_;  // [groups, rows]
  Outliers outliers_;
};

}  // namespace
}  // namespace moe::cpu
