// One task from start to end: chooses the loop for each batch, and finishes its sums.
#pragma once

#include "csrc/cpu/kernel/epilogue.h"
#include "csrc/cpu/kernel/matmul.h"
#include "csrc/cpu/kernel/matmul_int8.h"
#include "csrc/cpu/kernel/matvec.h"

namespace moe::cpu {
namespace {

// Up to here, decoding again for every few rows costs less than filling panels.
constexpr int kMatvecRows = 8;

// Calls body(dot) with the fastest way to multiply that keeps all of x's bits.
template <bool AllowPairs, typename Body>
MOE_INLINE void with_dot([[maybe_unused]] Element x_type, Body body) {
#if MOE_AVX512
  if constexpr (AllowPairs) {
    if (x_type == Element::bfloat16) return body(BFloatDot{});
  }
#endif
  body(FloatDot{});
}

// Calls body(loop) with the batch's rows of x made ready for matrices of this format.
template <typename Body>
MOE_INLINE void with_loop(const Product& product, const Batch& batch, const Format& format,
                          Scratch& scratch, Body body) {
#if MOE_BYTE_DOT
  if (product.int8_activations && product.lines_are_columns && format.code == Code::integer &&
      (format.bits == 4 || (format.bits == 8 && ByteDot::kTakesWholeBytes))) {
    if (batch.rows > kMatvecRows) return body(Int8Matmul<ByteDot>(product, batch, format, scratch));
    if constexpr (ByteDot::kTakesWholeBytes) {
      if (format.bits == 8)
        return body(Matvec<IntegerDecoder<8>, ByteDot>(product, batch, format, scratch));
    }
    return body(Matvec<IntegerDecoder<4>, ByteDot>(product, batch, format, scratch));
  }
#endif
  // Where only panels can use the faster multiplier, they pay sooner.
  const bool only_panels_pair =
      kLanes == 16 && product.x_type == Element::bfloat16 && format.bits > kMostTableBits;
  if (batch.rows > (only_panels_pair ? kMatvecRows / 2 : kMatvecRows) ||
      !product.lines_are_columns) {
    return with_dot<true>(product.x_type,
                          [&]<typename Dot>(Dot) { body(Matmul<Dot>(product, batch, scratch)); });
  }
  with_decoder(format, [&]<typename Decoder>(Decoder) {
    with_dot<(Decoder::kBits <= kMostTableBits)>(product.x_type, [&]<typename Dot>(Dot) {
      body(Matvec<Decoder, Dot>(product, batch, format, scratch));
    });
  });
}

bool same_codes_and_groups(const Format& a, const Format& b) {
  return a.code == b.code && a.bits == b.bits && a.group == b.group;
}

Sums reserve_sums(const Task& task, int rows, Scratch::Use use, Scratch& scratch) {
  // An odd number of cache lines keeps the rows of a tile in different sets of the cache.
  const int stride = round_up(task.columns, kColumnStep) + kCacheLine / sizeof(float);
  return {reserve<float>(scratch, use, int64_t(rows) * stride), stride};
}

void run_batch(const Task& task, const Batch& batch, int next_expert, Sums totals,
               Scratch& scratch) {
  const Product& product = *task.product;
  const int count = task.gate ? 2 : 1;
  // Up, then gate if there is one, then whatever the task reads after this batch.
  const Lines after(product, *task.up, next_expert);
  const Lines lines[3] = {Lines(product, *task.up, batch.expert),
                          task.gate ? Lines(product, *task.gate, batch.expert) : after, after};
  const Sums sums[2] = {
      reserve_sums(task, batch.rows, Scratch::up, scratch),
      task.gate ? reserve_sums(task, batch.rows, Scratch::gate, scratch) : Sums{}};
  for (int done = 0; done < count;) {
    const Format& format = lines[done].format();
    with_loop(product, batch, format, scratch, [&](const auto& loop) {
      for (; done < count && same_codes_and_groups(format, lines[done].format()); ++done) {
        loop.multiply(task, lines[done], lines[done + 1], sums[done], scratch);
      }
    });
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
