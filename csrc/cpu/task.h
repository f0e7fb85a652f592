// What the planner hands to a kernel. Only plain data crosses this line: a kernel is compiled
// with wider instructions, and the linker could give its copy of an inline function to everyone.
#pragma once

#include "csrc/cpu/matmul.h"
#include "csrc/cpu/scratch.h"

namespace moe::cpu {

// A task's first column is a multiple of this, which is a multiple of every kernel's panel width.
constexpr int kColumnStep = 32;

struct Projection {
  Matrix matrix;
  MatrixParams params;
};

// Kept slots that share an expert.
struct Batch {
  int expert;
  int rows;
  const int* slots;
};

// A range of columns for some batches, which run in order. Where slots are summed, the batches hold
// every kept slot of the outputs named here.
struct Task {
  const Matmul* matmul;
  const Projection* up;
  const Projection* gate;  // Or null.
  const Batch* batches;
  int batch_count;
  int first_column;
  int columns;
  int first_output;
  int outputs;
  bool keeps_both;  // Whether a row of the output has the gate's columns and then up's.
};

using Kernel = void(const Task& task, Scratch& scratch);

Kernel run_avx512, run_avx2, run_baseline;

// `instruction_set` is a position in instruction_sets().
Kernel* kernel_for(int instruction_set);

}  // namespace moe::cpu
