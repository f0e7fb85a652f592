#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "csrc/engine.h"

namespace moe {

// Names one specialisation of a shader.
struct Shader {
  const char* file;
  const char* engine_file;  // Null unless the entry point takes an engine.
  std::string entry;        // The template-id.
  int most_threads;
  int occupancy = 0;      // CUDA only: threadgroups that must fit on a multiprocessor, if any.
  int dynamic_bytes = 0;  // CUDA only: shared memory beyond the shader's own variables.
};

// A specialisation with its flattened source. It lasts as long as the process.
struct Kernel {
  Shader shader;
  std::string name;
  std::string source;
  uint32_t absent;  // CUDA only: a bit for each operand that the function does not take.
  bool passed_check = false;
  std::shared_ptr<void> launcher_state;
};

// Given the files to include and whether they are for CUDA, returns their flattened text.
using SourceReader = std::function<std::string(const char*, const char*, bool)>;

// Also forgets the kernels made so far, so that later ops see the new sources.
void set_source_reader(SourceReader reader);

// Changes whenever the source reader does.
int sources_version();

// Called only while an op is being built, which Python's lock serialises.
Kernel& kernel_for(Shader shader, uint32_t absent, const Engine& engine);

}  // namespace moe
