#pragma once

#include "csrc/primitives/types.h"
#include "portable/slots.h"

namespace moe {

// Whether counting through `part`, broadcast to `whole`, repeats each number in one segment.
inline bool repeats_in_segments(const mx::Shape& part, const mx::Shape& whole) {
  if (part.size() > whole.size()) return false;
  bool has_repeated = false;
  for (size_t axis = 0; axis < whole.size(); axis++) {
    const size_t missing = whole.size() - part.size();
    const int size = axis < missing ? 1 : part[axis - missing];
    if (size != 1 && (has_repeated || size != whole[axis])) return false;
    has_repeated |= size != whole[axis];
  }
  return true;
}

// How a primitive's operands make slots.
struct SlotLayout {
  int experts;
  // The axes of x that one id reads: 1 for a row, 2 for gather_qmm's matrix. With 0 there is no x.
  int source_axes;

  // With no ids, each of x's sources is an id's worth of slots.
  SlotParams params(const mx::array* x, const mx::array* ids, const mx::array* source_ids,
                    const mx::array* expert_map) const {
    int64_t sources = 1;
    for (int axis = 0; x && axis < int(x->ndim()) - source_axes; axis++) sources *= x->shape(axis);
    const int64_t id_count = ids ? ids->size() : sources;
    const int rows_per_id = source_axes == 2 ? x->shape(-2) : 1;
    const auto words = [](const mx::array* array) {
      return array ? int(array->itemsize() / 4) : 0;
    };
    return {.count = int(id_count * rows_per_id),
            .experts = experts,
            .rows_per_id = rows_per_id,
            .id_words = words(ids),
            .map_size = expert_map ? int(expert_map->size()) : -1,
            .sources = int(sources),
            .source_words = words(source_ids),
            .ids_per_source = int(std::max<int64_t>(1, id_count / std::max<int64_t>(1, sources)))};
  }

  // Whether every id reads the source that broadcasting gives it.
  bool fits(const mx::array* x, const mx::array* ids, const mx::array* source_ids) const {
    if (!x || !ids) return true;
    if (source_ids) return source_ids->shape() == ids->shape();
    const mx::Shape batch(x->shape().begin(), x->shape().end() - source_axes);
    if (source_axes == 2) return repeats_in_segments(batch, ids->shape());
    return batch.size() <= ids->ndim() &&
           std::equal(batch.begin(), batch.end(), ids->shape().begin());
  }

  bool operator==(const SlotLayout&) const = default;
};

inline Slots host_slots(const SlotParams& params, const mx::array* ids, const mx::array* source_ids,
                        const mx::array* expert_map) {
  return {data_of<uint32_t>(ids), data_of<uint32_t>(source_ids), data_of<uint32_t>(expert_map),
          params};
}

}  // namespace moe
