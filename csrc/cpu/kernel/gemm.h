// Any number of rows of x times a matrix. Arithmetic sets the pace, so each weight is decoded once
// into a panel, which then serves every row.
#pragma once

#include "csrc/cpu/kernel/tile.h"

namespace moe::cpu {
namespace {

template <typename Dot>
class Gemm {
 public:
  Gemm(const Matmul& matmul, const Batch& batch, Scratch& scratch)
      : K_(matmul.params.K), rows_(batch.rows), tiling_(rows_), x_(rows_, K_, scratch) {
    for (int row = 0; row < rows_; ++row) {
      const int64_t first = start_of_row(matmul, batch, row);
      for (int64_t k = 0; k < K_; k += kDepth) {
        float* target = x_.at(row, k);
        const int depth = lesser(kDepth, K_ - k);
        if constexpr (Dot::kDepth == 1) {
          widen(target, matmul.x, matmul.x_type, first + k, depth);
        } else {
          // The padding completes the last pair of an odd K.
          copy_bytes(target, element_at(matmul.x, matmul.x_type, first + k), 2 * depth);
        }
      }
    }
  }

  void multiply(const Task& task, const WeightRows& w_rows, const WeightRows& next, Sums sums,
                Scratch& scratch) const {
    std::memset(sums.values, 0, sizeof(float) * rows_ * sums.stride);
    if (task.matmul->transpose) {
      multiply_transposed(task, w_rows, next, sums, scratch);
    } else {
      multiply_untransposed(task, w_rows, next, sums, scratch);
    }
  }

 private:
  static constexpr int kDepth = TiledRows<Dot>::kDepth;

  void multiply_transposed(const Task& task, const WeightRows& w_rows, const WeightRows& next,
                           Sums sums, Scratch& scratch) const {
    void (*decode)(const Block&, const ScalesByGroup&, int, int, Words*) = nullptr;
    with_decoder(w_rows.format(), [&]<typename D>(D) { decode = decode_transposed<D, Dot>; });
    const int step_bytes = kPanelColumns * Dot::kDepth * w_rows.format().bits / 8;

    Words panel[kPanelSteps * kPanelVectors];
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      const ScalesByGroup by_group(block, scratch);
      Prefetcher prefetcher = Prefetcher::for_block(block, ahead, step_bytes, tiling_.count);
      for (int64_t k = 0; k < K_; k += kDepth) {
        decode(block, by_group, k, lesser(kDepth, K_ - k), panel);
        multiply_panel(panel, k, sums.from(0, column), prefetcher);
      }
    };
    for_each_block<kPanelColumns>(task, w_rows, next, scratch, multiply_block);
  }

  void multiply_untransposed(const Task& task, const WeightRows& w_rows, const WeightRows& next,
                             Sums sums, Scratch& scratch) const {
    void (*decode)(const Block&, int, int, int, Words*) = nullptr;
    with_decoder(w_rows.format(), [&]<typename D>(D) { decode = decode_untransposed<D, Dot>; });
    const int into_group = task.first_column % w_rows.format().group;
    Words panel[kPanelSteps * kPanelVectors];
    Prefetcher idle{uintptr_t(panel), 0};
    for (int64_t k = 0; k < K_; k += kDepth) {
      const int depth = lesser(kDepth, K_ - k);
      const Block block = w_rows.copied(k, depth, task.first_column, task.columns, scratch);
      // The following block is fetched meanwhile, a few weight rows for each half of a panel's
      // work.
      const bool is_last = k + kDepth >= K_;
      int ahead = is_last ? 0 : k + kDepth;
      const int end = lesser(ahead + kDepth, K_);
      const int share = divide_up(end - ahead, 2 * divide_up(task.columns, kPanelColumns));
      const auto fetch_some = [&]() MOE_LAMBDA {
        const int stop = lesser(ahead + share, end);
        (is_last ? next : w_rows).prefetch_rows(ahead, stop, task.first_column, task.columns);
        ahead = stop;
      };
      for (int column = 0; column < task.columns; column += kPanelColumns) {
        fetch_some();
        decode(block, into_group, column, depth, panel);
        fetch_some();
        multiply_panel(panel, k, sums.from(0, column), idle);
      }
    }
  }

  void multiply_panel(const Words* panel, int64_t k, Sums sums, Prefetcher& prefetcher) const {
    const int steps = divide_up(lesser(kDepth, K_ - k), Dot::kDepth);
    tiling_.for_each([&](int row, auto rows) MOE_LAMBDA {
      add_tile<rows>(panel, x_.at(row, k), steps, sums.from(row, 0), prefetcher);
    });
  }

  template <int Rows>
  MOE_NOINLINE static void add_tile(const Words* panel, const float* x, int steps, Sums sums,
                                    Prefetcher& prefetcher) {
    multiply_tile<Dot, Rows>(panel, x, steps, prefetcher, [&](int r, int v, Floats sum) MOE_LAMBDA {
      float* target = sums.at(r, v * kLanes);
      store(target, load<Floats>(target) + sum);
    });
  }

  int K_, rows_;
  Tiling<Dot> tiling_;
  TiledRows<Dot> x_;
};

}  // namespace
}  // namespace moe::cpu
