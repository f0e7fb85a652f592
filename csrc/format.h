#pragma once

#include "portable/matmul_params.h"

namespace moe {

// A weight format. Each weight row of a matrix is one little-endian stream of `bits`-bit codes, and
// is a multiple of 16 codes long. Only a block-scaled FP8 weight row may end in a short group.
struct Format {
  Code code;
  int bits;
  int group;      // Codes per scale: a power of two, 16 or more.
  Element scale;  // The scales' type, and the biases' if the codes are integers.

  bool operator==(const Format&) const = default;
};

}  // namespace moe
