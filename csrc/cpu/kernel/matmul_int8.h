// Matmul for int8 activations. Panels hold the bare codes, four to a lane, and each group's integer
// sum is scaled on its own.
#pragma once

#include "csrc/cpu/kernel/quantized_row.h"
#include "csrc/cpu/kernel/tile.h"

namespace moe::cpu {
namespace {

template <typename Dot>
class Int8Matmul {
 public:
  Int8Matmul(const Product& product, const Batch& batch, const Format& format, Scratch& scratch)
      : inner_(product.params.inner),
        rows_(batch.rows),
        group_(format.group),
        tiling_(rows_),
        x_(rows_, inner_, scratch) {
    const int64_t groups = inner_ / group_;
    x_groups_ = reserve<XGroup>(scratch, Scratch::x_sums, groups * rows_);
    QuantizedRow quantized(inner_, format, scratch);
    for (int row = 0; row < rows_; ++row) {
      quantized.quantize(product, batch, row);
      for (int64_t k = 0; k < inner_; k += kDepth) {
        copy_bytes(x_.at(row, k), quantized.codes + k, lesser(kDepth, inner_ - k));
      }
      for (int64_t g = 0; g < groups; ++g) {
        x_groups_[g * rows_ + row] = {quantized.scales[g], quantized.sums[g]};
      }
    }
  }

  void multiply(const Task& task, const Lines& lines, const Lines& next, Sums sums,
                Scratch& scratch) const {
    std::memset(sums.values, 0, sizeof(float) * rows_ * sums.stride);
    const int bits = lines.format().bits, step_bytes = kPanelColumns * Dot::kDepth * bits / 8;
    const auto unpack =
        bits == 4 ? unpack_across_lines<IntegerDecoder<4>> : unpack_across_lines<IntegerDecoder<8>>;
    Words panel[kPanelSteps * kPanelVectors];
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      const ScalesByGroup by_group(block, scratch);
      Prefetcher prefetcher = Prefetcher::for_block(block, ahead, step_bytes, tiling_.count);
      for (int64_t k = 0; k < inner_; k += kDepth) {
        unpack(block, k, lesser(kDepth, inner_ - k), panel);
        tiling_.for_each([&](int row, auto rows) MOE_LAMBDA {
          add_tile<rows>(panel, by_group, row, k, sums.from(row, column), prefetcher);
        });
      }
    };
    for_each_block<kPanelColumns>(task, lines, next, scratch, multiply_block);
  }

 private:
  static constexpr int kDepth = TiledRows<Dot>::kDepth;

  struct XGroup {
    float scale, sum;
  };

  template <int Rows>
  MOE_NOINLINE void add_tile(const Words* panel, const ScalesByGroup& by_group, int row, int64_t k,
                             Sums sums, Prefetcher& prefetcher) const {
    const int steps = group_ / Dot::kDepth, end = lesser(k + kDepth, inner_) / group_;
    const float* x = x_.at(row, k);
    for (int64_t g = k / group_; g < end; ++g, panel += steps * kPanelVectors, x += steps) {
      const XGroup* __restrict x_group = x_groups_ + g * rows_ + row;
      const Floats* __restrict scales = by_group.scales + g;
      const Floats* __restrict biases = by_group.biases + g;
      const int64_t stride = by_group.stride;
      multiply_tile<Dot, Rows>(panel, x, steps, prefetcher, [&](int r, int v, Ints sum) MOE_LAMBDA {
        float* target = sums.at(r, v * kLanes);
        const Floats biased = load<Floats>(target) + biases[v * stride] * x_group[r].sum;
        store(target, biased + to_floats(Words(sum)) * x_group[r].scale * scales[v * stride]);
      });
    }
  }

  int inner_, rows_, group_;
  Tiling<Dot> tiling_;
  TiledRows<Dot> x_;
  XGroup* x_groups_;  // [groups, rows]
};

}  // namespace
}  // namespace moe::cpu
