#pragma once

#include "csrc/primitives/product.h"

namespace moe {

// Quantized weights as the caller gave them.
struct Weights {
  mx::array weight;
  mx::array scales;
  MaybeArray biases;
  std::optional<int64_t> group_size;
  std::optional<int64_t> bits;
  std::string mode;
  MaybeArray bias;
  MaybeArray global_scale;
};

// How messages name the arguments: "gate." and "weight", or "" and "w".
struct WeightNames {
  const char* op;
  const char* prefix;
  const char* weight;
};

// A group size or bit width that is not given follows from `length`, the codes in a line. Without
// that, it is the mode's default.
Matrix checked_matrix(const WeightNames& names, const Weights& weights, std::optional<int> length,
                      const Builder& builder);

}  // namespace moe
