// One task from start to end: multiplies each batch, and finishes its sums.
#pragma once

#include "csrc/cpu/kernel/choose_loop.h"
#include "csrc/cpu/kernel/epilogue.h"

namespace moe::cpu {
namespace {

bool same_codes_and_groups(const Format& a, const Format& b) {
  return a.codes == b.codes && a.bits == b.bits && a.group == b.group;
}

Sums reserve_sums(const Task& task, int rows, Scratch::Use use, Scratch& scratch) {
  // An odd number of cache lines keeps the rows of a tile in different sets of the cache.
  const int stride = round_up(task.columns, kColumnStep) + kCacheLine / sizeof(float);
  return {reserve<float>(scratch, use, int64_t(rows) * stride), stride};
}

void run_batch(const Task& task, const Batch& batch, int next_expert, Sums totals,
               Scratch& scratch) {
  const Matmul& matmul = *task.matmul;
  const int count = task.gate ? 2 : 1;
  // Up, then gate if there is one, then whatever the task reads after this batch.
  const WeightRows after(matmul, *task.up, next_expert);
  const WeightRows w_rows[3] = {WeightRows(matmul, *task.up, batch.expert),
                                task.gate ? WeightRows(matmul, *task.gate, batch.expert) : after,
                                after};
  const Sums sums[2] = {
      reserve_sums(task, batch.rows, Scratch::up, scratch),
      task.gate ? reserve_sums(task, batch.rows, Scratch::gate, scratch) : Sums{}};
  for (int done = 0; done < count;) {
    const Format& format = w_rows[done].format();
    const auto multiply = [&](const auto& loop) {
      for (; done < count && same_codes_and_groups(format, w_rows[done].format()); ++done) {
        loop.multiply(task, w_rows[done], w_rows[done + 1], sums[done], scratch);
      }
    };
    if (LoopChooser<decltype(multiply)>{matmul, batch, format, scratch, multiply}.run()) continue;
    for (int row = 0; row < batch.rows; ++row) {
      run_batch(task, {batch.expert, 1, batch.slots + row}, next_expert, totals, scratch);
    }
    return;
  }
  finish_batch(task, batch, sums[1], sums[0], totals, scratch);
}

void run_task(const Task& task, Scratch& scratch) {
  Sums totals{};
  if (task.outputs > 0) {
    totals = reserve_sums(task, task.outputs, Scratch::totals, scratch);
    std::memset(totals.values, 0, sizeof(float) * task.outputs * totals.stride);
  }
  for (int i = 0; i < task.batch_count; ++i) {
    const Batch& next = task.batches[lesser(i + 1, task.batch_count - 1)];
    run_batch(task, task.batches[i], next.expert, totals, scratch);
  }
  for (int i = 0; i < task.outputs; ++i) write_row(task, task.first_output + i, totals.at(i, 0));
}

}  // namespace
}  // namespace moe::cpu
