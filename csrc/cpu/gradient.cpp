// Divides the backward pass's own kernels into tasks. No sum is split between tasks.
#include "csrc/cpu/gradient.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "csrc/cpu/parallel.h"
#include "csrc/cpu/routing_ranges.h"

namespace moe::cpu {
namespace {

// A task's sums and rows stay in the second cache.
constexpr int kOuterColumns = 512;

}  // namespace

void run(const ActivationGradient& job, int instruction_set) {
  const auto kernel = gradients_for(instruction_set).activation;
  for_ranges(job.params.slots, 12 * int64_t(job.params.columns), [&](int first, int end) {
    thread_local Scratch scratch;
    kernel(job, first, end, scratch);
    scratch.trim();
  });
}

void run(const OuterSums& job, int instruction_set) {
  const OuterSumsParams& p = job.params;
  // Counted one place late, so that filling leaves each expert's start at its own.
  std::vector<int> starts(p.experts + 2), slots(job.slots.p.count);
  for (int slot = 0; slot < job.slots.p.count; ++slot) {
    if (const int expert = job.slots.expert(slot); expert >= 0) ++starts[expert + 2];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int slot = 0; slot < job.slots.p.count; ++slot) {
    if (const int expert = job.slots.expert(slot); expert >= 0) slots[starts[expert + 1]++] = slot;
  }

  const auto kernel = gradients_for(instruction_set).outer_sums;
  const int64_t ranges = (p.wide + kOuterColumns - 1) / kOuterColumns;
  parallel_for(p.experts * ranges, [&](int64_t index) {
    const int expert = int(index / ranges), first = int(index % ranges) * kOuterColumns;
    thread_local Scratch scratch;
    kernel(job,
           {expert, slots.data() + starts[expert], starts[expert + 1] - starts[expert], first,
            std::min(kOuterColumns, p.wide - first)},
           scratch);
    scratch.trim();
  });
}

}  // namespace moe::cpu
