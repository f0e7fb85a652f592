// The state of the launch in progress. The core is freestanding: Python allocates its memory and
// words its faults, and core.py mirrors Region, Fault and Job field for field.
#pragma once

#include <metalsim/core.h>

namespace __metalsim {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long;

constexpr int max_threads = 1024;
constexpr int buffer_slots = 31;
constexpr u64 stack_bytes = 128 << 10;

// Shaders see made-up addresses whose top byte names a region: a buffer or a threadgroup variable.
// So an overrun can never land in a neighbour, and alignment does not depend on the host's.
constexpr int region_shift = 56;

// Who last wrote a byte, or read it, and when: see ordering.h.
using Stamp = u32;

struct Region {
  u64 base;
  u64 size;
  u8* host;
  Stamp* writers;  // Threadgroup variables: one stamp per byte.
  Stamp* readers;
  u64* finished;  // Outputs: one bit per byte that an earlier threadgroup wrote.
  u32* lines;     // Outputs: per 64 bytes, the running threadgroup's Line, counted from 1.
  u64 bytes_loaded;
  u64 last_load;  // The latest load's address, and the thread that made it.
  u64 last_loader;
};

enum class FaultKind : u64 {
  none,
  out_of_bounds,
  misaligned,
  read_only,
  unwritten_read,
  unwritten_output,
  race,
  threadgroup_race,
  divergent_barrier,
  divergent_simd,
  absent_lane,
  bad_index,
  bad_division,
  bad_shift,
  missing_return,
  capacity,
};

struct Fault {
  FaultKind kind;
  u64 line;
  u64 group[3];
  u64 thread;
  u64 other_thread;
  u64 address;
  u64 size;
  u64 is_store;
};

struct Job {
  void (*entry)();
  u64 grid[3];
  u64 threads[3];
  u64 seed;
  u64 check_races;
  u64 flush_subnormals;
  u64 tf32;
  u64 barriers_must_match;
  u8* stacks;
  u8* line_pool;
  u64 line_pool_bytes;
  Stamp* threadgroup_stamps;
  u64 threadgroup_stamp_count;
  u64 bytes_stored;
  u64 matrix_instructions;
  Fault fault;
  Region regions[256];
};

// Stops the launch and returns to Python.
[[noreturn]] void fail(FaultKind kind, u64 line);

}  // namespace __metalsim

extern "C" {
extern __metalsim::Job metalsim_job;
// A hash of the calls that led here, with the last one's source line in the low bits. Instrumented
// code keeps it, so that two threads at one barrier by different routes can be told apart.
extern __metalsim::u64 metalsim_path;
}

namespace __metalsim {

inline constexpr Job& job = metalsim_job;
inline u64 calling_line() { return metalsim_path & 0xFFFFF; }

}  // namespace __metalsim
