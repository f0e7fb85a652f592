#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "csrc/engine.h"

namespace moe {

// A specialisation with its flattened source. It lasts as long as the process.
struct Kernel {
  Shader shader;
  std::string name;
  std::string source;
  uint32_t absent;  // CUDA only: a bit for each operand that the function does not take.
  bool passed_check = false;
  std::shared_ptr<void> launcher_state;
};

// Returns the flattened text of a shader's files, for Metal or else for CUDA.
using SourceReader = std::function<std::string(const Shader&, bool for_cuda)>;

// Also forgets the kernels made so far, so that later ops see the new sources.
void set_source_reader(SourceReader reader);

// Changes whenever the source reader does.
int sources_version();

// Called only while an op is being built, which Python's lock serialises.
Kernel& kernel_for(Shader shader, uint32_t absent, const Engine& engine);

}  // namespace moe
