// Rounds a row of x to int8, with one scale for each group of the weights that it will meet.
#pragma once

#include "csrc/cpu/kernel/lines.h"

namespace moe::cpu {
namespace {

class QuantizedRow {
 public:
  QuantizedRow(int inner, const Format& format, Scratch& scratch)
      : inner_(inner), group_(format.group), bits_(format.bits), groups_(inner / format.group) {
    const int64_t padded_groups = round_up(groups_ + kLanes, kLanes);
    const int64_t padded = round_up(inner, 2 * kVectorBytes);
    values_ = reserve<float>(scratch, Scratch::row, padded + padded / 4 + 2 * padded_groups);
    scales = values_ + padded;
    sums = scales + padded_groups;
    codes = reinterpret_cast<uint8_t*>(sums + padded_groups);
    std::memset(scales, 0, 2 * padded_groups * sizeof(float) + padded);
  }

  void quantize(const Product& product, const Batch& batch, int row) {
    widen(values_, product.x, product.x_type, start_of_row(product, batch, row), inner_);
    for (int first = 0; first < groups_; first += kLanes) quantize_groups(first);
    // Masking a word of 4-bit weights yields its even codes, then its odd ones.
    constexpr Bytes kEvenFirst =
        vector_of<Bytes>([](int i) { return (i & 8) + i % 4 * 2 + i / 4 % 2; });
    for (int64_t k = 0; bits_ == 4 && k < inner_; k += kVectorBytes) {
      store(codes + k, look_up(load<Bytes>(codes + k), kEvenFirst));
    }
  }

  // Each is padded with zeros to whole vectors. `sums` are of the groups' rounded values.
  uint8_t* codes;
  float* scales;
  float* sums;

 private:
  void quantize_groups(int first) {
    const int count = lesser(kLanes, groups_ - first), group = group_;
    const float* values = values_ + int64_t(first) * group;
    uint8_t* target = codes + int64_t(first) * group;

    // Magnitudes are compared as integers, so that NaN wins and reaches the result.
    const auto larger = [](Ints a, Ints b) MOE_LAMBDA { return a > b ? a : b; };
    Ints peaks[kLanes];
    for (int g = 0; g < kLanes; ++g) {
      Ints peak{};
      for (int k = 0; g < count && k < group; k += kLanes) {
        peak = larger(peak, load<Ints>(values + g * group + k) & 0x7FFFFFFF);
      }
      peaks[g] = peak;
    }
    const Floats scale = Floats(reduce_each(peaks, larger)) / 127.0f;
    const Floats inverse = scale > 0x1p-126f ? 1.0f / scale : Floats{};

    // Adding this rounds to an integer, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    Floats totals[kLanes];
    for (int g = 0; g < kLanes; ++g) {
      Floats total{};
      for (int k = 0; g < count && k < group; k += kLanes) {
        const Floats rounded = load<Floats>(values + g * group + k) * inverse[g] + kRounder;
        total += rounded - kRounder;
        store_low_bytes(target + g * group + k, Words(rounded));
      }
      totals[g] = total;
    }
    store(scales + first, scale);
    store(sums + first, sum_each(totals) * scale);
  }

  int inner_, group_, bits_, groups_;
  float* values_;
};

}  // namespace
}  // namespace moe::cpu
