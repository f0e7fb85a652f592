#include <algorithm>
#include <limits>

#include "csrc/choose/choose.h"

namespace moe {
namespace {

// A tile, and the most rows per expert that it is chosen for.
struct Rung {
  double up_to;
  Tile tile;
};

constexpr double kAny = std::numeric_limits<double>::infinity();
constexpr int kHopperMultiprocessors = 132;
constexpr Tile kDirect{};
constexpr Tile kVector{Loop::vector, 4, 32};
constexpr Tile kWideHopperTile{Loop::wgmma, 128, 192, 128, 1, 128};

// The Apple rungs follow MLX's own choices and others' measurements, never CUDA timings. MLX moves
// to tiles at four rows per expert, and its NAX tile grows from 32 to 64 rows at 64.
std::vector<Rung> ladder(const Problem& problem) {
  std::vector<Rung> rungs;
  if (!problem.lines_are_columns) rungs.push_back({2, kDirect});

  if (problem.engine == EngineKind::cuda && problem.has_wgmma && problem.lines_are_columns &&
      !problem.is_float32) {
    // The tallest tile runs alone, so nothing hides its start and end, and it needs a long K.
    rungs = {{0.3, kDirect},
             {2.5, {Loop::wgmma, 8, 64, 256, 5}},
             {10, {Loop::wgmma, 16, 64, 256, 4}},
             {20, {Loop::wgmma, 32, 128, 256, 2}},
             {80, {Loop::wgmma, 96, 128, 256, 2}},
             {problem.inner < 1536 ? kAny : 0, kWideHopperTile},
             {kAny, {Loop::wgmma, 192, 128, 256, 1, 128}}};
    // Too few tiles to fill the GPU: each gets a multiprocessor's memory, to keep more in flight.
    const int64_t tiles = std::min<int64_t>(problem.slots, problem.experts) * (problem.lines / 64);
    const double few_rows = tiles <= kHopperMultiprocessors ? 16 : 0;
    rungs.insert(rungs.begin() + 1, {few_rows, {Loop::wgmma, 16, 64, 256, 1, 128}});
    return rungs;
  }

  if (problem.lines_are_columns) rungs = {{0.15, kDirect}, {3.99, kVector}};
  if (problem.engine == EngineKind::cuda) {
    rungs.insert(rungs.end(), {{16, {Loop::mma, 16, 64, 64}}, {kAny, {Loop::mma, 64, 128, 64}}});
  } else if (problem.engine == EngineKind::nax && (!problem.is_float32 || problem.allows_tf32)) {
    rungs.insert(rungs.end(), {{63.99, {Loop::nax, 32, 64, 64}}, {kAny, {Loop::nax, 64, 64, 64}}});
  } else {
    rungs.insert(rungs.end(), {{24, {Loop::simdgroup, 16, 64, 32}},
                               {63.99, {Loop::simdgroup, 32, 64, 32}},
                               {kAny, {Loop::simdgroup, 64, 64, 32}}});
  }
  return rungs;
}

}  // namespace

Plan choose_plan(const Problem& problem) {
  // The CPU groups slots inside its product.
  if (problem.engine == EngineKind::cpu || problem.slots <= problem.slots_per_token) return {};
  const double rows_per_expert = double(problem.slots) / problem.experts;
  for (const Rung& rung : ladder(problem)) {
    if (rows_per_expert > rung.up_to) continue;
    return {rung.tile, rung.tile.loop != Loop::direct && choose_counts_first(problem.slots)};
  }
  return {};
}

std::vector<Tile> candidate_tiles(const Problem& problem) {
  if (problem.engine == EngineKind::cpu) return {kDirect};
  std::vector<Tile> tiles;
  for (const Rung& rung : ladder(problem)) tiles.push_back(rung.tile);
  return tiles;
}

Tile fitted_to_depth(const Tile& tile, int inner) {
  return tile == kWideHopperTile && inner <= 1024 ? Tile{Loop::wgmma, 128, 128, 128, 2} : tile;
}

int choose_band(const SlotParams& slots, const Tile& tile) {
  return std::clamp(slots.count / slots.experts / tile.rows, 1, 8);
}

int hopper_shared_bytes(const Tile& tile) {
  // A multiprocessor has 228 KB. The driver takes 1 KB of each share, and the row tables the rest.
  return 228 * 1024 / tile.resident / 1024 * 1024 - 1024 - (8 * tile.rows + 1024) / 1024 * 1024;
}

}  // namespace moe
