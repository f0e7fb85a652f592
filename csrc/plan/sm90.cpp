// Hopper. What its own loop does not take goes to Ampere's.
#include <algorithm>
#include <cmath>
#include <limits>

#include "csrc/plan/architectures.h"

namespace moe {
namespace {

constexpr int kMultiprocessors = 132;

// Threadgroups that share a multiprocessor. Only the smallest tile leaves room for a second.
int occupancy(const Tile& tile) { return tile.bm == 16 && tile.split_k == 1 ? 2 : 1; }

// Threads that do nothing but feed the others.
int producers(const Tile& tile) { return 128 / occupancy(tile); }

Shader shader(const Tile& tile, const Specialisation& s) {
  // A multiprocessor has 228 KB, and the driver takes 1 KB of each share.
  const int bytes = 228 * 1024 / occupancy(tile) / 1024 * 1024 - 1024;
  const int row_bytes = s.K / 8 * (s.bits & -s.bits) | 16;
  Shader made = gemm_shader(tile, s, "cuda/wgmma.h",
                            template_id("moe::WgmmaLoop", s.x, tile.bm, tile.bn, tile.bk,
                                        producers(tile), tile.split_k, occupancy(tile), bytes,
                                        row_bytes & -row_bytes, s.K % tile.bk != 0, s.N % 2 == 0));
  made.occupancy = occupancy(tile);
  made.dynamic_bytes = bytes;
  for (const std::string& file : s.files) made.optional_files.push_back("cuda/" + file);
  return made;
}

const Loop kWgmmaLoop{"wgmma",
                      shader,
                      [](const Tile& tile) { return 2 * tile.bn * tile.split_k + producers(tile); },
                      [](const Tile& tile) { return kMultiprocessors * occupancy(tile); },
                      true,
                      [](const Tile& tile) { return narrow_mma_tile(std::min(tile.bm, 64)); }};

// Each tile, after the most rows per expert that it is chosen for.
constexpr std::pair<double, Tile> kTiles[] = {
    {0, {&kWgmmaLoop, 16, 64, 512, 4}},
    {10, {&kWgmmaLoop, 16, 128, 256}},
    {25, {&kWgmmaLoop, 32, 256, 256}},
    {86, {&kWgmmaLoop, 96, 256, 128}},
    {std::numeric_limits<double>::infinity(), {&kWgmmaLoop, 192, 192, 128}}};

bool suits_wgmma(const Problem& problem) {
  return problem.transpose && !problem.has_float32_x && !problem.has_float32_weights;
}

// The GEMV reads an expert again for each of its rows, and tiles take more launches.
bool suits_gemv(const Problem& problem) {
  if (problem.is_grouped() && problem.segment == 1) return true;
  const double repeats = problem.slots * double(problem.slots - problem.slots_per_token) /
                         (2.0 * std::max(problem.experts, 1));
  const double weights = double(problem.first.weight_rows) * problem.first.K +
                         double(problem.down.weight_rows) * problem.down.K;
  return repeats * weights < 5e7 && problem.rows_per_expert() <= 1;
}

// The tiles are large. One that leaves half the GPU idle gives way to the one before.
bool starves(const Tile& tile, const Problem& problem) {
  if (tile.split_k > 1) return false;
  const double rows = problem.rows_per_expert();
  const double row_tiles = problem.slots / std::max(rows, 1.0) * std::ceil(rows / tile.bm);
  return 2 * row_tiles * problem.first.weight_rows <
         double(tile.bn) * occupancy(tile) * kMultiprocessors;
}

Tile choose(const Problem& problem, const MatmulShape& shape) {
  if (!suits_wgmma(problem)) return kSm80.choose(problem, shape);
  if (suits_gemv(problem)) return gemv_for(shape.outputs, shape, true);
  const auto* entry = kTiles;
  while (problem.rows_per_expert() > entry->first) entry++;
  while (starves(entry->second, problem)) entry--;
  return in_bands(entry->second, problem);
}

Candidates candidates(const Problem& problem) {
  if (!suits_wgmma(problem)) return kSm80.candidates(problem);
  std::vector<Tile> tiles{kGemv};
  for (const auto& [_, tile] : kTiles) tiles.push_back(tile);
  return {tiles, tiles.size()};
}

}  // namespace

const Architecture kSm90{"sm90", choose, candidates};

}  // namespace moe
