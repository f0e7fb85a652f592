// A few rows of x times a matrix whose lines are columns. Memory sets the pace, so weights go from
// the decoder straight into the multiplier, and lanes run along K. A scale is applied once to a
// lane's sum of products, and a bias once to its group's sum of x.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/dots.h"
#include "csrc/cpu/kernel/integer_row.h"

namespace moe::cpu {
namespace {

// So many rows share one pass of the decoder. More would not fit in the registers.
constexpr int kRowsPerPass = kLanes == 16 ? 5 : 4, kMostShiftedRows = 2;

template <typename Decoder, typename Dot>
class Matvec {
 public:
  Matvec(const Product& product, const Batch& batch, const Format& format, Scratch& scratch)
      : inner_(product.params.inner),
        rows_(batch.rows),
        chunks_(divide_up(inner_, kChunk)),
        group_vectors_(divide_up(divide_up(inner_, format.group), kLanes)),
        row_vectors_((chunks_ * kOperands + group_vectors_) | 1),
        x_(reserve<Words>(scratch, Scratch::x, row_vectors_ * rows_)),
        strays_(kShifted<Dot> ? rows_ * (chunks_ / kChunksPerStray + 1) : 0, scratch) {
    if constexpr (kInteger<Dot>) {
      arrange_integers(product, batch, format, scratch);
    } else {
      arrange_floats(product, batch, format.group, scratch);
    }
  }

  bool holds_x() const { return !strays_.too_many(); }

  void multiply(const Task& task, const Lines& lines, const Lines& next, Sums sums,
                Scratch& scratch) const {
    const auto multiply_block = [&](const Block& block, int column, const Lookahead& ahead) {
      for (int row = 0; row < rows_; row += kRows) {
        with_constant<kRows>(lesser(kRows, rows_ - row), [&](auto rows) MOE_LAMBDA {
          pass<rows>(block, x_ + row * row_vectors_, sums.from(row, column), ahead);
        });
      }
      if constexpr (kShifted<Dot>) {
        for (int line = 0; line < kBlockLines; line += kLanes)
          add_strays(block, line, sums.from(0, column));
      }
    };
    for_each_block<kBlockLines>(task, lines, next, scratch, multiply_block);
  }

 private:
  static constexpr int kRows = kShifted<Dot> ? kMostShiftedRows : kRowsPerPass;
  // Enough lines to hide the cost of starting a block.
  static constexpr int kBlockLines = kLanes == 16 ? kLanes : kColumnStep;
  static constexpr int kChunksPerStray = 2;  // With more strays, float32 is faster.

  static constexpr int kChunk = Decoder::kChunk, kPerLane = Decoder::kPerLane;
  static constexpr int kSteps = kPerLane / Dot::kDepth;
  // Where steps outnumber the vectors that a chunk fills as bytes, a shift picks one byte of two.
  static constexpr int kByteVectors = kPerLane / 4;
  static constexpr int kParts = 1 + kShifted<Dot>;
  static constexpr bool kAmplified = Dot::kDepth == 1 && requires { Decoder::gain(0); };
  // A chunk of x has kParts operands for each step and, if it is integer, its lanes' units.
  static constexpr int kOperands = kSteps * kParts + kInteger<Dot>;

  // Step J multiplies codes J, J + kSteps, ... of each lane.
  template <int J>
  static MOE_INLINE Words weights(Words codes) {
    if constexpr (kInteger<Dot>) {
      return Decoder::template bytes<J % kByteVectors>(codes);
    } else if constexpr (Dot::kDepth == 2) {
      return Dot::template look_up<Decoder>(Decoder::split_evenly(codes) >> J * Decoder::kBits);
    } else if constexpr (kAmplified) {
      return Words(Decoder::template amplified<J>(codes));
    } else {
      return Words(Decoder::template value<J>(codes));
    }
  }

  // For each lane, its group less that of its chunk's first code.
  static MOE_INLINE Ints lane_groups(int group_shift) {
    return kLaneNumbers * kPerLane >> group_shift;
  }

  void arrange_floats(const Product& product, const Batch& batch, int group, Scratch& scratch) {
    float* values = reserve<float>(scratch, Scratch::row, chunks_ * kChunk);
    std::memset(values + inner_, 0, (chunks_ * kChunk - inner_) * sizeof(float));
    for (int row = 0; row < rows_; ++row) {
      widen(values, product.x, product.x_type, start_of_row(product, batch, row), inner_);
      Words* target = x_ + row * row_vectors_;
      for (int64_t k = 0; k < inner_; k += kChunk) {
        Floats dealt[kPerLane];
        deal(values + k, dealt);
        MOE_UNROLL
        for (int j = 0; j < kSteps; ++j) {
          if constexpr (kAmplified) dealt[j] *= 1.0f / Decoder::gain(j);
          const Floats pair[2] = {dealt[j], dealt[(j + kSteps) % kPerLane]};
          *target++ = Dot::operand(pair);
        }
      }
      for (int64_t i = 0; Decoder::kHasBias && i < group_vectors_; ++i) {
        *target++ = Words(group_sums(values, i * kLanes * group, group));
      }
    }
  }

