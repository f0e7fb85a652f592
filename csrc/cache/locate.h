// Finds where a lazy array's bytes lie, by following its graph back to the files that it would
// load. So whatever a loader renames, stacks, splits or joins needs no code here.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "csrc/cache/file.h"
#include "mlx/array.h"

namespace moe::cache {

namespace mx = mlx::core;

// By the name that MLX opened each under.
using Files = std::map<std::string, std::unique_ptr<File>>;

// For each index of the first axis. Empty if the array is computed, or its rows are not stored
// whole.
std::optional<std::vector<std::vector<Extent>>> locate(const mx::array& array, Files& files);

}  // namespace moe::cache
