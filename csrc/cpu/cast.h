// The FP8 casts on the CPU. All arrays are dense and row-major, and aligned only to their element.
#pragma once

#include "csrc/cpu/scratch.h"
#include "portable/cast.h"

namespace moe::cpu {

struct Cast {
  CastParams params;
  const void* x;
  Element x_type;
  const float* x_scales;
  bool gated;
  const uint32_t* table;
  const float* maxima;
  uint8_t* codes;
  float* scales;
};

struct CastBack {
  CastBackParams params;
  const uint8_t* codes;
  const float* scales;
  void* out;
  Element out_type;
};

// `instruction_set` is a position in instruction_sets().
void run(const Cast& cast, int instruction_set);
void run(const CastBack& cast, int instruction_set);

// A task's share. It starts at the edge of a block's columns, and of a part's rows.
struct Region {
  int top, bottom, left, right;
};

struct CastKernels {
  void (*cast)(const Cast&, Region, Scratch&);
  void (*cast_back)(const CastBack&, Region, Scratch&);
};

extern const CastKernels casts_avx512, casts_avx2, casts_baseline;

const CastKernels& casts_for(int instruction_set);

}  // namespace moe::cpu
