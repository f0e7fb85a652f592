#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace moe::cpu {

// A large output is fresh memory, and on Linux faulting it in by small pages can take longer than
// the kernel that fills it. NumPy gives the same advice for its arrays.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace moe::cpu
