#include <algorithm>
#include <bit>

#include "csrc/plan/plan.h"
#include "portable/routing_params.h"
#include "portable/tiles.h"

namespace moe {

int choose_sort_chunk(int slots, int experts, bool counts_first) {
  // Every threadgroup reads all chunks' counts, or else all slots, so the chunks must stay few.
  const int64_t most =
      counts_first ? std::clamp<int64_t>(4 * int64_t(slots) / experts, 1, 128) : 16;
  const int64_t turns = (slots + most * kSortThreads - 1) / (most * kSortThreads);
  return int(std::max<int64_t>(turns, 1) * kSortThreads);
}

int choose_copy_span(int sources, int rows, int row_bytes) {
  // A source is read once for each of its slots, and a narrow pass finds it in cache again.
  constexpr uint64_t kCacheBytes = 4 << 20, kNarrowest = 256;
  if (rows < 2 * int64_t(sources) || sources == 0) return row_bytes;
  return int(
      std::min<uint64_t>(row_bytes, std::max(std::bit_floor(kCacheBytes / sources), kNarrowest)));
}

Split choose_split(const MatmulParams& p, const Format& format, bool transpose, int most) {
  if (!transpose) return {1, most};

  const int pack = format.bits > 8 ? 8 : format.bits > 5 || format.group == 16 ? 16 : 32;
  const int steps = std::max(1, (p.K + kLanesPerRow * pack - 1) / (kLanesPerRow * pack));
  const int slots = std::max(1, p.slots_per_output);
  Split best{1, 1};
  double best_cost = 0;
  for (int split_slots = 1; split_slots <= std::min(most, slots); split_slots++) {
    for (int split_k = 1; split_k <= std::min(most / split_slots, steps); split_k++) {
      // Steps that the slowest SIMD group takes, each new slot counting as half a step.
      const double cost =
          (slots + split_slots - 1) / split_slots * ((steps + split_k - 1) / split_k + 0.5);
      if (best_cost == 0 || cost < best_cost) best = {split_slots, split_k}, best_cost = cost;
    }
  }
  return best;
}

}  // namespace moe
