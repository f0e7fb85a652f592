#pragma once

#include "csrc/primitives/node.h"

namespace moe {

// The elements that share a scale.
struct BlockShape {
  int rows;
  int columns;

  bool operator==(const BlockShape&) const = default;
};

struct CastInput {
  mx::array x;
  MaybeArray scales;  // With these, x is e4m3 codes.
  MaybeArray table;   // Dense 32-bit ids: the row of x for each row of the result.
  bool gated = false;
};

// The codes and the scales of a matrix.
std::vector<mx::array> encode(Builder& builder, const CastInput& input, BlockShape block,
                              bool round_scales);

// Without scales, the codes' own values.
mx::array decode(Builder& builder, const mx::array& codes, const MaybeArray& scales,
                 BlockShape block, mx::Dtype type);

}  // namespace moe
