// A few rows of x times a matrix whose weight rows are columns. Memory sets the pace, so weights go
// from the decoder straight into the multiplier, and lanes run along K. A scale is applied once to
// a lane's sum of products, and a bias once to its group's sum of x.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/dots.h"
#include "csrc/cpu/kernel/integer_row.h"

namespace moe::cpu {
namespace {

// So many rows share one pass of the decoder. More would not fit in the registers.
constexpr int kRowsPerPass = kLanes == 16 ? 5 : 4, kMostShiftedRows = 2;

template <typename D, typename Dot>
class Gemv {
 public:
  Gemv(const Matmul& matmul, const Batch& batch, const Format& format, Scratch& scratch)
      : K_(matmul.params.K),
        rows_(batch.rows),
        chunks_(divide_up(K_, kChunk)),
        group_vectors_(divide_up(divide_up(K_, format.group), kLanes)),
        row_vectors_((chunks_ * kOperands + group_vectors_) | 1),
        x_(reserve<Words>(scratch, Scratch::x, row_vectors_ * rows_)),
        outliers_(kShifted<Dot> ? rows_ * most_outliers() : 0,
                  matmul.is_invariant ? most_outliers() : K_, scratch) {
    if constexpr (kInteger<Dot>) {
      arrange_integers(matmul, batch, format, scratch);
    } else {
      arrange_floats(matmul, batch, format.group, scratch);
    }
  }

  bool holds_x() const { return !outliers_.too_many(); }

  void multiply(const Task& task, const WeightRows& w_rows, const WeightRows& next, Sums sums,
                Scratch& scratch) const {
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      for (int row = 0; row < rows_; row += kRows) {
        with_constant<kRows>(lesser(kRows, rows_ - row), [&](auto rows) MOE_LAMBDA {
          pass<rows>(block, x_ + row * row_vectors_, sums.from(row, column), ahead);
        });
      }
      if constexpr (kShifted<Dot>) {
        for (int w_row = 0; w_row < kBlockRows; w_row += kLanes)
          add_outliers(block, w_row, sums.from(0, column));
      }
    };
    for_each_block<kBlockRows>(task, w_rows, next, scratch, multiply_block);
  }

 private:
  static constexpr int kRows = kShifted<Dot> ? kMostShiftedRows : kRowsPerPass;
  // Enough weight rows to hide the cost of starting a block.
  static constexpr int kBlockRows = kLanes == 16 ? kLanes : kColumnStep;
  static constexpr int kChunksPerOutlier = 2;  // With more outliers, float32 is faster.

  static constexpr int kChunk = D::kChunk, kPerLane = D::kPerLane;
  static constexpr int kSteps = kPerLane / Dot::kDepth;
  // Where steps outnumber the vectors that a chunk fills as bytes, a shift picks one byte of two.
  static constexpr int kByteVectors = kPerLane / 4;
  static constexpr int kParts = 1 + kShifted<Dot>;
  static constexpr bool kAmplified = Dot::kDepth == 1 && requires { D::gain(0); };
  // A chunk of x has kParts operands for each step and, if it is integer, its lanes' units.
  static constexpr int kOperands = kSteps * kParts + kInteger<Dot>;

  // Step J multiplies codes J, J + kSteps, ... of each lane.
  template <int J>
  static MOE_INLINE Words weights(Words codes) {
    if constexpr (kInteger<Dot>) {
      return D::template bytes<J % kByteVectors>(codes);
    } else if constexpr (Dot::kDepth == 2) {
      return Dot::template look_up<D>(D::split_evenly(codes) >> J * D::kBits);
    } else if constexpr (kAmplified) {
      return Words(D::template amplified<J>(codes));
    } else {
      return Words(D::template value<J>(codes));
    }
  }

  // In one row.
  int64_t most_outliers() const { return chunks_ / kChunksPerOutlier + 1; }

  // For each lane, its group less that of its chunk's first code.
  static MOE_INLINE Ints lane_groups(int group_shift) {
    return kLaneNumbers * kPerLane >> group_shift;
  }

