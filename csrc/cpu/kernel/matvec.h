// A few rows of x times a matrix whose lines are columns. Memory sets the pace, so weights go from
// the decoder straight into the multiplier, and lanes run along K. A scale is applied once to a
// lane's sum of products, and a bias once to its group's sum of x.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/lines.h"

namespace moe::cpu {
namespace {

constexpr int kMatvecRows = 4;

template <typename Decoder, typename Dot>
class Matvec {
 public:
  // Puts x in the order in which the decoder yields codes.
  Matvec(const Product& product, const Batch& batch, int group, Scratch& scratch)
      : inner_(product.params.inner), rows_(batch.rows) {
    const int64_t chunks = divide_up(inner_, kChunk), padded = chunks * kChunk;
    const int64_t group_vectors = divide_up(divide_up(inner_, group), kLanes);
    x_ = reserve<Words>(scratch, Scratch::x, chunks * rows_ * kSteps);
    x_sums_ = reserve<Floats>(scratch, Scratch::x_sums, group_vectors * rows_);
    float* values = reserve<float>(scratch, Scratch::row, padded);
    std::memset(values + inner_, 0, (padded - inner_) * sizeof(float));
    for (int row = 0; row < rows_; ++row) {
      const int64_t x_row = product.slots.x_row(batch.slots[row]);
      widen(values, product.x, product.x_type, x_row * inner_, inner_);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        arrange_chunk(values + chunk * kChunk, x_ + (chunk * rows_ + row) * kSteps);
      }
      for (int64_t i = 0; Decoder::kHasBias && i < group_vectors; ++i) {
        x_sums_[i * rows_ + row] = group_sums(values, i * kLanes * group, group);
      }
    }
  }

  void multiply(const Task& task, const Lines& lines, const Lines& next, Sums sums,
                Scratch& scratch) const {
    for_each_block<kLanes>(
        task, lines, next, scratch, [&](const Block& block, int column, uintptr_t ahead) {
          with_constant<kMatvecRows>(rows_, [&](auto rows) {
            multiply_block<rows>(block, {sums.at(0, column), sums.stride}, ahead);
          });
        });
  }

 private:
  static constexpr int kChunk = Decoder::kChunk, kPerLane = Decoder::kPerLane;
  static constexpr int kSteps = kPerLane / Dot::kDepth;
  static constexpr bool kRaised = Dot::kDepth == 1 && requires { Decoder::raise(0); };

  // Step J multiplies code J of each lane and, in a pair, code J + kSteps.
  template <int J>
  static MOE_INLINE Words weights(Words codes) {
    if constexpr (Dot::kDepth == 2) {
      return Dot::look_up(Decoder::table(), codes >> J * Decoder::kBits);
    } else if constexpr (kRaised) {
      return Words(Decoder::template raised_value<J>(codes));
    } else {
      return Words(Decoder::template value<J>(codes));
    }
  }

  static MOE_INLINE void arrange_chunk(const float* values, Words* steps) {
    Floats dealt[kPerLane];
    MOE_UNROLL
    for (int j = 0; j < kPerLane; ++j) dealt[j] = load<Floats>(values + j * kLanes);
    deal(dealt);
    MOE_UNROLL
    for (int j = 0; j < kSteps; ++j) {
      if constexpr (kRaised) dealt[j] *= 1.0f / float(1 << Decoder::raise(j));
      const Floats pair[2] = {dealt[j], dealt[(j + kSteps) % kPerLane]};
      steps[j] = Dot::operand(pair);
    }
  }

  // The sums of kLanes groups from `start` on, and zeros past the row's end.
  Floats group_sums(const float* values, int64_t start, int group) const {
    Floats sums[kLanes];
    for (Floats& sum : sums) {
      sum = Floats{};
      const int64_t end = lesser(start + group, inner_);
      for (; start < end; start += kLanes) sum += load<Floats>(values + start);
    }
    return sum_each(sums);
  }

  template <int Rows>
  __attribute__((noinline)) void multiply_block(const Block& block, Sums sums,
                                                uintptr_t ahead) const {
    // Lines taken together share their loads of x and hide each other's latency.
    constexpr int kLines = Rows * 8 <= kRegisters ? 2 : 1;
    const int inner = inner_, groups = block.groups, group_shift = block.group_shift;
    const int64_t line_bytes = block.line_bytes;
    const Ints lane_groups = kLaneNumbers * kPerLane >> group_shift;
    Floats lane_sums[Rows][kLanes];

    for (int line = 0; line < kLanes; line += kLines) {
      Floats total[kLines][Rows] = {};
      const uint8_t* codes = block.codes + line * line_bytes;
      const float* scales = block.scales + int64_t(line) * groups;
      const Words* x = x_;
      uintptr_t wanted = ahead + line * line_bytes;

      // In a ragged last chunk, lanes from `real` on hold the next line's codes and scales.
      const auto add_chunk = [&](int k, auto trim) MOE_LAMBDA {
        MOE_UNROLL
        for (int at = 0; at < kLines * Decoder::kChunkBytes; at += kCacheLine)
          prefetch(wanted + at);
        Words chunk[kLines];
        Floats partial[kLines][Rows] = {};
        MOE_UNROLL
        for (int l = 0; l < kLines; ++l)
          chunk[l] = trim(Decoder::load_chunk(codes + l * line_bytes));
        unrolled<kSteps>([&](auto j) MOE_LAMBDA {
          MOE_UNROLL
          for (int l = 0; l < kLines; ++l) {
            const Words w = weights<j>(chunk[l]);
            MOE_UNROLL
            for (int r = 0; r < Rows; ++r)
              partial[l][r] = Dot::add(partial[l][r], w, x[r * kSteps + j]);
          }
        });
        MOE_UNROLL
        for (int l = 0; l < kLines; ++l) {
          const Floats scale = trim(spread(scales + l * groups + (k >> group_shift), lane_groups));
          MOE_UNROLL
          for (int r = 0; r < Rows; ++r) total[l][r] += partial[l][r] * scale;
        }
        codes += Decoder::kChunkBytes;
        wanted += kLines * Decoder::kChunkBytes;
        x += Rows * kSteps;
      };
      int k = 0;
      for (; k <= inner - kChunk; k += kChunk)
        add_chunk(k, [](auto whole) MOE_LAMBDA { return whole; });
      if (const int real = (inner - k) / kPerLane) {
        add_chunk(k, [=](auto ragged) MOE_LAMBDA { return keep_first(ragged, real); });
      }

      for (int group = 0; Decoder::kHasBias && group < groups; group += kLanes) {
        MOE_UNROLL
        for (int l = 0; l < kLines; ++l) {
          const float* biases = block.biases + int64_t(line + l) * groups;
          const Floats bias = keep_first(load<Floats>(biases + group), groups - group);
          MOE_UNROLL
          for (int r = 0; r < Rows; ++r) total[l][r] += bias * x_sums_[group / kLanes * Rows + r];
        }
      }
      MOE_UNROLL
      for (int i = 0; i < kLines * Rows; ++i) {
        lane_sums[i % Rows][line + i / Rows] = total[i / Rows][i % Rows];
      }
    }
    for (int row = 0; row < Rows; ++row) store(sums.at(row, 0), sum_each(lane_sums[row]));
  }

  int inner_, rows_;
  Words* x_;        // [chunks, rows, kSteps]
  Floats* x_sums_;  // [groups / kLanes, rows]
};

}  // namespace
}  // namespace moe::cpu
