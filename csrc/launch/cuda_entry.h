#pragma once

#include <bit>
#include <string>

#include "csrc/launch/kernel.h"

namespace moe {

// The function that CUDA launches. It takes those of the buffers that are present, with the
// parameters between the inputs and the outputs, as the strides of two more arrays. An absent
// buffer borrows the first, and is never read.
inline std::string cuda_entry(const Shader& shader, const std::string& name, Buffers buffers) {
  std::string declared, passed;
  for (int index = 0; index < buffers.operands + buffers.outputs; index++) {
    if (index == buffers.operands) {
      declared += ", const void*, moe::Strides p0, const void*, moe::Strides p1";
    }
    const bool is_absent = buffers.absent >> index & 1;
    if (!is_absent) declared += ", const void* b" + std::to_string(index);
    passed +=
        "Buffer{b" + std::to_string(is_absent ? std::countr_one(buffers.absent) : index) + "}, ";
  }
  return "\nextern \"C\" __global__ void __launch_bounds__(" + std::to_string(shader.most_threads) +
         (shader.occupancy ? ", " + std::to_string(shader.occupancy) : "") + ") " + name + "(" +
         declared.substr(2) + ") {\nusing namespace moe;\nmoe::" + shader.entry + "(" + passed +
         "Params{{p0, p1}}, blockIdx, __shfl_sync(~0u, threadIdx.x / 32, 0), threadIdx.x % "
         "32);\n}\n";
}

}  // namespace moe