  void arrange_floats(const Matmul& matmul, const Batch& batch, int group, Scratch& scratch) {
    float* values = reserve<float>(scratch, Scratch::row, chunks_ * kChunk);
    std::memset(values + K_, 0, (chunks_ * kChunk - K_) * sizeof(float));
    for (int row = 0; row < rows_; ++row) {
      widen(values, matmul.x, matmul.x_type, start_of_row(matmul, batch, row), K_);
      Words* target = x_ + row * row_vectors_;
      for (int64_t k = 0; k < K_; k += kChunk) {
        Floats dealt[kPerLane];
        deal(values + k, dealt);
        MOE_UNROLL
        for (int j = 0; j < kSteps; ++j) {
          if constexpr (kAmplified) dealt[j] *= 1.0f / D::gain(j);
          const Floats pair[2] = {dealt[j], dealt[(j + kSteps) % kPerLane]};
          *target++ = Dot::operand(pair);
        }
      }
      for (int64_t i = 0; D::kHasBias && i < group_vectors_; ++i) {
        *target++ = Words(group_sums(values, i * kLanes * group, group));
      }
    }
  }

  void arrange_integers(const Matmul& matmul, const Batch& batch, const Format& format,
                        Scratch& scratch) {
    const int shift = __builtin_ctz(format.group);
    IntegerRow<Dot> integers(K_, format, scratch);
    for (int row = 0; row < rows_ && holds_x(); ++row) {
      integers.convert(matmul, batch, row, outliers_);
      Words* target = x_ + row * row_vectors_;
      for (int64_t k = 0; k < K_; k += kChunk) {
        Words digits[kSteps], powers[kSteps];
        deal(integers.digits + k * integers.kSize, digits);
        if (kShifted<Dot>) deal(integers.powers + k * integers.kSize, powers);
        MOE_UNROLL
        for (int j = 0; j < kSteps; ++j) {
          *target++ = digits[j];
          if (kShifted<Dot>) *target++ = powers[j] << j / kByteVectors * 8;
        }
        *target++ = Words(spread(integers.units + (k >> shift), lane_groups(shift)));
      }
      copy_bytes(target, integers.sums, group_vectors_ * kVectorBytes);
    }
  }

  // The sums of kLanes groups from `start` on, and zeros past the row's end.
  Floats group_sums(const float* values, int64_t start, int group) const {
    Floats sums[kLanes];
    for (Floats& sum : sums) {
      Floats total{};
      const int64_t end = lesser(start + group, K_);
      for (; start < end; start += kLanes) total += load<Floats>(values + start);
      sum = total;
    }
    return sum_each(sums);
  }

  template <int Rows>
  MOE_NOINLINE void pass(const Block& block, const Words* first_x, Sums sums,
                         const Lookahead& lookahead) const {
    const Lookahead ahead = lookahead;
    const uint8_t* first_codes = block.codes;
    const float *first_scales = block.scales, *first_biases = block.biases;
    const int64_t row_bytes = block.row_bytes, groups = block.groups;
    const int group_shift = block.group_shift;
    const int64_t whole = K_ / kChunk * kChunk, ragged_lanes = (K_ - whole) / kPerLane;
    const int64_t x_stride = row_vectors_;
    const Words* x_sums = first_x + chunks_ * kOperands;
    const Ints lane_group = lane_groups(group_shift);
    Floats lane_sums[Rows][kBlockRows];

    // Memory delivers one stream fastest, but several rows of x, or AVX2's many narrow vectors, are
    // worth loading only once for two weight rows.
    constexpr int kWeightRows =
        (Rows > 1 || kLanes == 8) && (kRegisters == 32 || Rows <= 2) ? 2 : 1;
    for (int64_t w_row = 0; w_row < kBlockRows; w_row += kWeightRows) {
      const uint8_t* codes = first_codes + w_row * row_bytes;
      const float* scales = first_scales + w_row * groups;
      const Words* x = first_x;
      uintptr_t wanted = ahead.codes((w_row + kWeightRows - 1) * row_bytes + Lookahead::kDistance);
      ahead.prefetch_pages(w_row * row_bytes, kWeightRows * row_bytes);
      Floats total[kWeightRows][Rows] = {};
      MOE_UNROLL
      for (int l = 0; l < kWeightRows; ++l) {
        ahead.prefetch_scales(w_row + l);
        if (D::kHasBias)
          add_biases(total[l], first_biases + (w_row + l) * groups, groups, x_sums, x_stride);
      }

      const auto add_next_chunk = [&](int64_t k, auto trim) MOE_LAMBDA {
        Words chunk[kWeightRows];
        Floats scale[kWeightRows] = {};
        MOE_UNROLL
        for (int l = 0; l < kWeightRows; ++l) {
          if (l == 0 || kWeightRows * D::kChunkBytes > kCacheLine) prefetch<Cache::first>(wanted);
          wanted += D::kChunkBytes;
          chunk[l] = trim(D::load_chunk(codes + l * row_bytes));
          if (D::kHasScale)
            scale[l] = trim(spread(scales + l * groups + (k >> group_shift), lane_group));
        }
        add_chunk(total, chunk, scale, x, x_stride);
        codes += D::kChunkBytes;
        x += kOperands;
      };
      for (int64_t k = 0; k < whole; k += kChunk)
        add_next_chunk(k, [](auto lanes) MOE_LAMBDA { return lanes; });
      if (ragged_lanes > 0) {
        // The other lanes hold the next weight row's codes and scales, which may be NaN.
        add_next_chunk(whole,
                       [&](auto lanes) MOE_LAMBDA { return keep_first(lanes, ragged_lanes); });
      }
      MOE_UNROLL
      for (int i = 0; i < kWeightRows * Rows; ++i)
        lane_sums[i % Rows][w_row + i / Rows] = total[i / Rows][i % Rows];
    }
    for (int row = 0; row < Rows; ++row) {
      for (int w_row = 0; w_row < kBlockRows; w_row += kLanes)
        store(sums.at(row, w_row), sum_each(lane_sums[row] + w_row));
    }
  }

