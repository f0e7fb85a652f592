#include "csrc/launch/kernel.h"

#include <unordered_map>

#include "csrc/launch/cuda_entry.h"

namespace moe {
namespace {

struct Registry {
  SourceReader reader;
  int version = 0;
  // Nodes in lazy graphs point at kernels, so none is ever freed.
  std::unordered_map<std::string, Kernel*> kernels[3];
};

Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

void set_source_reader(SourceReader reader) {
  registry() = Registry{std::move(reader), registry().version + 1, {}};
}

int sources_version() { return registry().version; }

Kernel& kernel_for(Shader shader, Buffers buffers, const Engine& engine) {
  const bool for_cuda = engine.kind == EngineKind::cuda;
  // A check passed in the simulator says nothing of the device.
  auto& kernels = registry().kernels[for_cuda ? 0 : engine.simulated ? 1 : 2];
  // Each argument costs CUDA's launches time on the host, so there the absent ones are compiled
  // out.
  const std::string key = shader.entry + std::to_string(for_cuda ? buffers.absent : 0);
  if (const auto found = kernels.find(key); found != kernels.end()) return *found->second;

  std::string source = registry().reader(shader, for_cuda);
  const std::string entry = "moe::" + shader.entry;
  const std::string name = "moe_" + shader.entry.substr(0, shader.entry.find('<')) + "_" +
                           std::to_string(std::hash<std::string>{}(source + key));
  if (for_cuda) {
    source += cuda_entry(shader, name, buffers);
  } else {
    source += "\ntemplate [[host_name(\"" + name + "\")]] [[kernel]] decltype(" + entry + ") " +
              entry + ";\n";
  }
  // The reader lets other threads run, and one may have made this kernel meanwhile.
  Kernel*& kernel = kernels[key];
  if (!kernel) kernel = new Kernel{std::move(shader), name, std::move(source)};
  return *kernel;
}

}  // namespace moe
