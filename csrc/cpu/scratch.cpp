#include "csrc/cpu/scratch.h"

#include <new>
#include <numeric>

namespace moe::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kRetainedBytes = size_t(8) << 20;

}  // namespace

Scratch::~Scratch() {
  for (int use = 0; use < kUses; ++use) release(use);
}

void* Scratch::reserve(Use use, size_t bytes) {
  if (buffers_[use] == nullptr || bytes > sizes_[use]) {
    release(use);
    buffers_[use] = operator new(bytes, kAlignment);
    sizes_[use] = bytes;
  }
  return buffers_[use];
}

void Scratch::trim() {
  if (std::accumulate(sizes_, sizes_ + kUses, size_t(0)) <= kRetainedBytes) return;
  for (int use = 0; use < kUses; ++use) release(use);
}

void Scratch::release(int use) {
  operator delete(buffers_[use], kAlignment);
  buffers_[use] = nullptr;
  sizes_[use] = 0;
}

}  // namespace moe::cpu
