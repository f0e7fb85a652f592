#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "csrc/engine.h"

namespace moe {

struct Buffers {
  int operands;
  int outputs;
  uint32_t absent;  // A bit for each operand.
};

// A specialisation with its flattened source. It lasts as long as the process.
struct Kernel {
  Shader shader;
  std::string name;
  std::string source;
  bool passed_check = false;
  std::string binary;  // CUDA only. It is set before the first node is built, and never changes.
  std::shared_ptr<void> launcher_state;
};

// Returns the flattened text of a shader's files, for Metal or else for CUDA.
using SourceReader = std::function<std::string(const Shader&, bool for_cuda)>;

// Also forgets the kernels made so far, so that later ops see the new sources.
void set_source_reader(SourceReader reader);

// Changes whenever the source reader does.
int sources_version();

// Called only while an op is being built, which Python's lock serialises.
Kernel& kernel_for(Shader shader, Buffers buffers, const Engine& engine);

}  // namespace moe