  template <int WeightRows, int Rows>
  static MOE_INLINE void add_chunk(Floats (&total)[WeightRows][Rows], const Words* codes,
                                   const Floats* scale, const Words* x, int64_t x_stride) {
    typename Dot::Sum partial[WeightRows][Rows] = {};
    unrolled<kSteps>([&](auto j) MOE_LAMBDA {
      Words w[WeightRows];
      MOE_UNROLL
      for (int l = 0; l < WeightRows; ++l) w[l] = weights<j>(codes[l]);
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Words operand[kParts];
        for (int i = 0; i < kParts; ++i) {
          operand[i] = x[r * x_stride + j * kParts + i];
          if (WeightRows > 1) operand[i] = in_register(operand[i]);
        }
        MOE_UNROLL
        for (int l = 0; l < WeightRows; ++l) {
          Words shifted = w[l];
          if constexpr (kShifted<Dot>) shifted = Dot::shift(shifted, operand[1]);
          partial[l][r] = Dot::add(partial[l][r], shifted, operand[0]);
        }
      }
    });
    MOE_UNROLL
    for (int i = 0; i < WeightRows * Rows; ++i) {
      const int l = i / Rows, r = i % Rows;
      const Floats sum = __builtin_convertvector(partial[l][r], Floats);
      const Floats unscaled = kInteger<Dot> ? sum * Floats(x[r * x_stride + kOperands - 1]) : sum;
      total[l][r] += D::kHasScale ? unscaled * scale[l] : unscaled;
    }
  }

  void add_outliers(const Block& block, int64_t first, Sums sums) const {
    for (const Outlier& outlier : outliers_) {
      const int64_t bit = int64_t(outlier.k) * D::kBits, group = outlier.k >> block.group_shift;
      const auto by_w_row = [&](const float* values) MOE_LAMBDA {
        return vector_of<Floats>([&](int64_t w_row) MOE_LAMBDA {
          return values[(first + w_row) * block.groups + group];
        });
      };
      const Words codes = vector_of<Words>([&](int w_row) MOE_LAMBDA {
        return load<uint32_t>(block.codes + (first + w_row) * block.row_bytes + bit / 8);
      });
      const Floats w =
          weight<D, 0>(codes >> uint32_t(bit % 8), by_w_row(block.scales), by_w_row(block.biases));
      float* target = sums.at(outlier.row, first);
      store(target, load<Floats>(target) + outlier.value * w);
    }
  }

  template <int Rows>
  static MOE_INLINE void add_biases(Floats (&total)[Rows], const float* biases, int groups,
                                    const Words* x_sums, int64_t x_stride) {
    const auto add = [&](Floats bias) MOE_LAMBDA {
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) total[r] += bias * Floats(x_sums[r * x_stride]);
      ++x_sums;
    };
    const int ragged = groups % kLanes, whole = groups - ragged;
    for (int64_t group = 0; group < whole; group += kLanes) add(load<Floats>(biases + group));
    if (ragged > 0) add(keep_first(load<Floats>(biases + whole), ragged));
  }

  int K_, rows_;
  int64_t chunks_, group_vectors_, row_vectors_;
  Words* x_;  // For each row: its chunks in the decoder's order, then its groups' sums.
  Outliers outliers_;
};

}  // namespace
}  // namespace moe::cpu
