// Groups the slots by expert and divides the work into tasks. No sum is split between tasks, so the
// result does not depend on the number of threads.
#include "csrc/cpu/matmul.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "csrc/cpu/parallel.h"
#include "csrc/cpu/task.h"

namespace moe::cpu {
namespace {

// These bound a thread's scratch, and keep most of it in the second-level cache.
constexpr int kMaxTaskColumns = 1024;
constexpr int kMaxSummedOutputs = 2048;
constexpr int kMaxSummedElements = 1 << 18;
constexpr int kMaxBatchElements = 1 << 19;
constexpr int kFewestBatchRows = 48, kMostBatchRows = 192;

constexpr int kTasksPerThread = 4;
// Multiply-adds below which handing a task to another thread costs more than it saves.
constexpr int64_t kMinTaskWork = 1 << 16;

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

struct Grouping {
  std::vector<int> kept;  // By expert, then by slot.
  std::vector<int> dropped;
  std::vector<Batch> batches;
};

// A comparison sort costs nothing per expert, and little beside the matmul itself. It goes by the
// id before any expert map, so that the order of a token's sum does not depend on where experts
// lie.
Grouping group_by_expert(const Matmul& matmul, int first_slot, int end_slot) {
  Grouping grouping;
  std::vector<std::pair<int, int>> order;
  order.reserve(end_slot - first_slot);
  Slots unmapped = matmul.slots;
  if (unmapped.p.map_size >= 0) unmapped.p.experts = std::exchange(unmapped.p.map_size, -1);
  for (int slot = first_slot; slot < end_slot; ++slot) {
    const int expert = matmul.slots.expert(slot);
    if (expert < 0) {
      grouping.dropped.push_back(slot);
    } else {
      order.emplace_back(matmul.slots.p.map_size < 0 ? expert : unmapped.expert(slot), slot);
    }
  }
  if (!std::is_sorted(order.begin(), order.end())) std::sort(order.begin(), order.end());
  grouping.kept.reserve(order.size());
  for (const auto& [id, slot] : order) grouping.kept.push_back(slot);

  const int max_rows = std::clamp(kMaxBatchElements / std::max(matmul.params.K, 1),
                                  kFewestBatchRows, kMostBatchRows);
  for (size_t at = 0, end = 0; at < order.size();) {
    const int expert = matmul.slots.expert(order[at].second);
    while (end < order.size() && order[end].first == order[at].first) ++end;
    const int rows = int(divide_up(end - at, divide_up(end - at, max_rows)));
    grouping.batches.push_back({expert, rows, &grouping.kept[at]});
    at += rows;
  }
  return grouping;
}

// Wide tasks prepare each row of x fewer times, and narrow ones share out more evenly.
int columns_per_task(const MatmulParams& params, int64_t rows, int64_t row_sets, int widest) {
  const int64_t worthwhile = rows * params.K / 16 * params.N / (kMinTaskWork / 16);
  const int64_t tasks = std::clamp<int64_t>(worthwhile, 1, thread_count() * kTasksPerThread);
  const int64_t ranges = std::max(divide_up(tasks, row_sets), divide_up(params.N, widest));
  return int(divide_up(params.N, ranges * kColumnStep)) * kColumnStep;
}

// Runs `whole` as column ranges of `row_sets` equal shares of its batches.
void run_tasks(Kernel* kernel, const Task& whole, int row_sets, int width) {
  const int64_t ranges = divide_up(whole.columns, width);
  parallel_for(row_sets * ranges, [&](int64_t index) {
    Task task = whole;
    task.batch_count = whole.batch_count / row_sets;
    task.batches += index / ranges * task.batch_count;
    task.first_column = int(index % ranges) * width;
    task.columns = std::min(width, whole.columns - task.first_column);
    thread_local Scratch scratch;
    kernel(task, scratch);
    scratch.trim();
  });
}

void run_unsummed(Kernel* kernel, Task whole) {
  const Matmul& matmul = *whole.matmul;
  const Grouping grouping = group_by_expert(matmul, 0, matmul.slots.p.count);
  const size_t row_bytes = size_t(whole.columns) * (whole.keeps_both ? 2 : 1) *
                           (matmul.out_type == Element::float32 ? 4 : 2);
  for (const int slot : grouping.dropped) {
    std::memset(static_cast<char*>(matmul.out) + slot * row_bytes, 0, row_bytes);
  }
  if (grouping.batches.empty()) return;
  whole.batches = grouping.batches.data();
  whole.batch_count = int(grouping.batches.size());
  run_tasks(
      kernel, whole, whole.batch_count,
      columns_per_task(matmul.params, grouping.kept.size(), whole.batch_count, kMaxTaskColumns));
}

// One task takes its columns through every expert, so no slot's row is ever stored whole.
void run_summed(Kernel* kernel, Task whole) {
  const Matmul& matmul = *whole.matmul;
  const int top_k = matmul.params.slots_per_output;
  const int outputs = matmul.slots.p.count / top_k;
  for (; whole.first_output < outputs; whole.first_output += whole.outputs) {
    whole.outputs = summed_span(outputs - whole.first_output);
    const Grouping grouping = group_by_expert(matmul, whole.first_output * top_k,
                                              (whole.first_output + whole.outputs) * top_k);
    whole.batches = grouping.batches.data();
    whole.batch_count = int(grouping.batches.size());
    const int widest = std::min(kMaxTaskColumns, kMaxSummedElements / whole.outputs);
    run_tasks(kernel, whole, 1, columns_per_task(matmul.params, grouping.kept.size(), 1, widest));
  }
}

}  // namespace

int summed_span(int outputs_left) {
  return int(divide_up(outputs_left, divide_up(outputs_left, kMaxSummedOutputs)));
}

void run(const Matmul& matmul, int instruction_set) {
  Kernel* kernel = kernel_for(instruction_set);
  if (matmul.slots.p.count == 0 || matmul.params.N == 0) return;
  const Projection up{matmul.up, matmul.params.up};
  const Projection gate{matmul.gate.value_or(Matrix{}), matmul.params.gate};
  Task whole{};
  whole.matmul = &matmul;
  whole.up = &up;
  whole.gate = matmul.gate ? &gate : nullptr;
  whole.columns = matmul.params.N;
  whole.keeps_both = matmul.gate && matmul.activation == Activation::identity;
  if (matmul.params.slots_per_output > 1) {
    run_summed(kernel, whole);
  } else {
    run_unsummed(kernel, whole);
  }
}

}  // namespace moe::cpu
