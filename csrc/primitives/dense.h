#pragma once

#include "csrc/primitives/node.h"

namespace moe {

enum class Alignment { element = 1, vector = 16 };

// The array in row-major order at an aligned address. It is copied only if it is not so already.
mx::array dense(const mx::array& array, Alignment alignment, const Builder& builder);

inline MaybeArray dense(const MaybeArray& array, Alignment alignment, const Builder& builder) {
  return array ? MaybeArray(dense(*array, alignment, builder)) : std::nullopt;
}

}  // namespace moe
