// Apple GPUs. The defaults follow instruction counts, MLX's own choices and others' timings on
// Macs, never CUDA's. Real routing is skewed, so each tile's loop adapts to the rows that its
// expert has.
#include "csrc/plan/architectures.h"

namespace moe {
namespace {

Shader simdgroup_shader(const Tile& tile, const Specialisation& specialisation) {
  const auto [file, loop] =
      specialisation.transpose
          ? std::pair("metal/loops/simdgroup.h", "moe::SimdgroupLoop")
          : std::pair("metal/loops/simdgroup_untransposed.h", "moe::SimdgroupUntransposedLoop");
  return gemm_shader(tile, specialisation, file, template_id(loop, tile.bm, tile.bn));
}

const Loop kSimdgroupLoop{"simdgroup", simdgroup_shader, four_simds};

const Loop kStagedLoop{"staged",
                       [](const Tile& tile, const Specialisation& specialisation) {
                         return gemm_shader(
                             tile, specialisation, "metal/loops/simdgroup_staged.h",
                             template_id("moe::SimdgroupStagedLoop", tile.bm, tile.bn, tile.bk));
                       },
                       four_simds};

const Loop kNaxLoop{"nax",
                    [](const Tile& tile, const Specialisation& specialisation) {
                      return gemm_shader(tile, specialisation, "metal/loops/nax.h",
                                         template_id("moe::NaxLoop", specialisation.x, tile.bm,
                                                     tile.bn, staged_bk(tile, specialisation)));
                    },
                    four_simds};

constexpr Tile simdgroup(int bm, int bn) { return {&kSimdgroupLoop, bm, bn, 0, 1, 8}; }
constexpr Tile staged(int bm) { return {&kStagedLoop, bm, 64, 32, 1, 8}; }
constexpr Tile nax(int bm, int bk) { return {&kNaxLoop, bm, 64, bk, 1, 32}; }

// MLX moves to matrix instructions here too. Below it, most of their rows would be padding.
constexpr double kLeastMatrixRows = 4;

Tile choose_simdgroup(const Problem& problem, const MatmulShape& shape) {
  // The split follows from one token's work, so that a token's bits do not depend on the others.
  if (problem.tokens <= kInvariantTokens) {
    return gemv_for(shape.outputs / problem.tokens, shape, problem.transpose);
  }
  const double rows = problem.rows_per_expert();
  if (rows <= (problem.transpose ? 0.15 : 2) || (problem.is_grouped() && problem.segment == 1)) {
    return gemv_for(shape.outputs, shape, problem.transpose);
  }
  if (!problem.transpose) return simdgroup(32, 128);
  return rows < kLeastMatrixRows ? kVector : simdgroup(32, 64);
}

bool suits_nax(const Problem& problem) { return !problem.has_float32_x || problem.allows_tf32; }

Tile choose_nax(const Problem& problem, const MatmulShape& shape) {
  const Tile fallback = choose_simdgroup(problem, shape);
  if (!suits_nax(problem) || !fallback.loop || fallback == kVector) return fallback;
  const double rows = problem.rows_per_expert();
  return rows < 48 ? nax(64, 64) : rows < 96 ? nax(96, 64) : nax(128, 128);
}

Candidates with_few_rows(const Problem& problem, std::vector<Tile> defaults,
                         const std::vector<Tile>& others) {
  if (problem.transpose) defaults.insert(defaults.begin(), kVector);
  defaults.insert(defaults.begin(), kGemv);
  const size_t count = defaults.size();
  defaults.insert(defaults.end(), {{.split_k = 4}, {.split_k = 2}, {.split_k = 1}});
  if (problem.transpose) defaults.push_back({&kVectorLoop, 2, 32});
  defaults.insert(defaults.end(), others.begin(), others.end());
  return {defaults, count};
}

Candidates simdgroup_candidates(const Problem& problem) {
  if (!problem.transpose)
    return with_few_rows(problem, {simdgroup(32, 128)}, {simdgroup(16, 256), staged(64)});
  return with_few_rows(
      problem, {simdgroup(32, 64)},
      {simdgroup(8, 128), simdgroup(16, 128), simdgroup(32, 96), staged(32), staged(64)});
}

Candidates nax_candidates(const Problem& problem) {
  if (!suits_nax(problem)) return simdgroup_candidates(problem);
  return with_few_rows(problem, {nax(64, 64), nax(96, 64), nax(128, 128)},
                       {nax(32, 64), nax(64, 128), nax(128, 64)});
}

}  // namespace

const Architecture kSimdgroup{"simdgroup", choose_simdgroup, simdgroup_candidates};
const Architecture kNax{"nax", choose_nax, nax_candidates};

}  // namespace moe
