// The buffers that every matmul kernel starts with, in the order of the primitive's operands.
#pragma once

#include "metal/matmul/matrix.h"

// clang-format off
#define MOE_MATMUL_OPERANDS(X)                          \
  const device X* x [[buffer(0)]],                      \
  const device uint* ids [[buffer(1)]],                 \
  const device uint* source_ids [[buffer(2)]],          \
  const device uint* expert_map [[buffer(3)]],          \
  const device uint* lora_ids [[buffer(4)]],            \
  const device float* lora_rows [[buffer(5)]],          \
  const device uchar* up_codes [[buffer(6)]],           \
  const device uchar* up_scales [[buffer(7)]],          \
  const device uchar* up_biases [[buffer(8)]],          \
  const device uchar* up_bias [[buffer(9)]],            \
  const device float* up_column_scales [[buffer(10)]],  \
  const device uchar* up_lora_b [[buffer(11)]],         \
  const device uchar* gate_codes [[buffer(12)]],        \
  const device uchar* gate_scales [[buffer(13)]],       \
  const device uchar* gate_biases [[buffer(14)]],       \
  const device uchar* gate_bias [[buffer(15)]],         \
  const device float* gate_column_scales [[buffer(16)]], \
  const device uchar* gate_lora_b [[buffer(17)]]

#define MOE_PROJECTION(name, p) \
  Projection{name##_codes, name##_scales, name##_biases, name##_bias, name##_column_scales, p.name}

#define MOE_ADAPTERS(p) \
  Adapters{lora_ids, lora_rows, up_lora_b, gate_lora_b, p.up.lora_scale, p.gate.lora_scale, p.slots.id_words, p.N}
// clang-format on
