// A copy as a node of its own, for an array that several launches or MLX's own operations read.
#pragma once

#include "csrc/primitives/node.h"

namespace moe {

// The array in row-major order at an aligned address. It is copied only if it is not so already.
mx::array dense(const mx::array& array, Alignment alignment, mx::Stream stream);

inline mx::array dense(const mx::array& array, Alignment alignment, const Builder& builder) {
  return dense(array, builder.needed(alignment), builder.stream);
}

}  // namespace moe
