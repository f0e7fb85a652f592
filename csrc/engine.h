#pragma once

#include <optional>

namespace moe {

// `stock` builds nothing here: an op only validates, and Python composes MLX's own operations.
enum class EngineKind { stock, cpu, cuda, simdgroup, nax };

// The loop over K. All but `direct` are engines of the tiled kernel.
enum class Loop { direct, vector, simdgroup, nax, mma, wgmma };

// How a matmul is divided. Every field but `loop` is 0 for the direct kernels.
struct Tile {
  Loop loop = Loop::direct;
  int bm = 0;
  int bn = 0;  // Weight rows: the columns, or twice as many with a gate.
  int bk = 0;  // Elements of K per step.
  // The rest are for wgmma only.
  int occupancy = 0;  // The threadgroups that share a multiprocessor's memory.
  int producers = 0;  // Threads that do nothing but feed the others.
  int split_k = 0;    // Warpgroups that share each weight row's K.

  bool operator==(const Tile&) const = default;
};

// Every choice of kernel that depends on the size of the input.
struct Plan {
  Tile tile;
  bool counts_first = false;  // Whether the sort takes two launches.
  bool sorts = true;          // Without a sort, a tile holds only rows that share an id.

  bool operator==(const Plan&) const = default;
};

// What an op captures when it is built.
struct Engine {
  EngineKind kind = EngineKind::cpu;
  int instruction_set = 0;        // cpu only: a position in cpu::instruction_sets().
  bool simulated = false;         // Shaders go to the launcher hook, on a CPU stream.
  bool self_checks = false;       // An op hands back shaders that have yet to pass their check.
  std::optional<Plan> plan;       // Overrides the chooser, for checks, sweeps and tuning.
  bool int8_activations = false;  // cpu only.

  bool runs_shaders() const { return kind != EngineKind::cpu && kind != EngineKind::stock; }
  bool operator==(const Engine&) const = default;
};

}  // namespace moe
