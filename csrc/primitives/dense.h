#pragma once

#include "csrc/primitives/node.h"

namespace moe {

enum class Alignment { element = 1, vector = 16 };

// The array in row-major order at an aligned address. It is copied only if it is not so already.
mx::array dense(const mx::array& array, int alignment, mx::Stream stream);

// The CPU's kernels take any address.
inline mx::array dense(const mx::array& array, Alignment alignment, const Builder& builder) {
  return dense(array, builder.engine.runs_shaders() ? int(alignment) : 1, builder.stream);
}

inline MaybeArray dense(const MaybeArray& array, Alignment alignment, const Builder& builder) {
  return array ? MaybeArray(dense(*array, alignment, builder)) : std::nullopt;
}

}  // namespace moe
