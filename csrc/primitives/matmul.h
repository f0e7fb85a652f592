#pragma once

#include "csrc/formats.h"
#include "csrc/primitives/sort.h"

namespace moe {

// A validated stack of matrices: `experts` of `rows` weight rows, each `length` codes long.
struct Matrix {
  mx::array codes;
  MaybeArray scales;
  MaybeArray biases;
  MaybeArray bias;
  MaybeArray column_scales;
  Format format;
  MatrixParams params;  // As if every array were dense.
  bool is_preshuffled;
  int experts;
  int rows;
  int length;
  // An adapter. `multiply` reads only B, which lies as the weights do.
  MaybeArray lora_a;
  MaybeArray lora_b;

  bool has_float32_codes() const { return format.bits == 32; }
};

struct MatmulOptions {
  Tile tile;
  bool transpose = true;
  Activation activation = Activation::identity;
  ActivationParams activation_params{};
  mx::Dtype out_type = mx::float32;
  const mx::array* lora_rows = nullptr;  // With an adapter: float32 A x for each slot, gate first.
};

// One row for each slot, in one launch. A GEMV takes `row_scales` for each of a token's slots, and
// sums its rows. Tiles take them only with one slot per token, or for each block of FP8 rows.
mx::array multiply(Builder& builder, const SlotArrays& slots, const MaybeTable& table,
                   const Matrix& up, const Matrix* gate, const MaybeArray& row_scales,
                   const MatmulOptions& options);

// In the order of Activation.
const std::vector<std::string>& activation_names();

}  // namespace moe
