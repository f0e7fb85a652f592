#pragma once

#include "csrc/ops/blocks.h"
#include "csrc/primitives/matmul.h"

namespace moe {

// Weights as the caller gave them, borrowed for the call. An absent array is null.
struct Weights {
  const mx::array& weight;
  const mx::array* scales;  // Null if the weights are not quantized.
  const mx::array* biases;
  std::optional<int64_t> group_size;
  std::optional<int64_t> bits;
  std::string_view mode;
  const mx::array* bias;
  const mx::array* global_scale;
  std::optional<GivenBlock> block;
  bool preshuffled;
  const mx::array* lora_a;
  const mx::array* lora_b;
  float lora_scale;
};

// How messages name the arguments: "gate." and "weight", or "" and "w".
struct WeightNames {
  const char* op;
  const char* prefix;
  const char* weight;
  const char* scales_prefix = prefix;  // Of FP8's "scales" and "block".
};

// A group size or bit width that is not given follows from `length`, the codes in a weight row.
// Without that, it is the mode's default.
Matrix checked_matrix(const WeightNames& names, const Weights& weights, std::optional<int> length,
                      const Builder& builder);

// Gives a stack of `experts` matrices the adapter that `weights` has, if any.
void add_checked_lora(const WeightNames& names, const Weights& weights, int experts,
                      Matrix& matrix);

// A stack [E, N, K] of floats.
Matrix plain_matrix(const mx::array& stack, const Builder& builder);

// The kernels take weight rows in packs of 16 codes. These pad the last axis with zeros where it
// ends inside a pack, which among weights only plain ones and FP8's can.
void pad_to_packs(mx::array& array, mx::Stream stream);
void pad_to_packs(Matrix& matrix, mx::Stream stream);

}  // namespace moe
