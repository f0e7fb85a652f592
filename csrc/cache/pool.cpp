#include "csrc/cache/pool.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace moe::cache {
namespace {

constexpr int64_t kAlignment = 256;

int64_t bytes_of(const std::vector<Field>& fields, uint32_t projections) {
  int64_t bytes = 0;
  for (const Field& field : fields) bytes += field.projection & projections ? field.bytes : 0;
  return bytes;
}

}  // namespace

int Pool::add(int experts, std::vector<Field> fields) {
  const int64_t bytes = bytes_of(fields, ~0u);
  if (bytes == 0 || bytes > bytes_ || int64_t(fields.size()) * kAlignment > kSlack) {
    throw std::invalid_argument("this layer's experts do not suit the pool");
  }
  const int capacity = int(bytes_ / bytes);
  std::vector<int64_t> offsets{0};
  for (const Field& field : fields) {
    offsets.push_back((offsets.back() + capacity * field.bytes + kAlignment - 1) & -kAlignment);
  }
  const auto alike = std::find_if(layers_.begin(), layers_.end(), [&](const Layer& other) {
    return std::equal(fields.begin(), fields.end(), other.fields.begin(), other.fields.end(),
                      [](const Field& a, const Field& b) { return a.bytes == b.bytes; });
  });
  const int layout = int(alike - layers_.begin());
  layers_.push_back({std::move(fields), offsets, capacity, layout, std::vector(experts, -1)});
  return int(layers_.size()) - 1;
}

std::vector<Group> Pool::divide(int layer, Group experts) const {
  const Layer& own = layers_[layer];
  if (int(experts.size()) <= own.capacity) return {experts};
  std::stable_partition(experts.begin(), experts.end(), [&](int e) { return own.places[e] >= 0; });
  std::vector<Group> groups;
  for (const int expert : experts) {
    if (groups.empty() || 2 * int(groups.back().size() + 1) > own.capacity) groups.emplace_back();
    groups.back().push_back(expert);
  }
  return groups;
}

void Pool::run(int layer, uint32_t projections, const std::vector<Group>& groups,
               const std::function<Wait(size_t, const std::vector<int>&)>& launch) {
  Layer& own = layers_[layer];
  // An earlier call may have been on another stream.
  drain();
  take_turn(own);
  for (size_t index = 0; index < groups.size(); index++) {
    // The last group can stay in flight if there are enough other places.
    const size_t together = groups[index].size() + (index ? groups[index - 1].size() : 0);
    wait_until_at_most(together <= size_t(own.capacity) ? 1 : 0);
    fetch(layer, projections, groups[index]);
    in_flight_.push_back(launch(index, own.places));
  }
}

void Pool::wait_until_at_most(size_t launches) {
  while (in_flight_.size() > launches) {
    in_flight_.front()();
    in_flight_.erase(in_flight_.begin());
  }
}

void Pool::take_turn(const Layer& layer) {
  if (layout_ == layer.layout) return;
  for (Place& place : places_) evict(place);
  places_.resize(layer.capacity);
  layout_ = layer.layout;
}

void Pool::evict(Place& place) {
  if (place.layer < 0) return;
  Layer& owner = layers_[place.layer];
  owner.places[place.expert] = -1;
  counters_->resident_bytes -= bytes_of(owner.fields, place.projections);
  place = {};
}

// The least recently used, unless every expert is from its layer's latest call. Then the pool is
// smaller than a token's needs, and that rule would evict each just before its layer comes round.
int Pool::least_needed() const {
  const auto need = [&](const Place& place) {
    if (place.layer < 0) return std::pair(0, int64_t(0));
    const bool is_in_use = place.last_use >= clock_ - int64_t(in_flight_.size());
    if (is_in_use) return std::pair(3, place.last_use);
    const bool is_latest = place.last_use == layers_[place.layer].last_use;
    return is_latest ? std::pair(2, -place.last_use) : std::pair(1, place.last_use);
  };
  return int(std::ranges::min_element(places_, {}, need) - places_.begin());
}

void Pool::fetch(int layer, uint32_t projections, const Group& group) {
  Layer& own = layers_[layer];
  if (is_whole() && !is_complete_) {
    Group all(own.experts());
    std::iota(all.begin(), all.end(), 0);
    own.places = all;
    read(layer, ~0u, all);
    counters_->misses += all.size();
    is_complete_ = true;
    return;
  }

  own.last_use = ++clock_;
  for (const int expert : group) {
    if (own.places[expert] >= 0) places_[own.places[expert]].last_use = clock_;
  }
  Group missing;
  for (const int expert : group) {
    if (own.places[expert] < 0) {
      const int place = own.places[expert] = least_needed();
      evict(places_[place]);
      places_[place] = {layer, expert, 0, clock_};
    }
    if (projections & ~places_[own.places[expert]].projections) missing.push_back(expert);
  }
  if (!missing.empty()) read(layer, projections, missing);
  counters_->hits += group.size() - missing.size();
  counters_->misses += missing.size();
}

// If this throws, the places still count as unread.
void Pool::read(int layer, uint32_t projections, const Group& missing) {
  const Layer& own = layers_[layer];
  std::vector<Read> reads;
  int64_t from_files = 0;
  for (const int expert : missing) {
    const int place = own.places[expert];
    for (size_t index = 0; index < own.fields.size(); index++) {
      const Field& field = own.fields[index];
      if (!(field.projection & projections & ~places_[place].projections)) continue;
      char* to = memory_ + own.offsets[index] + place * field.bytes;
      if (field.held) {
        std::memcpy(to, field.held + expert * field.bytes, field.bytes);
        continue;
      }
      for (const Extent& extent : field.extents[expert]) {
        reads.push_back({extent, to});
        to += extent.length * extent.count;
      }
      from_files += field.bytes;
    }
  }
  read_all(reads);
  counters_->bytes_read += from_files;
  for (const int expert : missing) {
    uint32_t& present = places_[own.places[expert]].projections;
    counters_->resident_bytes += bytes_of(own.fields, projections & ~present);
    present |= projections;
  }
}

}  // namespace moe::cache
