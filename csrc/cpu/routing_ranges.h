#pragma once

#include <algorithm>

#include "csrc/cpu/parallel.h"

namespace moe::cpu {

// Calls body(first, last) on ranges of `count` items, each long enough to be worth a thread's time.
template <typename Body>
void for_ranges(int count, int64_t bytes_per_item, Body body) {
  constexpr int64_t kBytesPerRange = 256 * 1024;
  const int64_t size = std::max<int64_t>(1, kBytesPerRange / std::max<int64_t>(1, bytes_per_item));
  if (count <= size) return body(0, count);
  parallel_for((count + size - 1) / size, [&](int64_t range) {
    body(int(range * size), int(std::min<int64_t>(count, (range + 1) * size)));
  });
}

}  // namespace moe::cpu
