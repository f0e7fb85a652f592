// The elements of x that an exact integer row cannot hold: those far smaller than their group's
// largest, and those that are huge, tiny or not finite. Each is multiplied on its own, in float32.
#pragma once

#include "csrc/cpu/kernel/weight_rows.h"

namespace moe::cpu {
namespace {

struct Outlier {
  int row, k;
  float value;
};

class Outliers {
 public:
  // `most` is the count beyond which float32 would be faster for all of x.
  Outliers(int64_t most, int64_t most_per_row, Scratch& scratch)
      : most_(most),
        most_per_row_(most_per_row),
        list_(reserve<Outlier>(scratch, Scratch::outliers, 2 * most)) {}

  bool too_many() const { return count_ > most_; }
  Outlier* begin() const { return list_; }
  Outlier* end() const { return list_ + count_; }

  // Adds values[k] for each bit k that is set. The bits are padded with zeros to whole words.
  void add(int row, const uint8_t* marks, const float* values, int K) {
    int64_t count = count_;
    for (int64_t first = 0; first < K; first += 64) {
      for (uint64_t bits = load<uint64_t>(marks + first / 8); bits; bits &= bits - 1, ++count) {
        const int k = first + __builtin_ctzll(bits);
        if (count < most_) list_[count] = {row, k, values[k]};
      }
    }
    count_ = count - count_ > most_per_row_ ? most_ + 1 : count;
  }

  // Afterwards, the outliers from k on start at from(k). Neighbours are then of different rows, and
  // do not wait for each other's sums.
  void sort_along_k(int K, Scratch& scratch) {
    starts_ = reserve<int>(scratch, Scratch::outlier_starts, K + int64_t(2));
    std::memset(starts_, 0, (K + size_t(2)) * sizeof(int));
    int* const ends = starts_ + 1;
    for (const Outlier& outlier : *this) ++ends[outlier.k + 1];
    for (int k = 0, total = 0; k < K; ++k) ends[k] = total += ends[k];
    for (const Outlier& outlier : *this) list_[most_ + ends[outlier.k]++] = outlier;
    list_ += most_;
  }

  const Outlier* from(int64_t k) const { return list_ + starts_[k]; }

 private:
  int64_t most_, most_per_row_, count_ = 0;
  Outlier* list_;
  int* starts_ = nullptr;
};

}  // namespace
}  // namespace moe::cpu
