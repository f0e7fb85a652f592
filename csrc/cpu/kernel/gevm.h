// A few rows of x times a matrix whose weight rows run along the columns. Each weight row is added
// to the sums in proportion to one element of x, straight from the decoder.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/weight_rows.h"

namespace moe::cpu {
namespace {

template <typename D>
class Gevm {
 public:
  Gevm(const Matmul& matmul, const Batch& batch, Scratch& scratch)
      : K_(matmul.params.K),
        rows_(batch.rows),
        x_(reserve<float>(scratch, Scratch::x, int64_t(rows_) * K_ + kLanes)) {
    for (int row = 0; row < rows_; ++row)
      widen(x_at(row, 0), matmul.x, matmul.x_type, start_of_row(matmul, batch, row), K_);
  }

  void multiply(const Task& task, const WeightRows& w_rows, const WeightRows&, Sums sums,
                Scratch& scratch) const {
    // [rows, chunks, kPerLane], since the decoder deals a chunk's columns out among its vectors.
    const int chunks = divide_up(task.columns, kChunk), row_vectors = chunks * kPerLane;
    Floats* dealt = reserve<Floats>(scratch, Scratch::row, rows_ * row_vectors);
    std::memset(dealt, 0, sizeof(Floats) * rows_ * row_vectors);
    const int into_group = task.first_column % w_rows.format().group;
    for (int64_t k = 0; k < K_; k += kBand) {
      const int depth = lesser(kBand, K_ - k);
      const Block block =
          w_rows.in_place(k, depth, depth, task.first_column, task.columns, scratch);
      for (int row = 0; row < rows_; ++row)
        add_band(block, into_group, depth, chunks, x_at(row, k), dealt + row * row_vectors);
    }
    for (int row = 0; row < rows_; ++row, dealt += row_vectors) {
      for (int column = 0; column < round_up(task.columns, kLanes); ++column) {
        *sums.at(row, column) =
            dealt[column / kChunk * kPerLane + column % kPerLane][column % kChunk / kPerLane];
      }
    }
  }

 private:
  static constexpr int kChunk = D::kChunk, kPerLane = D::kPerLane;
  static constexpr int kBand = 16;

  float* x_at(int row, int64_t k) const { return x_ + int64_t(row) * K_ + k; }

  MOE_NOINLINE static void add_band(const Block block, int into_group, int depth, int chunks,
                                    const float* x, Floats* __restrict dealt) {
    for (int chunk = 0; chunk < chunks; ++chunk, dealt += kPerLane) {
      const int column = into_group + chunk * kChunk, group = column >> block.group_shift;
      const Ints lane_group = ((column + kLaneNumbers * kPerLane) >> block.group_shift) - group;
      const uint8_t* codes = block.codes + chunk * D::kChunkBytes;
      Floats band[kPerLane] = {};
      for (int64_t w_row = 0, at = group; w_row < depth; ++w_row, at += block.groups) {
        prefetch<Cache::second>(uintptr_t(codes) + (w_row + kBand) * block.row_bytes);
        const Words fields = D::load_chunk(codes + w_row * block.row_bytes);
        const Floats scale = spread(block.scales + at, lane_group);
        const Floats bias = spread(block.biases + at, lane_group);
        unrolled<kPerLane>(
            [&](auto j) MOE_LAMBDA { band[j] += x[w_row] * weight<D, j>(fields, scale, bias); });
      }
      MOE_UNROLL
      for (int j = 0; j < kPerLane; ++j) dealt[j] += band[j];
    }
  }

  int K_, rows_;
  float* x_;
};

}  // namespace
}  // namespace moe::cpu
