// The matmul on the CPU. It knows nothing of MLX, so it also builds on its own.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "csrc/formats.h"

namespace moe::cpu {

// MatrixParams has the strides. Arrays are aligned only to their element.
struct Matrix {
  Format format;
  const uint8_t* codes;
  const void* scales;
  const void* biases;
  const void* bias;
  const float* column_scales;
  // An adapter's B, which lies as the weights do: [experts, columns, rank] if they are transposed.
  const void* lora_b = nullptr;
  Element lora_type = Element::none;
  int lora_rank = 0;
};

// MatmulParams gives the formula. Every element of `out` is written.
struct Matmul {
  MatmulParams params;
  Slots slots;
  const void* x;  // [rows, inner]
  Element x_type;
  Matrix up;
  std::optional<Matrix> gate;
  // True: [experts, columns, inner]. False: [experts, inner, columns], with no gate or activation.
  bool transpose;
  Activation activation;
  const void* row_scales;  // One per slot, unless their type is none.
  void* out;               // [slots / slots_per_output, columns]
  Element out_type;
  // Allows x to be rounded to int8, with a scale for each group, wherever that is faster.
  bool int8_activations = false;
  bool is_invariant = false;  // No row's bits may depend on the other rows.
  // With an adapter: each slot's expert among the adapters, and its A x, the gate's first.
  const uint32_t* lora_ids = nullptr;
  const float* lora_rows = nullptr;
};

// The instruction sets that this machine can run, fastest first.
const std::vector<std::string>& instruction_sets();

// Where slots are summed, the outputs go in spans, each with its own batches. This is the length of
// the next, with so many outputs left.
int summed_span(int outputs_left);

// `instruction_set` is a position in instruction_sets().
void run(const Matmul& matmul, int instruction_set);

}  // namespace moe::cpu
