// Validation of FP8 codes and the scales of their blocks.
#pragma once

#include "csrc/ops/checks.h"
#include "csrc/primitives/cast.h"
#include "csrc/primitives/types.h"

namespace moe {

// Rows and columns as the caller gave them. A block may be larger than its array.
using GivenBlock = std::pair<int64_t, int64_t>;

template <typename... Name>
BlockShape checked_block(const char* op, GivenBlock block, const Name&... name) {
  const auto [rows, columns] = block;
  if (rows < 1 || columns < 1) {
    refuse(op, name..., " is (", rows, ", ", columns, "), but needs two sizes of 1 or more");
  }
  return {int(std::min(rows, kMostRows)), int(std::min(columns, 2 * kMostWidth))};
}

template <typename... Name>
void check_codes(const char* op, const mx::array& codes, const Name&... name) {
  if (codes.dtype() != mx::uint8) {
    refuse(op, name..., " has type ", codes.dtype(), ", but needs e4m3 codes: uint8 of shape ",
           codes.shape());
  }
}

// Blocks tile the last two axes of `codes`. Preshuffled scales have those two swapped.
template <typename... Name>
void check_block_scales(const char* op, const mx::array& scales, const mx::array& codes,
                        BlockShape block, bool preshuffled, const Name&... name) {
  mx::Shape shape = codes.shape();
  const auto rows = shape.end() - 2, columns = shape.end() - 1;
  *rows = int(ceil_div(*rows, block.rows));
  *columns = int(ceil_div(*columns, block.columns));
  if (preshuffled) std::iter_swap(rows, columns);
  if (scales.shape() != shape || scales.dtype() != mx::float32) {
    refuse(op, name..., preshuffled ? ", preshuffled," : "", " has shape ", scales.shape(),
           " and type ", scales.dtype(), ", but codes of shape ", codes.shape(), " in blocks of ",
           mx::Shape{block.rows, block.columns}, " need float32 of shape ", shape);
  }
}

inline void check_matrix(const char* op, const mx::array& array, const char* name) {
  if (array.ndim() != 2) refuse(op, name, " has shape ", array.shape(), ", but needs two axes");
  checked_range(op, array.shape(0), 0, kMostRows, "the height of ", name);
  checked_range(op, array.shape(1), 0, kMostWidth, "the width of ", name);
}

}  // namespace moe
