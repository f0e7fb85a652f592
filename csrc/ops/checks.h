// Validation. Each message names the op, the argument, what it got and what it needs.
#pragma once

#include <sstream>
#include <stdexcept>

#include "csrc/primitives/node.h"
#include "mlx/utils.h"

namespace moe {

constexpr int64_t kMostExperts = 1 << 20;
constexpr int64_t kMostSlots = 1 << 30;
constexpr int64_t kMostRows = (int64_t(1) << 31) - (1 << 20);
constexpr int64_t kMostWidth = 1 << 24;

// Shapes print as Python prints them.
inline void describe(std::ostream& text, const mx::Shape& shape) {
  text << '(';
  for (size_t axis = 0; axis < shape.size(); axis++) text << (axis ? ", " : "") << shape[axis];
  text << (shape.size() == 1 ? ",)" : ")");
}

template <typename T>
void describe(std::ostream& text, const T& part) {
  text << part;
}

// nanobind turns the exception into a ValueError.
template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void refuse(const char* op, const Parts&... parts) {
  std::ostringstream text;
  text << op << ": ";
  (describe(text, parts), ...);
  throw std::invalid_argument(text.str());
}

inline bool is_float(mx::Dtype type) {
  return type == mx::float16 || type == mx::bfloat16 || type == mx::float32;
}

// `name` may come in parts, so that nothing is joined unless it fails.
template <typename... Name>
void check_float(const char* op, mx::Dtype type, const Name&... name) {
  if (!is_float(type)) {
    refuse(op, name..., " has type ", type, ", but needs float16, bfloat16 or float32");
  }
}

template <typename... Name>
void check_shape(const char* op, const mx::array& array, const mx::Shape& shape,
                 const Name&... name) {
  if (array.shape() != shape)
    refuse(op, name..., " has shape ", array.shape(), ", but needs ", shape);
}

template <typename... Name>
void check_axes(const char* op, const mx::array& array, size_t least, const Name&... name) {
  if (array.ndim() < least) {
    refuse(op, name..., " has shape ", array.shape(), ", but needs at least ", least,
           least == 1 ? " axis" : " axes");
  }
}

template <typename... Name>
int checked_range(const char* op, int64_t value, int64_t least, int64_t most, const Name&... name) {
  if (value < least || value > most) {
    refuse(op, name..., " is ", value, ", but needs to be from ", least, " to ", most);
  }
  return int(value);
}

void check_ids(const char* op, const mx::array& ids, const char* name);

// Checked ids as dense 32-bit or 64-bit integers.
mx::array readable_ids(const mx::array& ids, const Builder& builder);

void check_expert_map(const char* op, const MaybeArray& expert_map);

// As int32, with -1 for an id outside [0, bound).
mx::array checked_ids(const mx::array& ids, int bound, mx::Stream stream);

// The ids after the map, as dense int32.
mx::array mapped_ids(const mx::array& ids, const mx::array& map, const Builder& builder);

// A checked table of indices as dense 32-bit integers, with any that do not fit out of range.
MaybeArray narrowed_ids(const MaybeArray& ids, const Builder& builder);

}  // namespace moe
