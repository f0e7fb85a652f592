#include <algorithm>
#include <cmath>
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

// The Apple rungs follow MLX's own choices and others' measurements, never CUDA timings. MLX moves
// to tiles at four rows per expert, and its NAX tile grows from 32 to 64 rows at 64.
std::vector<Rung> ladder(const Problem& problem) {
  std::vector<Rung> rungs;
  if (!problem.transpose) rungs.push_back({2, kDirect});

  if (problem.engine == EngineKind::cuda && problem.has_wgmma && problem.transpose &&
      !problem.is_float32) {
    // The direct kernel reads an expert again for each of its rows, and tiles take more launches.
    const double repeats = problem.slots * double(problem.slots - problem.slots_per_token) /
                           (2.0 * std::max(problem.experts, 1));
    return {{repeats * problem.weights < 5e7 ? 1.0 : 0.0, kDirect},
            {0, {Loop::wgmma, 16, 64, 512, 1, 128, 4}},
            {10, {Loop::wgmma, 16, 128, 256, 2, 64, 1}},
            {25, {Loop::wgmma, 32, 256, 256, 1, 128, 1}},
            {86, {Loop::wgmma, 96, 256, 128, 1, 128, 1}},
            {kAny, {Loop::wgmma, 192, 192, 128, 1, 128, 1}}};
  }

  if (problem.transpose) rungs = {{0.15, kDirect}, {3.99, kVector}};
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

// Hopper's tiles are large. One that leaves half the GPU idle gives way to the rung below.
bool starves(const Tile& tile, const Problem& problem, double rows_per_expert) {
  if (tile.loop != Loop::wgmma || tile.split_k > 1) return false;
  const double row_tiles =
      problem.slots / std::max(rows_per_expert, 1.0) * std::ceil(rows_per_expert / tile.bm);
  return 2 * row_tiles * problem.w_rows < double(tile.bn) * tile.occupancy * kHopperMultiprocessors;
}

}  // namespace

Plan choose_plan(const Problem& problem) {
  // The CPU groups slots inside its matmul.
  if (problem.engine == EngineKind::cpu) return {};
  // A sort would find nothing to bring together.
  const bool is_one_token = problem.slots <= int64_t(problem.segment) *
                                                 std::min(problem.slots_per_token, problem.experts);
  if (is_one_token && problem.segment == 1) return {};
  const double rows_per_expert =
      is_one_token ? problem.segment : double(problem.slots) / problem.experts;
  const std::vector<Rung> rungs = ladder(problem);
  auto rung = rungs.begin();
  while (rows_per_expert > rung->up_to) rung++;
  while (starves(rung->tile, problem, rows_per_expert)) rung--;
  const bool sorts = rung->tile.loop != Loop::direct && !is_one_token;
  return {rung->tile, sorts && choose_counts_first(problem.slots), sorts};
}

std::vector<Tile> candidate_tiles(const Problem& problem) {
  if (problem.engine == EngineKind::cpu) return {kDirect};
  std::vector<Tile> tiles;
  for (const Rung& rung : ladder(problem)) tiles.push_back(rung.tile);
  return tiles;
}

int choose_band(int rows_per_expert, const Tile& tile) {
  return std::clamp(rows_per_expert / tile.bm, 1, 8);
}

int64_t choose_groups(const Tile& tile, int64_t tiles) {
  if (tile.loop != Loop::wgmma) return tiles;
  return std::min<int64_t>(tiles, kHopperMultiprocessors * tile.occupancy);
}

int hopper_threads(const Tile& tile) { return 2 * tile.bn * tile.split_k + tile.producers; }

int hopper_shared_bytes(const Tile& tile) {
  // A multiprocessor has 228 KB, and the driver takes 1 KB of each share.
  return 228 * 1024 / tile.occupancy / 1024 * 1024 - 1024;
}

}  // namespace moe
