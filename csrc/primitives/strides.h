// The views of weights that kernels read in place, such as the halves of a joined gate and up.
#pragma once

#include <climits>
#include <optional>

#include "mlx/array.h"

namespace moe {

namespace mx = mlx::core;

// In elements.
struct StackStrides {
  int matrix;
  int row;

  bool operator==(const StackStrides&) const = default;
};

// The strides of an evaluated stack of matrices, if it is made of whole rows of a dense one. That
// keeps every row as well aligned as a dense stack's are.
inline std::optional<StackStrides> stack_strides(const mx::array& array) {
  // The shaders' offsets between neighbouring rows have 32 bits.
  constexpr int64_t kMostRowBytes = 1 << 26;
  const int64_t length = array.shape(-1), rows = array.shape(-2);
  const int64_t row = rows == 1 ? length : array.strides(-2);
  int64_t matrix = 0, count = 1;
  for (int axis = int(array.ndim()) - 3; axis >= 0; count *= array.shape(axis--)) {
    if (array.shape(axis) == 1) continue;
    if (count == 1) matrix = array.strides(axis);
    if (array.strides(axis) != matrix * count) return std::nullopt;
  }
  const bool has_whole_rows = length > 0 && (length == 1 || array.strides(-1) == 1) && row > 0 &&
                              row % length == 0 && matrix >= 0 && matrix % length == 0;
  const bool fits = row * int64_t(array.itemsize()) <= kMostRowBytes && row * rows <= INT_MAX &&
                    matrix <= INT_MAX;
  if (!has_whole_rows || !fits) return std::nullopt;
  return StackStrides{int(matrix), int(row)};
}

// Elements from an evaluated array's first to its last, for strides that are not negative.
inline int64_t span_of(const mx::array& array) {
  if (array.flags().row_contiguous || array.size() == 0) return array.size();
  int64_t last = 0;
  for (int axis = 0; axis < int(array.ndim()); axis++) {
    last += (array.shape(axis) - 1) * std::max<int64_t>(array.strides(axis), 0);
  }
  return last + 1;
}

}  // namespace moe
