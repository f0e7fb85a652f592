// Divides a cast into regions of whole blocks.
#include "csrc/cpu/cast.h"

#include <algorithm>

#include "csrc/cpu/parallel.h"

namespace moe::cpu {
namespace {

// A region's rows of floats stay in the first cache, and its blocks in the second.
constexpr int kRegionColumns = 2048;
constexpr int kRegionElements = 1 << 16;

template <typename Job>
void run_regions(void (*kernel)(const Job&, Region, Scratch&), const Job& job, int64_t row_step) {
  const int64_t rows = job.params.rows, columns = job.params.columns;
  const auto whole_steps = [](int64_t most, int64_t step) {
    return std::max(step, most / step * step);
  };
  const int64_t width = std::min(columns, whole_steps(kRegionColumns, job.params.block_columns));
  const int64_t height = whole_steps(kRegionElements / width, row_step);
  const int64_t across = (columns + width - 1) / width;
  parallel_for((rows + height - 1) / height * across, [&](int64_t index) {
    const int64_t top = index / across * height, left = index % across * width;
    thread_local Scratch scratch;
    kernel(job,
           {int(top), int(std::min(rows, top + height)), int(left),
            int(std::min(columns, left + width))},
           scratch);
    scratch.trim();
  });
}

}  // namespace

void run(const Cast& cast, int instruction_set) {
  run_regions(casts_for(instruction_set).cast, cast, cast.params.part_rows);
}

void run(const CastBack& cast, int instruction_set) {
  run_regions(casts_for(instruction_set).cast_back, cast, 1);
}

}  // namespace moe::cpu
