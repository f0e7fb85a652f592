// NVIDIA GPUs from Ampere on.
#include "csrc/plan/architectures.h"

namespace moe {
namespace {

const Loop kMmaLoop{"mma",
                    [](const Tile& tile, const Specialisation& specialisation) {
                      return gemm_shader(tile, specialisation, "cuda/mma.h",
                                         template_id("moe::MmaLoop", specialisation.x, tile.bm,
                                                     tile.bn, staged_bk(tile, specialisation)));
                    },
                    four_simds};

constexpr Tile kShort{&kMmaLoop, 16, 64, 64}, kTall{&kMmaLoop, 64, 128, 64};

Tile choose(const Problem& problem, const MatmulShape& shape) {
  const double rows = problem.rows_per_expert();
  if (rows <= (problem.transpose ? 0.15 : 2) || (problem.is_grouped() && problem.segment == 1)) {
    return gemv_for(shape.outputs, shape, problem.transpose);
  }
  return problem.transpose && rows < 4 ? kVector : in_bands(rows <= 16 ? kShort : kTall, problem);
}

Candidates candidates(const Problem& problem) {
  if (!problem.transpose) return {{kGemv, kShort, kTall}, 3};
  return {{kGemv, kVector, kShort, kTall}, 4};
}

}  // namespace

const Architecture kSm80{"sm80", choose, candidates};

}  // namespace moe
