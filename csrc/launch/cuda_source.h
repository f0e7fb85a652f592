#pragma once

#include <bit>
#include <string>

#include "csrc/launch/kernel.h"

namespace moe {

// The two texts that MLX's cuda_kernel puts before and inside the function that it declares.
struct CudaSource {
  std::string header;
  std::string body;
};

// The function takes those of the buffers b0, b1, ... that are present, and parameters as the
// strides of arrays p0 and p1. An absent buffer borrows the first, and is never read.
inline CudaSource cuda_source(const Kernel& kernel, int buffers) {
  const Shader& shader = kernel.shader;
  // MLX writes the declaration, so the launch bounds ride in on its name.
  const std::string function = "custom_kernel_" + kernel.name;
  const std::string header = kernel.source + "\n#define " + function + " __launch_bounds__(" +
                             std::to_string(shader.most_threads) +
                             (shader.occupancy ? ", " + std::to_string(shader.occupancy) : "") +
                             ") " + function + "\n";
  std::string body = "#undef " + function + "\nusing namespace moe;\nmoe::" + shader.entry + "(";
  for (int index = 0; index < buffers; index++) {
    const int bound = kernel.absent >> index & 1 ? std::countr_one(kernel.absent) : index;
    body += "Buffer{b" + std::to_string(bound) + "}, ";
  }
  body += "Params<::cuda::std::array<Strides, 2>>{{p0_strides, p1_strides}}, ";
  body += "blockIdx, __shfl_sync(~0u, threadIdx.x / 32, 0), threadIdx.x % 32);";
  return {header, body};
}

}  // namespace moe
