// Whether a kernel can read an evaluated array where it lies, and the copy for when it cannot.
#pragma once

#include "mlx/array.h"
#include "mlx/stream.h"

namespace moe {

namespace mx = mlx::core;

enum class Alignment { element = 1, vector = 16 };

// MLX's CUDA back end keeps allocations up to this size in the host's memory. One token's two ids
// fit there, and every warp of a matmul would then fetch them over the bus.
constexpr size_t kMostPooledBytes = 8;

// Whether the array is in row-major order, at an aligned address in the stream's memory.
bool is_dense(const mx::array& array, Alignment alignment, const mx::Stream& stream);

// Queues a dense copy of an array that is not. Only a primitive that is being evaluated may ask.
mx::array dense_copy(const mx::array& array, const mx::Stream& stream);

}  // namespace moe
