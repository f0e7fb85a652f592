#pragma once

#include <cstddef>

namespace moe::cpu {

// One thread's working memory. It outlives a task, since fresh pages cost more than a small
// matmul.
class Scratch {
 public:
  enum Use {
    row,
    x,
    x_sums,
    outliers,
    outlier_starts,
    codes,
    scales,
    biases,
    by_group,
    gate,
    up,
    totals,
    kUses
  };

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();

  // Uninitialised, aligned to a cache line, and valid until the same use is asked for again.
  void* reserve(Use use, size_t bytes);

  // Frees everything if an unusual shape has made it large.
  void trim();

 private:
  void release(int use);

  void* buffers_[kUses] = {};
  size_t sizes_[kUses] = {};
};

}  // namespace moe::cpu
