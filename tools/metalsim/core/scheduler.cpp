// Runs a launch with one fiber per GPU thread. Threadgroups run one after another. Inside one, each
// SIMD group runs all the way to the next threadgroup barrier before another starts, which is the
// least forgiving order that a GPU may choose.

#include "host.h"
#include "matrix.h"
#include "memory.h"
#include "ordering.h"
#include "state.h"

__metalsim::Job metalsim_job;
__metalsim::u64 metalsim_path;

namespace __metalsim {
namespace {

enum class Stop : u8 { finished, threadgroup_barrier, simdgroup_barrier, collective };
enum BarrierFlags { orders_device = 1, orders_threadgroup = 2 };

struct Fiber {
  void* stack;
  Fiber* next;  // The next lane, or the scheduler after the last.
  u64 path;
  Combine combine;
  Stamp identity;
  Stop stop;
  u8 flags;

  bool stopped_with(const Fiber& other) const { return stop == other.stop && path == other.path; }
};

Fiber fibers[max_threads], scheduler;
Fiber* current;
void* operands[simd_width];
u64 group[3];
u64 random_state;

// SplitMix64
u64 random() {
  u64 bits = random_state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Visits 0 to count - 1 from a random start, in random strides, and needs no table.
class Shuffled {
 public:
  explicit Shuffled(u64 count) : count_(count), at_(random() % count) {
    do stride_ = random() % count;
    while (!coprime(stride_, count));
  }

  u64 next() { return at_ = (at_ + stride_) % count_; }

 private:
  static bool coprime(u64 a, u64 b) { return b == 0 ? a == 1 : coprime(b, a % b); }

  u64 count_, at_, stride_;
};

u64 volume(const u64 (&size)[3]) { return size[0] * size[1] * size[2]; }
u32 thread_count() { return volume(job.threads); }
u32 simd_count() { return (thread_count() + simd_width - 1) / simd_width; }
u32 lane_count(u32 simd) {
  return __builtin_elementwise_min(thread_count() - simd * simd_width, u32(simd_width));
}

u64 coordinate(u64 index, const u64 (&size)[3], int axis) {
  for (int i = 0; i < axis; ++i) index /= size[i];
  return index % size[axis];
}

METALSIM_INLINE void switch_to(Fiber* next) {
  Fiber* previous = current;
  current = next;
  running = next->identity;
  switch_stack(&previous->stack, next->stack);
}

METALSIM_INLINE void stop_at(Stop stop) {
  current->stop = stop;
  current->path = metalsim_path;
  switch_to(current->next);
}

// A fiber serves the same thread of every threadgroup in turn.
[[noreturn]] void run_thread() {
  for (;;) {
    metalsim_path = 0;
    job.entry();
    stop_at(Stop::finished);
  }
}

void create_fibers() {
  for (u32 thread = 0; thread < thread_count(); ++thread) {
    // Staggered, or the tops of all the stacks would compete for one cache set.
    u8* top = job.stacks + (thread + 1) * stack_bytes - thread % simd_width * 1216;
    fibers[thread] = {.stack = new_stack(top, run_thread), .identity = identity_of(thread)};
  }
}

void require_same_stop(const Fiber& a, const Fiber& b) {
  if (a.stopped_with(b)) return;
  const bool a_waits = a.stop > b.stop;
  const Fiber& waiting = a_waits ? a : b;
  running = waiting.identity;
  metalsim_path = waiting.path;
  job.fault.other_thread = thread_of((a_waits ? b : a).identity);
  fail(waiting.stop == Stop::collective ? FaultKind::divergent_simd : FaultKind::divergent_barrier,
       calling_line());
}

// Runs a SIMD group to its next threadgroup barrier, or to its end.
void run_simd_group(u32 simd) {
  Fiber* lanes = fibers + simd * simd_width;
  const u32 count = lane_count(simd);
  const bool backwards = random() & 1;
  Fiber* first = &scheduler;
  for (u32 i = 0; i < count; ++i) {
    Fiber& lane = lanes[backwards ? i : count - 1 - i];
    lane.next = first;
    first = &lane;
  }
  for (;;) {
    switch_to(first);
    for (u32 lane = 1; lane < count; ++lane) require_same_stop(lanes[0], lanes[lane]);
    running = lanes->identity;
    if (lanes->stop == Stop::collective) {
      lanes->combine(operands, count);
    } else if (lanes->stop == Stop::simdgroup_barrier) {
      if (lanes->flags & orders_device) device_order.pass_simdgroup_barrier();
      if (lanes->flags & orders_threadgroup) threadgroup_order.pass_simdgroup_barrier();
    } else {
      return;
    }
  }
}

void run_threadgroup() {
  start_threadgroup_memory();
  for (;;) {
    Shuffled simds(simd_count());
    for (u32 i = 0; i < simd_count(); ++i) run_simd_group(simds.next());
    u8 flags = fibers->flags;
    for (u32 i = 1; i < simd_count(); ++i) {
      const Fiber& other = fibers[i * simd_width];
      if (job.barriers_must_match || other.stop != fibers->stop) require_same_stop(*fibers, other);
      flags &= other.flags;
    }
    if (fibers->stop == Stop::finished) break;
    if (flags & orders_device) device_order.pass_threadgroup_barrier();
    if (flags & orders_threadgroup) threadgroup_order.pass_threadgroup_barrier();
  }
  finish_threadgroup_memory();
}

void* python_stack;

// Has a stack of its own, so that a fault can abandon it like any other fiber.
[[noreturn]] void run_grid() {
  create_fibers();
  Shuffled groups(volume(job.grid));
  for (u64 i = 0; i < volume(job.grid); ++i) {
    const u64 index = groups.next();
    for (int axis = 0; axis < 3; ++axis) group[axis] = coordinate(index, job.grid, axis);
    run_threadgroup();
  }
  require_outputs_written();
  fail(FaultKind::none, 0);
}

}  // namespace

void fail(FaultKind kind, u64 line) {
  job.fault.kind = kind;
  job.fault.line = line;
  job.fault.thread = thread_of(running);
  for (int axis = 0; axis < 3; ++axis) job.fault.group[axis] = group[axis];
  switch_stack(&current->stack, python_stack);
  __builtin_unreachable();
}

extern "C" {

void metalsim_run() {
  const u64 mode = float_mode();
  set_float_mode(job.flush_subnormals ? mode | flush_bits : mode & ~flush_bits);
  random_state = job.seed;
  current = &scheduler;
  switch_stack(&python_stack, new_stack(job.stacks + (max_threads + 1) * stack_bytes, run_grid));
  set_float_mode(mode);
}

u64 metalsim_argument(int slot, int axis) {
  if (slot < buffer_slots) return job.regions[slot + 1].base;
  const u32 thread = thread_of(running);
  // In the order of POSITIONS in lowering.py.
  switch (slot - buffer_slots) {
    case 0:
      return group[axis];
    case 1:
      return job.grid[axis];
    case 2:
      return coordinate(thread, job.threads, axis);
    case 3:
      return job.threads[axis];
    case 4:
      return group[axis] * job.threads[axis] + coordinate(thread, job.threads, axis);
    case 5:
      return job.grid[axis] * job.threads[axis];
    case 6:
      return thread;
    case 7:
      return thread % simd_width;
    case 8:
      return thread / simd_width;
    case 9:
      return simd_count();
    default:
      return simd_width;
  }
}

int metalsim_lane() { return running % simd_width; }

void metalsim_threadgroup_barrier(int flags) {
  current->flags = flags;
  stop_at(Stop::threadgroup_barrier);
}

void metalsim_simdgroup_barrier(int flags) {
  current->flags = flags;
  stop_at(Stop::simdgroup_barrier);
}

void metalsim_collective(Combine combine, void* own) {
  current->combine = combine;
  operands[running % simd_width] = own;
  stop_at(Stop::collective);
}

void metalsim_absent_lane(int lane) {
  job.fault.other_thread = lane;
  fail(FaultKind::absent_lane, calling_line());
}

void metalsim_bad_index() { fail(FaultKind::bad_index, calling_line()); }

[[noreturn]] void metalsim_trap(FaultKind kind, u64 line) { fail(kind, line); }

}  // extern "C"
}  // namespace __metalsim
