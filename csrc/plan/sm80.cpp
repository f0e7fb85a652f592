// NVIDIA GPUs from Ampere on.
#include "csrc/plan/architectures.h"

namespace moe {
namespace {

template <bool Tf32>
Shader shader(const Tile& tile, const Specialisation& s) {
  return gemm_shader(tile, s, "cuda/mma.h",
                     template_id("moe::MmaLoop", s.x, tile.bm, tile.bn, staged_bk(tile, s), Tf32));
}

const Loop kMmaLoop{"mma", shader<false>, four_simds}, kTf32Loop{"tf32", shader<true>, four_simds};

constexpr Tile kShort{&kMmaLoop, 16, 64, 64}, kTall{&kMmaLoop, 64, 128, 64};

Tile choose(const Problem& problem, const MatmulShape& shape) {
  const double rows = problem.rows_per_expert();
  if (rows <= (problem.transpose ? 0.15 : 2) || (problem.is_grouped() && problem.segment == 1)) {
    return gemv_for(shape.outputs, shape, problem.transpose);
  }
  if (problem.transpose && rows < 4) return kVector;
  Tile tile = in_bands(rows <= 16 ? kShort : kTall, problem);
  // On CUDA, MLX takes float32 as TF32 only where the weights are not quantized.
  if (problem.allows_tf32 && problem.is_unquantized) tile.loop = &kTf32Loop;
  return tile;
}

Candidates candidates(const Problem& problem) {
  if (!problem.transpose) return {{kGemv, kShort, kTall}, 3};
  return {{kGemv, kVector, kShort, kTall}, 4};
}

}  // namespace

const Architecture kSm80{"sm80", choose, candidates};

}  // namespace moe
