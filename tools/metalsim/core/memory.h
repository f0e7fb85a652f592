// The hooks that instrumented shaders call before each access to device, constant or threadgroup
// memory. Each checks the access and returns the host address to carry it out on.
#pragma once

#include "ordering.h"
#include "state.h"

namespace __metalsim {

#define METALSIM_INLINE inline __attribute__((always_inline))

struct Access {
  u64 address;
  u64 size;
  u32 site;  // The source line, above eight bits that hold the alignment less one.
  Use use;

  Region& region() const { return job.regions[address >> region_shift]; }
  u64 offset() const { return address - region().base; }
};

[[noreturn]] __attribute__((noinline, cold)) inline void fail_access(FaultKind kind, u64 address,
                                                                     u64 size, u32 site, Use use,
                                                                     Stamp other) {
  job.fault.address = address;
  job.fault.size = size;
  job.fault.is_store = use != Use::load;
  job.fault.other_thread = thread_of(other);
  fail(kind, site >> 8);
}

// Passes the fields one by one, so that the hooks never have to store an Access.
METALSIM_INLINE void require(bool holds, FaultKind kind, Access access, Stamp other = 0) {
  if (!holds) fail_access(kind, access.address, access.size, access.site, access.use, other);
}

METALSIM_INLINE u8* locate(Access access) {
  const Region& region = access.region();
  require(access.offset() < region.size && access.offset() + access.size <= region.size,
          FaultKind::out_of_bounds, access);
  require((access.address & access.site & 0xFF) == 0, FaultKind::misaligned, access);
  return region.host + access.offset();
}

// Checks and stamps `count` bytes that share one history.
METALSIM_INLINE void track_alike(const Ordering& order, Access access, Stamp* writers,
                                 Stamp* readers, u64 count) {
  const Stamp writer = *writers, reader = *readers;
  // Atomic updates commute with each other. An atomic load or store beside one would still make
  // the result depend on the order of threads, so those count as plain accesses.
  const bool commutes = access.use == Use::update && writer & by_update;
  require(commutes || !order.races_with(writer), FaultKind::race, access, writer);
  require(access.use == Use::store || writer != 0, FaultKind::unwritten_read, access);
  require(access.use == Use::load || !order.races_with(reader), FaultKind::race, access, reader);

  if (access.use == Use::update && !commutes && writer > reader) {
    // Later updates must still follow the store that this one is about to hide.
    for (u64 i = 0; i < count; ++i) readers[i] = writer;
  }
  Stamp* stamps = access.use == Use::load ? readers : writers;
  const Stamp stamp = access.use == Use::load    ? order.merged_with(reader)
                      : access.use == Use::store ? order.stamp()
                                                 : order.merged_with(writer) | by_update;
  for (u64 i = 0; i < count; ++i) stamps[i] = stamp;
}

METALSIM_INLINE void track(const Ordering& order, Access access, Stamp* writers, Stamp* readers,
                           u64 count) {
  Stamp differences = 0;
  for (u64 i = 1; i < count; ++i) {
    differences |= (writers[i] ^ writers[0]) | (readers[i] ^ readers[0]);
  }
  if (__builtin_expect(differences == 0, true)) {
    return track_alike(order, access, writers, readers, count);
  }
#pragma nounroll
  for (u64 i = 0; i < count; ++i) track_alike(order, access, writers + i, readers + i, 1);
}

// An output has stamps only where the running threadgroup has touched it, and one bit per byte
// elsewhere, which keeps outputs of gigabytes affordable.
struct Line {
  static constexpr u64 bytes = 64;
  Stamp writers[bytes];
  Stamp readers[bytes];
  Region* region;
  u64 index;
};

inline u64 lines_in_use;

inline Line* line_pool() { return reinterpret_cast<Line*>(job.line_pool); }

inline Line& line_at(Region& region, u64 index) {
  if (region.lines[index] == 0) {
    if ((lines_in_use + 1) * sizeof(Line) > job.line_pool_bytes) fail(FaultKind::capacity, 0);
    line_pool()[lines_in_use] = {.region = &region, .index = index};
    region.lines[index] = ++lines_in_use;
  }
  return line_pool()[region.lines[index] - 1];
}

METALSIM_INLINE void track_within_line(Access access, u64 offset, u64 count) {
  Region& region = access.region();
  const u64 index = offset / Line::bytes, first = offset % Line::bytes;
  const u64 mask = ~0ul >> (Line::bytes - count) << first;
  if (!job.check_races) {
    if (access.use != Use::load) region.finished[index] |= mask;
    return;
  }
  require((region.finished[index] & mask) == 0, FaultKind::threadgroup_race, access);
  Line& line = line_at(region, index);
  track(device_order, access, line.writers + first, line.readers + first, count);
}

METALSIM_INLINE void track_output(Access access) {
  const u64 end = access.offset() + access.size;
  if (access.offset() % Line::bytes + access.size <= Line::bytes) {
    return track_within_line(access, access.offset(), access.size);
  }
#pragma nounroll
  for (u64 offset = access.offset(); offset < end; ++offset) track_within_line(access, offset, 1);
}

inline u64 threadgroups_started;

// A source may name one word again for each code in it, which any compiler makes a single load.
METALSIM_INLINE void count(Access access) {
  if (access.use != Use::load) {
    job.bytes_stored += access.size;
    return;
  }
  Region& region = access.region();
  const u64 loader = threadgroups_started << 32 | running;
  if (region.last_load == access.address && region.last_loader == loader) return;
  region.last_load = access.address;
  region.last_loader = loader;
  region.bytes_loaded += access.size;
}

METALSIM_INLINE void* access_device(Access access) {
  u8* host = locate(access);
  count(access);
  if (access.region().finished) {
    track_output(access);
  } else {
    require(access.use == Use::load, FaultKind::read_only, access);
  }
  return host;
}

METALSIM_INLINE void* access_constant(Access access) {
  // A table in the shader's own source has a real address, which names no region.
  const bool is_table = access.address >> region_shift == 0 && access.address > 0xFFFF;
  return is_table ? reinterpret_cast<u8*>(access.address) : locate(access);
}

METALSIM_INLINE void* access_threadgroup(Access access) {
  u8* host = locate(access);
  if (job.check_races) {
    const Region& region = access.region();
    track(threadgroup_order, access, region.writers + access.offset(),
          region.readers + access.offset(), access.size);
  }
  return host;
}

inline void start_threadgroup_memory() {
  ++threadgroups_started;
  lines_in_use = 0;
  device_order.start_threadgroup();
  threadgroup_order.start_threadgroup();
  if (!job.check_races) return;
  __builtin_memset(job.threadgroup_stamps, 0, job.threadgroup_stamp_count * sizeof(Stamp));
}

inline void finish_threadgroup_memory() {
  for (u64 i = 0; i < lines_in_use; ++i) {
    const Line& line = line_pool()[i];
    u64 written = 0;
    for (u64 byte = 0; byte < Line::bytes; ++byte) written |= u64(line.writers[byte] != 0) << byte;
    line.region->finished[line.index] |= written;
    line.region->lines[line.index] = 0;
  }
}

inline void require_outputs_written() {
  for (const Region& region : job.regions) {
    for (u64 start = 0; region.finished && start < region.size; start += Line::bytes) {
      const u64 missing = ~region.finished[start / Line::bytes];
      if (missing == 0) continue;
      const u64 offset = start + __builtin_ctzl(missing);
      require(offset >= region.size, FaultKind::unwritten_output, {region.base + offset, 1});
    }
  }
}

// Common sizes get a hook of their own, in which the loops over bytes disappear.
#define METALSIM_SIZED_HOOK(space, use, size)                                 \
  extern "C" void* metalsim_##space##_##use##_##size(u64 address, u32 site) { \
    return access_##space({address, size, site, Use::use});                   \
  }
#define METALSIM_HOOKS(space, use)                                             \
  METALSIM_SIZED_HOOK(space, use, 1)                                           \
  METALSIM_SIZED_HOOK(space, use, 2)                                           \
  METALSIM_SIZED_HOOK(space, use, 4)                                           \
  METALSIM_SIZED_HOOK(space, use, 8)                                           \
  METALSIM_SIZED_HOOK(space, use, 16)                                          \
  extern "C" void* metalsim_##space##_##use(u64 address, u32 site, u64 size) { \
    return access_##space({address, size, site, Use::use});                    \
  }
METALSIM_HOOKS(device, load)
METALSIM_HOOKS(device, store)
METALSIM_HOOKS(constant, load)
METALSIM_HOOKS(threadgroup, load)
METALSIM_HOOKS(threadgroup, store)

extern "C" void* metalsim_atomic(u64 address, Use use) {
  const Access access{address, 4, u32(calling_line() << 8 | 3), use};
  return access.region().writers ? access_threadgroup(access) : access_device(access);
}

}  // namespace __metalsim
