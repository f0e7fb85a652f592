// A few rows of x times a matrix whose lines are columns. Memory sets the pace, so weights go from
// the decoder straight into the multiplier, and lanes run along K. A scale is applied once to a
// lane's sum of products, and a bias once to its group's sum of x.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/lines.h"

namespace moe::cpu {
namespace {

constexpr int kMatvecRows = 4;
constexpr int kPrefetchDistance = 6144;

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
        task, lines, next, scratch, [&](const Block& block, int column, const Lookahead& ahead) {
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
                                                const Lookahead& lookahead) const {
    const Lookahead ahead = lookahead;
    const auto [first_codes, line_bytes, first_scales, first_biases, groups, group_shift] = block;
    const int64_t whole = inner_ / kChunk * kChunk, ragged_lanes = (inner_ - whole) / kPerLane;
    const Ints lane_groups = kLaneNumbers * kPerLane >> group_shift;
    Floats lane_sums[Rows][kLanes];

    // One line at a time: memory delivers one stream faster than two neighbouring ones.
    for (int64_t line = 0; line < kLanes; ++line) {
      const uint8_t* codes = first_codes + line * line_bytes;
      const float* scales = first_scales + line * groups;
      const Words* x = x_;
      const uintptr_t lead = ahead.codes(line * line_bytes + kPrefetchDistance) - uintptr_t(codes);
      ahead.prefetch_scales(line);

      Floats total[Rows] = {};
      if (Decoder::kHasBias) add_biases(total, first_biases + line * groups, groups);
      for (int64_t k = 0; k < whole; k += kChunk) {
        prefetch<Cache::first>(uintptr_t(codes) + lead);
        add_chunk(total, Decoder::load_chunk(codes), x,
                  spread(scales + (k >> group_shift), lane_groups));
        codes += Decoder::kChunkBytes;
        x += Rows * kSteps;
      }
      if (ragged_lanes > 0) {
        // The other lanes hold the next line's codes and scales, which may be NaN.
        prefetch<Cache::first>(uintptr_t(codes) + lead);
        add_chunk(total, keep_first(Decoder::load_chunk(codes), ragged_lanes), x,
                  keep_first(spread(scales + (whole >> group_shift), lane_groups), ragged_lanes));
      }
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) lane_sums[r][line] = total[r];
    }
    for (int row = 0; row < Rows; ++row) store(sums.at(row, 0), sum_each(lane_sums[row]));
  }

  template <int Rows>
  static MOE_INLINE void add_chunk(Floats (&total)[Rows], Words codes, const Words* x,
                                   Floats scale) {
    Floats partial[Rows] = {};
    unrolled<kSteps>([&](auto j) MOE_LAMBDA {
      const Words w = weights<j>(codes);
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        partial[r] = Dot::add(partial[r], w, x[r * kSteps + j]);
      }
    });
    MOE_UNROLL
    for (int r = 0; r < Rows; ++r) total[r] += partial[r] * scale;
  }

  template <int Rows>
  MOE_INLINE void add_biases(Floats (&total)[Rows], const float* biases, int groups) const {
    const Floats* x_sums = x_sums_;
    const auto add = [&](Floats bias) MOE_LAMBDA {
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) total[r] += bias * *x_sums++;
    };
    const int ragged = groups % kLanes, whole = groups - ragged;
    for (int64_t group = 0; group < whole; group += kLanes) add(load<Floats>(biases + group));
    if (ragged > 0) add(keep_first(load<Floats>(biases + whole), ragged));
  }

  int inner_, rows_;
  Words* x_;        // [chunks, rows, kSteps]
  Floats* x_sums_;  // [groups / kLanes, rows]
};

}  // namespace
}  // namespace moe::cpu
