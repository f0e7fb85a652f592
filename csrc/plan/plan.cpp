#include <algorithm>
#include <stdexcept>

#include "csrc/plan/architectures.h"
#include "portable/tiles.h"

namespace moe {
namespace {

// The CPU groups slots inside its matmul, and picks a loop for each expert.
const Architecture kCpu{"cpu", [](const Problem&, const MatmulShape&) { return Tile{}; },
                        [](const Problem&) { return Candidates{{Tile{}}, 1}; }};

Shader with_formats(Shader shader, const Specialisation& specialisation) {
  for (const std::string& file : specialisation.files) shader.files.push_back("metal/" + file);
  return shader;
}

}  // namespace

const Loop kVectorLoop{"vector",
                       [](const Tile& tile, const Specialisation& specialisation) {
                         return gemm_shader(tile, specialisation, "metal/loops/vector.h",
                                            template_id("moe::VectorLoop", tile.bm, tile.bn));
                       },
                       [](const Tile& tile) { return tile.bn / kRowsPerSimd * 32; }};

bool Problem::is_grouped() const {
  return slots <= int64_t(segment) * std::min(slots_per_token, experts);
}

double Problem::rows_per_expert() const { return is_grouped() ? segment : double(slots) / experts; }

const Architecture& architecture_named(std::string_view name) {
  for (const Architecture* known : {&kCpu, &kSimdgroup, &kNax, &kSm80, &kSm90}) {
    if (known->name == name) return *known;
  }
  throw std::invalid_argument("there is no architecture named '" + std::string(name) + "'");
}

const Architecture& architecture_for_capability(int major) { return major == 9 ? kSm90 : kSm80; }

Plan plan_for(const Architecture& architecture, const Problem& problem) {
  Plan plan{architecture.choose(problem, problem.first)};
  if (problem.down.outputs != 0) {
    Problem second = problem;
    second.transpose = !problem.is_backward;
    plan.down = architecture.choose(second, problem.down);
  }
  plan.sorts = (plan.tile.loop || plan.down.loop) && !problem.is_grouped();
  plan.counts_first = plan.sorts && problem.slots > architecture.most_slots_in_one_sort;
  plan.is_invariant = &architecture == &kCpu && problem.tokens <= kInvariantTokens;
  return plan;
}

Tile adapter_tile(const Tile& tile) {
  // A has so few rows that a GEMV needs all the SIMD groups that it can have.
  if (!tile.loop) return kGemv;
  return tile.loop->for_adapters ? tile.loop->for_adapters(tile) : tile;
}

Tile gemv_for(int64_t outputs, const MatmulShape& shape, bool transpose) {
  // More SIMD groups hide more latency, until the launch fills any GPU without them.
  const int width = transpose ? kRowsPerSimd : kGevmColumns;
  const int64_t groups = outputs * ((shape.weight_rows + width - 1) / width);
  return {.split_k = groups >= 512 ? kMostGemvSimds / 2 : kMostGemvSimds};
}

Tile in_bands(Tile tile, const Problem& problem) {
  tile.band = int(std::clamp(problem.rows_per_expert() / tile.bm, 1.0, 8.0));
  return tile;
}

int staged_bk(const Tile& tile, const Specialisation& specialisation) {
  return std::max(32, tile.bk * 2 / specialisation.x_bytes);
}

Shader gemm_shader(const Tile& tile, const Specialisation& specialisation, const char* file,
                   const std::string& loop) {
  return {{file, "metal/gemm.metal"},
          template_id("gemm", specialisation.matmul, loop),
          tile.loop->threads(tile)};
}

Shader matmul_shader(const Tile& tile, const Specialisation& specialisation) {
  if (tile.loop) return with_formats(tile.loop->shader(tile, specialisation), specialisation);
  const std::string kernel = specialisation.transpose ? "gemv" : "gevm";
  // Left to itself, CUDA's compiler spills registers to fit a third threadgroup.
  return with_formats({.files = {"metal/" + kernel + ".metal"},
                       .entry = template_id(kernel, specialisation.matmul),
                       .most_threads = kMostGemvSimds * 32,
                       .occupancy = 2},
                      specialisation);
}

std::string name_of(const Tile& tile) {
  std::string name = tile.loop ? tile.loop->name : "gemv";
  for (const int size : {tile.bm, tile.bn, tile.bk}) {
    if (size != 0) name += (name.find('-') == name.npos ? "-" : "x") + std::to_string(size);
  }
  if (tile.split_k > 1) name += "-split" + std::to_string(tile.split_k);
  if (tile.band > 1) name += "-band" + std::to_string(tile.band);
  return name;
}

std::string name_of(const Plan& plan) {
  std::string name = name_of(plan.tile);
  if (plan.down != plan.tile) name += ", down " + name_of(plan.down);
  if (plan.tile.loop || plan.down.loop) {
    name += !plan.sorts ? ", no sort" : plan.counts_first ? ", count and sort" : ", sort";
  }
  return plan.is_invariant ? name + ", invariant" : name;
}

}  // namespace moe
