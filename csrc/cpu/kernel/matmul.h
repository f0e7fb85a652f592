// Any number of rows of x times a matrix. Arithmetic sets the pace, so each weight is decoded once
// into a panel, and one register tile, which knows no format, multiplies every row by it.
#pragma once

#include "csrc/cpu/kernel/panels.h"

namespace moe::cpu {
namespace {

// Three quarters of the registers hold sums.
constexpr int kTileRows = kRegisters * 3 / 4 / kPanelVectors;

// Spreads the prefetching of a stretch of memory evenly over the arithmetic.
struct Prefetcher {
  uintptr_t address;
  int stride;
};

template <typename Dot>
class Matmul {
 public:
  // Copies x as [stretches of K, rows, kPanelSteps], so that a tile reads it in one run.
  Matmul(const Product& product, const Batch& batch, Scratch& scratch)
      : inner_(product.params.inner), rows_(batch.rows), tiles_(divide_up(rows_, kTileRows)) {
    x_ = reserve<float>(scratch, Scratch::x, divide_up(inner_, kDepth) * rows_ * kPanelSteps);
    for (int row = 0; row < rows_; ++row) {
      const int64_t first = int64_t(product.slots.x_row(batch.slots[row])) * inner_;
      for (int64_t k = 0; k < inner_; k += kDepth) {
        float* target = stretch(k) + row * kPanelSteps;
        const int depth = lesser(kDepth, inner_ - k);
        if constexpr (Dot::kDepth == 1) {
          widen(target, product.x, product.x_type, first + k, depth);
        } else {
          target[(depth - 1) / 2] = 0;  // An odd K leaves half a pair.
          std::memcpy(target, element_at(product.x, product.x_type, first + k), 2 * depth);
        }
      }
    }
  }

  void multiply(const Task& task, const Lines& lines, const Lines& next, Sums sums,
                Scratch& scratch) const {
    std::memset(sums.values, 0, sizeof(float) * rows_ * sums.stride);
    if (task.product->lines_are_columns) {
      multiply_across_lines(task, lines, next, sums, scratch);
    } else {
      multiply_along_lines(task, lines, sums, scratch);
    }
  }

 private:
  static constexpr int kDepth = kPanelSteps * Dot::kDepth;
  static constexpr int kStepsPerPrefetch = 2;

  float* stretch(int64_t k) const { return x_ + k / kDepth * rows_ * kPanelSteps; }

  void multiply_across_lines(const Task& task, const Lines& lines, const Lines& next, Sums sums,
                             Scratch& scratch) const {
    decltype(&decode_across_lines<E2m1Decoder, Dot>) decode = nullptr;
    with_decoder(lines.format(), [&]<typename D>(D) { decode = decode_across_lines<D, Dot>; });
    const int step_bytes = kPanelColumns * Dot::kDepth * lines.format().bits / 8;
    const int stride = divide_up(step_bytes * kStepsPerPrefetch, tiles_);
    Words panel[kPanelSteps * kPanelVectors];
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      const ScalesByGroup by_group(block, scratch);
      for (int line = 0; line < kPanelColumns; ++line) ahead.prefetch_scales(line);
      Prefetcher prefetcher{ahead.codes(kPanelColumns * block.line_bytes), stride};
      for (int64_t k = 0; k < inner_; k += kDepth) {
        decode(block, by_group, k, lesser(kDepth, inner_ - k), panel);
        multiply_panel(panel, k, {sums.at(0, column), sums.stride}, prefetcher);
      }
    };
    for_each_block<kPanelColumns>(task, lines, next, scratch, multiply_block);
  }

  void multiply_along_lines(const Task& task, const Lines& lines, Sums sums,
                            Scratch& scratch) const {
    decltype(&decode_along_lines<E2m1Decoder, Dot>) decode = nullptr;
    with_decoder(lines.format(), [&]<typename D>(D) { decode = decode_along_lines<D, Dot>; });
    const int into_group = task.first_column % lines.format().group;
    Words panel[kPanelSteps * kPanelVectors];
    Prefetcher idle{uintptr_t(panel), 0};
    for (int64_t k = 0; k < inner_; k += kDepth) {
      const int depth = lesser(kDepth, inner_ - k);
      const Block block = lines.line_parts(k, depth, task.first_column, task.columns, scratch);
      for (int column = 0; column < task.columns; column += kPanelColumns) {
        decode(block, into_group, column, depth, panel);
        multiply_panel(panel, k, {sums.at(0, column), sums.stride}, idle);
      }
    }
  }

  // Tiles are of nearly equal height, since a low one cannot keep the multipliers busy.
  void multiply_panel(const Words* panel, int64_t k, Sums sums, Prefetcher& prefetcher) const {
    const int steps = divide_up(lesser(kDepth, inner_ - k), Dot::kDepth);
    const int low = rows_ / tiles_, taller = rows_ % tiles_;
    for (int tile = 0, row = 0; tile < tiles_; ++tile) {
      const int height = low + (tile < taller);
      with_constant<kTileRows>(height, [&](auto rows) MOE_LAMBDA {
        multiply_tile<rows>(panel, stretch(k) + row * kPanelSteps, steps,
                            {sums.at(row, 0), sums.stride}, prefetcher);
      });
      row += height;
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void multiply_tile(const Words* panel, const float* x, int steps,
                                                      Sums sums, Prefetcher& prefetcher) {
    Floats tile[Rows][kPanelVectors] = {};
    const auto add_step = [&]() MOE_LAMBDA {
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words value = Words{} + load<uint32_t>(x + r * kPanelSteps);
        MOE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) tile[r][v] = Dot::add(tile[r][v], panel[v], value);
      }
      panel += kPanelVectors;
      ++x;
    };
    auto [ahead, stride] = prefetcher;
    for (; steps >= kStepsPerPrefetch; steps -= kStepsPerPrefetch, ahead += stride) {
      prefetch<Cache::second>(ahead);
      MOE_UNROLL
      for (int i = 0; i < kStepsPerPrefetch; ++i) add_step();
    }
    for (; steps > 0; --steps) add_step();
    prefetcher.address = ahead;
    MOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      MOE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* sum = sums.at(r, v * kLanes);
        store(sum, load<Floats>(sum) + tile[r][v]);
      }
    }
  }

  int inner_, rows_, tiles_;
  float* x_;
};

}  // namespace
}  // namespace moe::cpu
