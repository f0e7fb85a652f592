// The values that a cast encodes: x widened, or decoded with its scales, and then perhaps gated.
#pragma once

#include "metal/cast/codes.h"

namespace moe {

template <typename X>
struct InputArrays {
  const device X* x;
  const device float* scales;
  int width;
};

// Adjacent elements, kept as they were loaded, since that takes the fewest registers.
template <typename X, int Count>
struct Loaded {
  Elements<X, Count> elements;

  MOE_FUNC void load(InputArrays<X> in, int row, int column) thread {
    elements.load(in.x + index_of(row, in.width, column));
  }
  MOE_FUNC float at(int i) const thread { return elements.at(i); }
};

template <int Count>
struct Loaded<E4M3, Count> {
  Codes<Count> codes;
  float scale;

  MOE_FUNC void load(InputArrays<E4M3> in, int row, int column) thread {
    codes.load(reinterpret_cast<const device uchar*>(in.x) + index_of(row, in.width, column));
    const int groups = int(uint(in.width + kInputGroup - 1) / kInputGroup);
    scale = in.scales[index_of(row, groups, int(uint(column) / kInputGroup))];
  }
  MOE_FUNC float at(int i) const thread { return codes.at(i, scale); }
};

// Declare it with `= {}`, so that a pack that is never loaded holds zeros.
template <typename X, bool Gated, int Count>
struct InputPack {
  Loaded<X, Count> first;
  Loaded<X, Count> up;

  MOE_FUNC void load(const device X* x, const device float* scales, int source, int column,
                     int columns) thread {
    if (source < 0 || column >= columns) return;
    const InputArrays<X> in{x, scales, Gated ? 2 * columns : columns};
    first.load(in, source, column);
    if (Gated) up.load(in, source, columns + column);
  }

  MOE_FUNC float at(int i) const thread {
    return Gated ? swiglu<ShaderMath>(first.at(i), up.at(i)) : first.at(i);
  }
};

}  // namespace moe
