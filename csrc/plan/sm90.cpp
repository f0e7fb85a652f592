// Hopper. What its own loop does not take goes to Ampere's.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "csrc/plan/architectures.h"

namespace moe {
namespace {

constexpr int kMultiprocessors = 132;

extern const Loop kUntransposedLoop;

int consumers(const Tile& tile) {
  return tile.loop == &kUntransposedLoop ? tile.bn : 2 * tile.bn * tile.split_k;
}

// Threadgroups that share a multiprocessor. Only small tiles leave room for a second.
int occupancy(const Tile& tile) { return tile.bm == 16 && consumers(tile) == 256 ? 2 : 1; }

// Threads that do nothing but feed the others.
int producers(const Tile& tile) { return 128 / occupancy(tile); }

int threads(const Tile& tile) { return consumers(tile) + producers(tile); }

int most_groups(const Tile& tile) { return kMultiprocessors * occupancy(tile); }

Shader shader(const char* file, const char* consumer, const Tile& tile, const Specialisation& s) {
  // A multiprocessor has 228 KB, and the driver takes 1 KB of each share.
  const int bytes = 228 * 1024 / occupancy(tile) / 1024 * 1024 - 1024;
  const int row_bytes = (s.transpose ? s.K : s.N) / 8 * (s.bits & -s.bits) | 16;
  const std::string sizes = template_id("moe::WgmmaSizes", s.x, tile.bm, tile.bn, tile.bk,
                                        consumers(tile), producers(tile), occupancy(tile), bytes,
                                        row_bytes & -row_bytes, s.K % tile.bk != 0, s.N % 2 == 0);
  Shader made = gemm_shader(tile, s, file, template_id("moe::WgmmaLoop", consumer, sizes));
  made.occupancy = occupancy(tile);
  made.dynamic_bytes = bytes;
  for (const std::string& format : s.files) made.optional_files.push_back("cuda/" + format);
  return made;
}

// A has few rows, so it takes the narrowest tile.
Tile for_adapters(const Tile& tile) { return {tile.loop, tile.bm, 64, std::min(tile.bk, 128)}; }

constexpr Loop hopper_loop(const char* name, decltype(Loop::shader) shader,
                           Fp8Rows fp8_rows = Fp8Rows::none) {
  return {name, shader, threads, most_groups, true, for_adapters, fp8_rows};
}

const Loop kWgmmaLoop = hopper_loop("wgmma", [](auto& tile, auto& s) {
  return shader("cuda/consumers/decoded.h", "moe::DecodedConsumer", tile, s);
});
const Loop kFloat32Loop = hopper_loop("wgmma_float32", [](auto& tile, auto& s) {
  return shader("cuda/consumers/float32.h", "moe::Float32Consumer", tile, s);
});
const Loop kFp8Loop = hopper_loop(
    "wgmma_fp8",
    [](auto& tile, auto& s) { return shader("cuda/consumers/fp8.h", "moe::Fp8Consumer", tile, s); },
    Fp8Rows::scaled_last);
const Loop kFp8BlocksLoop = hopper_loop(
    "wgmma_fp8_blocks",
    [](auto& tile, auto& s) {
      return shader("cuda/consumers/fp8.h", "moe::Fp8BlocksConsumer", tile, s);
    },
    Fp8Rows::in_blocks);
const Loop kUntransposedLoop = hopper_loop("wgmma_untransposed", [](auto& tile, auto& s) {
  return shader("cuda/consumers/untransposed.h", "moe::UntransposedConsumer", tile, s);
});

// Each tile, after the most rows per expert that it is chosen for.
using Ladder = std::span<const std::pair<double, Tile>>;
constexpr double kAny = std::numeric_limits<double>::infinity();
constexpr std::pair<double, Tile> kTiles[] = {{0, {&kWgmmaLoop, 16, 64, 512, 4}},
                                              {4.5, {&kWgmmaLoop, 16, 128, 256}},
                                              {15, {&kWgmmaLoop, 32, 256, 256}},
                                              {86, {&kWgmmaLoop, 96, 256, 128}},
                                              {kAny, {&kWgmmaLoop, 192, 192, 128}}};
constexpr std::pair<double, Tile> kFloat32Tiles[] = {{6, {&kFloat32Loop, 16, 128, 128}},
                                                     {kAny, {&kFloat32Loop, 96, 128, 64}}};
constexpr std::pair<double, Tile> kUntransposedTiles[] = {
    {4.5, {&kUntransposedLoop, 16, 256, 128}},
    {86, {&kUntransposedLoop, 96, 256, 64}},
    {kAny, {&kUntransposedLoop, 128, 256, 64}}};
constexpr Tile kFp8Tile{&kFp8Loop, 160, 192, 128};
constexpr Tile kFp8BlocksTile{&kFp8BlocksLoop, 160, 192, kFp8Block};

// Empty for what Hopper's own loop does not take.
Ladder ladder_for(const Problem& problem) {
  if (problem.has_float32_x) return problem.transpose ? Ladder(kFloat32Tiles) : Ladder();
  if (problem.has_float32_weights) return {};
  return problem.transpose ? Ladder(kTiles) : Ladder(kUntransposedTiles);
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

// Bands are even, since a short last one would leave some threadgroups with fewer tiles.
Tile in_even_bands(const Tile& tile, const Problem& problem) {
  Tile banded = in_bands(tile, problem);
  const double row_tiles = std::ceil(problem.rows_per_expert() / tile.bm);
  if (problem.is_grouped()) banded.band = std::ceil(row_tiles / std::ceil(row_tiles / banded.band));
  return banded;
}

// The tiles are large. One that leaves half the GPU idle gives way to the one before.
bool starves(const Tile& tile, const Problem& problem, const MatmulShape& shape) {
  const double rows = problem.rows_per_expert();
  const double row_tiles = problem.slots / std::max(rows, 1.0) * std::ceil(rows / tile.bm);
  // A layer's tiles share one sort, and so one height.
  const int weight_rows = tile.bm == 16 ? shape.weight_rows : problem.first.weight_rows;
  return 2 * row_tiles * weight_rows < double(tile.bn) * kMultiprocessors;
}

Tile choose(const Problem& problem, const MatmulShape& shape) {
  const Ladder ladder = ladder_for(problem);
  if (ladder.empty()) return kSm80.choose(problem, shape);
  if (suits_gemv(problem)) return gemv_for(shape.outputs, shape, problem.transpose);
  if (problem.fp8_rows != Fp8Rows::none && problem.rows_per_expert() > 86) {
    return in_even_bands(problem.fp8_rows == Fp8Rows::in_blocks ? kFp8BlocksTile : kFp8Tile,
                         problem);
  }
  auto entry = ladder.begin();
  while (problem.rows_per_expert() > entry->first) entry++;
  while (entry != ladder.begin() && starves(entry->second, problem, shape)) entry--;
  return in_even_bands(entry->second, problem);
}

Candidates candidates(const Problem& problem) {
  const Ladder ladder = ladder_for(problem);
  if (ladder.empty()) return kSm80.candidates(problem);
  std::vector<Tile> tiles{kGemv};
  for (const auto& [_, tile] : ladder) tiles.push_back(tile);
  if (problem.fp8_rows != Fp8Rows::none) tiles.insert(tiles.end(), {kFp8Tile, kFp8BlocksTile});
  return {tiles, tiles.size()};
}

}  // namespace

const Architecture kSm90{"sm90", choose, candidates, 2048};

}  // namespace moe