  void arrange_integers(const Product& product, const Batch& batch, const Format& format,
                        Scratch& scratch) {
    const int shift = __builtin_ctz(format.group);
    IntegerRow<Dot> integers(inner_, format, scratch);
    for (int row = 0; row < rows_ && holds_x(); ++row) {
      integers.convert(product, batch, row, strays_);
      Words* target = x_ + row * row_vectors_;
      for (int64_t k = 0; k < inner_; k += kChunk) {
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
      const int64_t end = lesser(start + group, inner_);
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
    const int64_t line_bytes = block.line_bytes, groups = block.groups;
    const int group_shift = block.group_shift;
    const int64_t whole = inner_ / kChunk * kChunk, ragged_lanes = (inner_ - whole) / kPerLane;
    const int64_t x_stride = row_vectors_;
    const Words* x_sums = first_x + chunks_ * kOperands;
    const Ints lane_group = lane_groups(group_shift);
    Floats lane_sums[Rows][kBlockLines];

    // Memory delivers one stream fastest, but several rows of x, or AVX2's many narrow vectors, are
    // worth loading only once for two lines.
    constexpr int kLines = (Rows > 1 || kLanes == 8) && (kRegisters == 32 || Rows <= 2) ? 2 : 1;
    for (int64_t line = 0; line < kBlockLines; line += kLines) {
      const uint8_t* codes = first_codes + line * line_bytes;
      const float* scales = first_scales + line * groups;
      const Words* x = first_x;
      uintptr_t wanted = ahead.codes((line + kLines - 1) * line_bytes + Lookahead::kDistance);
      ahead.prefetch_pages(line * line_bytes, kLines * line_bytes);
      Floats total[kLines][Rows] = {};
      MOE_UNROLL
      for (int l = 0; l < kLines; ++l) {
        ahead.prefetch_scales(line + l);
        if (Decoder::kHasBias)
          add_biases(total[l], first_biases + (line + l) * groups, groups, x_sums, x_stride);
      }

      const auto add_next_chunk = [&](int64_t k, auto trim) MOE_LAMBDA {
        Words chunk[kLines];
        Floats scale[kLines];
        MOE_UNROLL
        for (int l = 0; l < kLines; ++l) {
          if (l == 0 || kLines * Decoder::kChunkBytes > kCacheLine) prefetch<Cache::first>(wanted);
          wanted += Decoder::kChunkBytes;
          chunk[l] = trim(Decoder::load_chunk(codes + l * line_bytes));
          scale[l] = trim(spread(scales + l * groups + (k >> group_shift), lane_group));
        }
        add_chunk(total, chunk, scale, x, x_stride);
        codes += Decoder::kChunkBytes;
        x += kOperands;
      };
      for (int64_t k = 0; k < whole; k += kChunk)
        add_next_chunk(k, [](auto lanes) MOE_LAMBDA { return lanes; });
      if (ragged_lanes > 0) {
        // The other lanes hold the next line's codes and scales, which may be NaN.
        add_next_chunk(whole,
                       [&](auto lanes) MOE_LAMBDA { return keep_first(lanes, ragged_lanes); });
      }
      MOE_UNROLL
      for (int i = 0; i < kLines * Rows; ++i)
        lane_sums[i % Rows][line + i / Rows] = total[i / Rows][i % Rows];
    }
    for (int row = 0; row < Rows; ++row) {
      for (int line = 0; line < kBlockLines; line += kLanes)
        store(sums.at(row, line), sum_each(lane_sums[row] + line));
    }
  }

  template <int Lines, int Rows>
  static MOE_INLINE void add_chunk(Floats (&total)[Lines][Rows], const Words* codes,
                                   const Floats* scale, const Words* x, int64_t x_stride) {
    typename Dot::Sum partial[Lines][Rows] = {};
    unrolled<kSteps>([&](auto j) MOE_LAMBDA {
      Words w[Lines];
      MOE_UNROLL
      for (int l = 0; l < Lines; ++l) w[l] = weights<j>(codes[l]);
      MOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Words operand[kParts];
        for (int i = 0; i < kParts; ++i) {
          operand[i] = x[r * x_stride + j * kParts + i];
          if (Lines > 1) operand[i] = in_register(operand[i]);
        }
        MOE_UNROLL
        for (int l = 0; l < Lines; ++l) {
          Words shifted = w[l];
          if constexpr (kShifted<Dot>) shifted = Dot::shift(shifted, operand[1]);
          partial[l][r] = Dot::add(partial[l][r], shifted, operand[0]);
        }
      }
    });
    MOE_UNROLL
    for (int i = 0; i < Lines * Rows; ++i) {
      const int l = i / Rows, r = i % Rows;
      const Floats sum = __builtin_convertvector(partial[l][r], Floats);
      total[l][r] +=
          (kInteger<Dot> ? sum * Floats(x[r * x_stride + kOperands - 1]) : sum) * scale[l];
    }
  }

  void add_strays(const Block& block, int64_t first, Sums sums) const {
    for (const Stray& stray : strays_) {
      const int64_t bit = int64_t(stray.k) * Decoder::kBits, group = stray.k >> block.group_shift;
      const auto by_line = [&](const float* values) MOE_LAMBDA {
        return vector_of<Floats>(
            [&](int64_t line) MOE_LAMBDA { return values[(first + line) * block.groups + group]; });
      };
      const Words codes = vector_of<Words>([&](int line) MOE_LAMBDA {
        return load<uint32_t>(block.codes + (first + line) * block.line_bytes + bit / 8);
      });
      const Floats w = weight<Decoder, 0>(codes >> uint32_t(bit % 8), by_line(block.scales),
                                          by_line(block.biases));
      float* target = sums.at(stray.row, first);
      store(target, load<Floats>(target) + stray.value * w);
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

  int inner_, rows_;
  int64_t chunks_, group_vectors_, row_vectors_;
  Words* x_;  // For each row: its chunks in the decoder's order, then its groups' sums.
  Strays strays_;
};

}  // namespace
}  // namespace moe::cpu
