// What the architectures' files share.
#pragma once

#include "csrc/plan/plan.h"

namespace moe {

extern const Architecture kSimdgroup, kNax, kSm80, kSm90;

// The GEMV's loop for a few rows, which suits every GPU.
extern const Loop kVectorLoop;
inline constexpr Tile kVector{&kVectorLoop, 4, 32};
inline constexpr Tile kGemv{.split_k = 8};

// The GEMV for a launch with so many outputs.
Tile gemv_for(int64_t outputs, const MatmulShape& shape, bool transpose);

// The GEMM kernel around the loop that `file` defines.
Shader gemm_shader(const Tile& tile, const Specialisation& specialisation, const char* file,
                   const std::string& loop);

// A step holds as many bytes of float32 as it would of a 16-bit type.
int staged_bk(const Tile& tile, const Specialisation& specialisation);

inline int four_simds(const Tile&) { return 128; }

// The tile, with as long a band as an average expert fills, up to eight.
Tile in_bands(Tile tile, const Problem& problem);

}  // namespace moe
