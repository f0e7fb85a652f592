// The memory that holds experts while they are in use. It knows nothing of MLX's arrays, so it also
// builds on its own. A "place" is room for one expert, since a "slot" is a row of work.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "csrc/cache/file.h"

namespace moe::cache {

// One array of a projection: its codes, its scales, and so on.
struct Field {
  uint32_t projection;  // As a bit.
  int64_t bytes;        // For each expert.
  // For each expert. An array that no file holds as it is lies at `held` instead.
  std::vector<std::vector<Extent>> extents;
  const char* held = nullptr;
};

// Shared by a model's pools.
struct Counters {
  std::atomic<int64_t> hits = 0, misses = 0, bytes_read = 0, resident_bytes = 0;
};

// Experts that are needed together.
using Group = std::vector<int>;

// Returns once a launch no longer reads its experts.
using Wait = std::function<void()>;

// Holds the most recently used experts of some layers. Each field is one dense array with a row for
// each place, so layers of other sizes can share a pool only by taking turns.
class Pool {
 public:
  // The most that aligning the fields can add to a pool's bytes.
  static constexpr int64_t kSlack = 4096;

  Pool(char* memory, int64_t bytes, std::shared_ptr<Counters> counters)
      : memory_(memory), bytes_(bytes), counters_(std::move(counters)) {}

  // Gives the layer's number. All layers are added before any runs.
  int add(int experts, std::vector<Field> fields);

  int capacity(int layer) const { return layers_[layer].capacity; }
  int64_t offset(int layer, int field) const { return layers_[layer].offsets[field]; }

  // Whether there is one layer, and each of its experts has the place of its own number.
  bool is_whole() const { return layers_.size() == 1 && capacity(0) >= layers_[0].experts(); }
  // Whether it has been read, after which it never changes.
  bool is_complete() const { return is_complete_; }

  Counters& counters() const { return *counters_; }

  // A call has the pool to itself, from dividing its experts until its last launch is queued.
  std::mutex mutex;

  // The fewest groups that let one be read while another is multiplied. Cached experts come first,
  // so none is evicted before its turn.
  std::vector<Group> divide(int layer, Group experts) const;

  // Reads what is missing of each group's `projections`, and then calls launch(group's position,
  // each expert's place). No group may be larger than the capacity.
  void run(int layer, uint32_t projections, const std::vector<Group>& groups,
           const std::function<Wait(size_t, const std::vector<int>&)>& launch);

  // Returns once no launch reads the pool.
  void drain() { wait_until_at_most(0); }

 private:
  struct Layer {
    std::vector<Field> fields;
    std::vector<int64_t> offsets;
    int capacity;
    int layout;               // The first layer with fields of the same sizes.
    std::vector<int> places;  // For each expert, or -1.
    int64_t last_use = 0;

    int experts() const { return int(places.size()); }
  };

  struct Place {
    int layer = -1;
    int expert = -1;
    uint32_t projections = 0;  // Those that have been read in full.
    int64_t last_use = 0;
  };

  void wait_until_at_most(size_t launches);
  void take_turn(const Layer& layer);
  void evict(Place& place);
  int least_needed() const;
  void fetch(int layer, uint32_t projections, const Group& group);
  void read(int layer, uint32_t projections, const Group& missing);

  char* memory_;
  int64_t bytes_;
  std::shared_ptr<Counters> counters_;
  std::vector<Layer> layers_;
  std::vector<Place> places_;
  int layout_ = -1;
  int64_t clock_ = 0;
  std::vector<Wait> in_flight_;  // Oldest first.
  std::atomic<bool> is_complete_ = false;
};

}  // namespace moe::cache
