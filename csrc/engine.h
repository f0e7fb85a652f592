#pragma once

#include <optional>

#include "csrc/plan/plan.h"

namespace moe {

// `stock` builds nothing here: an op only validates, and Python composes MLX's own operations.
enum class EngineKind { stock, cpu, cuda, simdgroup, nax };

// What an op captures when it is built.
struct Engine {
  EngineKind kind = EngineKind::cpu;
  int instruction_set = 0;        // cpu only: a position in cpu::instruction_sets().
  bool simulated = false;         // Shaders go to the launcher hook, on a CPU stream.
  bool self_checks = false;       // An op hands back shaders that are not checked, or not compiled.
  std::optional<Plan> plan;       // Overrides the planner, for checks, sweeps and tuning.
  bool int8_activations = false;  // cpu only.

  bool runs_shaders() const { return kind != EngineKind::cpu && kind != EngineKind::stock; }
  bool operator==(const Engine&) const = default;
};

}  // namespace moe
