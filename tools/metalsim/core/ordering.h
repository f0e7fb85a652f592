// Decides whether a barrier separates two accesses by threads of one threadgroup.
//
// A stamp is, from the top: a clock that ticks at barriers (19 bits), "by an atomic update",
// "several SIMD groups", the SIMD group (5 bits), "several lanes", the lane (5 bits). Zero means
// never.
#pragma once

#include "state.h"

namespace __metalsim {

constexpr Stamp several_lanes = 1 << 5;
constexpr Stamp simd_unit = 1 << 6;
constexpr Stamp several_simds = 1 << 11;
constexpr Stamp by_update = 1 << 12;
constexpr Stamp tick = 1 << 13;
constexpr Stamp identity_bits = by_update - 1;

constexpr Stamp identity_of(u32 thread) {
  return thread / simd_width * simd_unit + thread % simd_width;
}
constexpr u32 thread_of(Stamp stamp) {
  return stamp / simd_unit % 32 * simd_width + stamp % simd_width;
}

inline Stamp running;  // The identity of the thread that is running.

// There is one for each kind of memory, because a barrier orders only the kinds that it names.
class Ordering {
 public:
  void start_threadgroup() {
    *this = {};
    pass_threadgroup_barrier();
  }

  void pass_threadgroup_barrier() {
    advance();
    threadgroup_barrier_ = now_;
  }

  void pass_simdgroup_barrier() {
    advance();
    simdgroup_barrier_[running / simd_unit] = now_;
  }

  Stamp stamp() const { return now_ | running; }

  bool races_with(Stamp earlier) const {
    if (earlier < threadgroup_barrier_) return false;
    const Stamp difference = (earlier ^ running) & identity_bits;
    return difference >= simd_unit ||
           (difference != 0 && earlier >= simdgroup_barrier_[running / simd_unit]);
  }

  // One stamp that races with whatever either the earlier accesses or this one would race with.
  Stamp merged_with(Stamp earlier) const {
    if (!races_with(earlier)) return stamp();
    const bool other_simd = ((earlier ^ running) & identity_bits) >= simd_unit;
    return now_ | (earlier & identity_bits) | (other_simd ? several_simds : several_lanes);
  }

 private:
  void advance() {
    now_ += tick;
    if (now_ == 0) fail(FaultKind::capacity, calling_line());
  }

  Stamp now_;
  Stamp threadgroup_barrier_;
  Stamp simdgroup_barrier_[max_threads / simd_width];
};

inline Ordering device_order, threadgroup_order;

}  // namespace __metalsim
