// A row of x as integers, with one unit for each group of the weights that it will meet. Bytes are
// rounded. Shorts are exact: what they cannot hold becomes a outlier, and leaves a zero behind.
#pragma once

#include "csrc/cpu/kernel/decoders.h"
#include "csrc/cpu/kernel/dots.h"
#include "csrc/cpu/kernel/outliers.h"
#include "portable/activations.h"

namespace moe::cpu {
namespace {

// A lane of weights yields codes J, J + steps, ... in step J. This is where that puts code k.
template <typename Dot>
constexpr int place_in_steps(int k, int per_lane) {
  const int steps = per_lane / Dot::kDepth;
  return (k & -per_lane) + (k & (steps - 1)) * Dot::kDepth +
         ((k & (per_lane - 1)) >> __builtin_ctz(steps));
}

template <typename Dot>
class IntegerRow {
 public:
  static constexpr int kSize = 4 / Dot::kDepth;

  IntegerRow(int K, const Format& format, Scratch& scratch)
      : K_(K), group_(format.group), groups_(K / format.group), step_(integer_step(format)) {
    const int64_t padded_groups = round_up(groups_ + kLanes, kLanes);
    const int64_t padded = round_up(K, 8 * kLanes), zeroed = 2 * padded_groups + 2 * padded;
    values_ = reserve<float>(scratch, Scratch::row, padded + zeroed);
    digits = reinterpret_cast<uint8_t*>(values_ + padded);
    powers = digits + 2 * padded;
    marks_ = powers + 2 * padded;
    units = values_ + 3 * padded;
    sums = units + padded_groups;
    std::memset(digits + K * kSize, 0, (padded - K) * kSize);
    std::memset(powers + K * kSize, 0, (padded - K) * kSize);
    std::memset(marks_ + K / 8, 0, 8);
    std::memset(units, 0, 2 * padded_groups * sizeof(float));
    for (int i = 0; i < kVectorBytes; ++i) {
      const int place = place_in_steps<Dot>(i / kSize, codes_per_lane(format.bits));
      order_[place * kSize + i % kSize] = i % 16;
    }
  }

  void convert(const Matmul& matmul, const Batch& batch, int row, Outliers& outliers) {
    widen(values_, matmul.x, matmul.x_type, start_of_row(matmul, batch, row), K_);
    for (int first = 0; first < groups_; first += kLanes) convert_groups(first);
    for (int64_t at = 0; at < int64_t(K_) * kSize; at += kVectorBytes) {
      store(digits + at, look_up(load<Bytes>(digits + at), order_));
      if (kShifted<Dot>) store(powers + at, look_up(load<Bytes>(powers + at), order_));
    }
    if (kExact<Dot>) outliers.add(row, marks_, values_, K_);
  }

  // An element is its digits, times its power if Dot shifts, times its group's unit. `sums` are of
  // what the groups hold. Each array is padded with zeros to whole chunks.
  uint8_t *digits, *powers;
  float *units, *sums;

 private:
  // Adding this rounds to an integer, and leaves it in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  void convert_groups(int first) {
    const int count = lesser(kLanes, groups_ - first), group = group_;
    const int64_t start = int64_t(first) * group;
    const IntegerRow row = *this;

    // Magnitudes are compared as integers, so that NaN wins.
    Ints peaks[kLanes];
    for (int g = 0; g < kLanes; ++g) {
      Ints peak{};
      for (int k = 0; g < count && k < group; k += kLanes) {
        peak = larger(peak, load<Ints>(values_ + start + g * group + k) & 0x7FFFFFFF);
      }
      peaks[g] = peak;
    }
    const Floats unit =
        unit_for(reduce_each(peaks, [](Ints a, Ints b) MOE_LAMBDA { return larger(a, b); }));
    const Floats inverse = unit > 0x1p-126f ? 1.0f / unit : Floats{};

    Floats totals[kLanes];
    for (int g = 0; g < kLanes; ++g) {
      Floats total{};
      for (int k = 0; g < count && k < group; k += kLanes) {
        total += row.convert_vector(start + g * group + k, splat(unit[g]), splat(inverse[g]));
      }
      totals[g] = total;
    }
    store(units + first, unit * step_);
    store(sums + first, sum_each(totals) * unit);
  }

  static MOE_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

  static MOE_INLINE Floats unit_for(Ints peak) {
    if constexpr (kExact<Dot>) {
      // A power of two, within limits that keep every integer sum times it a normal number.
      const Floats leading = Floats(peak & 0x7F800000);
      return at_least(at_most(leading, 0x1p100f), 0x1p-100f) / (1 << (14 + Dot::kMostShift));
    } else {
      return Floats(peak) / 127.0f;
    }
  }

  // Returns what was stored, in units.
  MOE_INLINE Floats convert_vector(int64_t k, Floats unit, Floats inverse) const {
    const Floats x = load<Floats>(values_ + k);
    if constexpr (kExact<Dot>) {
      const Floats scaled = x * inverse;
      // The least shift that leaves 15 bits, in the place of an exponent.
      Words shift{};
      if constexpr (kShifted<Dot>) {
        const Floats leading = Floats(Words(scaled) & 0x7F800000);
        const Floats least = splat(0x1p14f);
        shift = Words(at_least(at_most(leading, 0x1p14f * (1 << Dot::kMostShift)), 0x1p14f)) -
                Words(least);
        store(powers + 2 * k, halves_of<0>((Words{} + 1) << (shift >> 23)));
      }
      const Ints digit = Ints(Words(Floats(Words(scaled) - shift) + kRounder) << 16) >> 16;
      const Floats held = to_floats(Words(digit) << (shift >> 23));
      const Ints exact = held * unit == x;
      marks_[k / 8] = ~lane_bits(exact);
      store(digits + 2 * k, halves_of<0>(Words(digit & exact)));
      return Floats(Ints(held) & exact);
    } else {
      const Floats rounded = x * inverse + kRounder;
      store_low_bytes(digits + k, Words(rounded));
      return rounded - kRounder;
    }
  }

  int K_, group_, groups_;
  float step_;
  float* values_;
  uint8_t* marks_;  // A bit for each outlier.
  Bytes order_;
};

}  // namespace
}  // namespace moe::cpu
