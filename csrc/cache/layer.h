// A layer whose experts stay on disk. Its modules hold arrays that stand in for the weights: they
// have the right shapes, the matmuls know them, and anything else that evaluates one gets an error.
#pragma once

#include <deque>

#include "csrc/cache/locate.h"
#include "csrc/cache/pool.h"
#include "csrc/ops/weights.h"

namespace moe::cache {

// What a model's layers share.
struct Store {
  Files files;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
};

// A pool in memory that every device can read.
struct Arena {
  Arena(std::shared_ptr<Store> store, int64_t bytes);

  std::shared_ptr<Store> store;
  mx::array memory;
  Pool pool;
};

struct Layer {
  std::shared_ptr<Arena> arena;
  int index;
  int experts;
  std::vector<mx::array> views;  // Of the pool, for each field.
  std::vector<mx::array> held;

  Pool& pool() const { return arena->pool; }
  int capacity() const { return pool().capacity(index); }
};

// A lazy array, and where each expert's part of it lies if a file holds that as it is.
struct Source {
  mx::array array;
  std::optional<std::vector<std::vector<Extent>>> extents;
};

// Takes each projection's arrays, and gives their stand-ins. It evaluates those with no extents.
std::vector<std::vector<mx::array>> add_layer(const std::shared_ptr<Arena>& arena,
                                              const std::vector<std::vector<Source>>& projections);

// Whether it is a stand-in, or a half of one.
bool is_on_disk(const mx::array& array);

// Turns the weights of one call into the same weights in the pool, which last as long as it does.
class Cached {
 public:
  Cached(const char* op, mx::Stream stream) : op_(op), stream_(stream) {}

  Weights weights(const Weights& given);

  std::shared_ptr<const Layer> layer;
  uint32_t projections = 0;  // Those of all the weights so far.

 private:
  mx::array view_of(const mx::array& array);

  const char* op_;
  mx::Stream stream_;
  std::deque<mx::array> views_;
};

}  // namespace moe::cache
