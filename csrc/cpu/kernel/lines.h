// Finds a matrix's lines, and hands out blocks of them that the loops can read without edge cases.
#pragma once

#include "csrc/cpu/kernel/elements.h"
#include "csrc/cpu/task.h"

namespace moe::cpu {
namespace {

// How far past its last code a loop may read.
constexpr int kOverread = 2 * kVectorBytes;

template <typename Type>
MOE_INLINE Type* reserve(Scratch& scratch, Scratch::Use use, int64_t count) {
  return static_cast<Type*>(scratch.reserve(use, count * sizeof(Type)));
}

// Codes as they are stored, and their scales and biases as float32 [lines, groups]. What lies past
// the real lines and codes is readable but arbitrary, and must not reach a result.
struct Block {
  const uint8_t* codes;
  int64_t line_bytes;
  const float* scales;
  const float* biases;
  int groups;
  int group_shift;
};

// What a task will read after the start of a block. The processor's own prefetcher stops at every
// page, and reaches only two thirds of the memory's bandwidth.
struct Lookahead {
  static constexpr int kDistance = 6144;  // Bytes that pass while one is fetched, with a margin.

  uintptr_t start, end, next;  // The codes run from start to end, and go on at next.
  uintptr_t scales, biases;    // Of the following block.
  int64_t scale_line_bytes;

  uintptr_t codes(int64_t distance) const {
    return start + distance < end ? start + distance : next + (start + distance - end);
  }

  // Finding a page takes several trips to memory, so one byte of it is asked for much earlier.
  MOE_INLINE void prefetch_pages(int64_t offset, int64_t bytes) const {
    constexpr uintptr_t kPage = 4096;
    for (int64_t at = 0; at < bytes; at += kPage) {
      prefetch<Cache::second>(codes(offset + at + 8 * kPage) & -kPage);
    }
  }

  MOE_INLINE void prefetch_scales(int line) const {
    for (int64_t at = 0; at < scale_line_bytes; at += kCacheLine) {
      prefetch<Cache::first>(scales + line * scale_line_bytes + at);
      prefetch<Cache::first>(biases + line * scale_line_bytes + at);
    }
  }
};

// One expert's matrix.
class Lines {
 public:
  Lines(const Product& product, const Projection& projection, int expert)
      : matrix_(projection.matrix), params_(projection.params), expert_(expert) {
    const ProductParams& p = product.params;
    count_ = product.lines_are_columns ? p.columns : p.inner;
    length_ = product.lines_are_columns ? p.inner : p.columns;
    line_bytes_ = int64_t(length_) * format().bits / 8;
    total_bytes_ = int64_t(product.slots.p.experts) * count_ * line_bytes_;
    group_shift_ = __builtin_ctz(format().group);
  }

  const Format& format() const { return matrix_.format; }

  uintptr_t address(int line) const { return uintptr_t(matrix_.codes) + offset(line); }

  // Codes [start, start + length) of `padded` lines, of which `lines` are real. They are copied
  // only at the buffer's end.
  Block in_place(int first, int lines, int padded, int start, int length, Scratch& scratch) const {
    Block block = with_scales(first, lines, padded, start, length, scratch);
    const int64_t readable = padded * line_bytes_ + kOverread, real = lines * line_bytes_;
    block.line_bytes = line_bytes_;
    block.codes = matrix_.codes + offset(first);
    if (offset(first) + readable > total_bytes_) {
      uint8_t* copy = reserve<uint8_t>(scratch, Scratch::codes, readable);
      if (real > 0) std::memcpy(copy, block.codes, real);
      std::memset(copy + real, 0, readable - real);
      block.codes = copy;
    }
    block.codes += int64_t(start) * format().bits / 8;
    return block;
  }

  // The same, always copied together, since many lines a power of two apart would evict each other
  // from the cache.
  Block copied(int first, int lines, int start, int length, Scratch& scratch) const {
    Block block = with_scales(first, lines, lines, start, length, scratch);
    const int64_t bytes = length * format().bits / 8, skipped = int64_t(start) * format().bits / 8;
    block.line_bytes = round_up(bytes, kCacheLine) | kCacheLine;
    uint8_t* copy = reserve<uint8_t>(scratch, Scratch::codes, lines * block.line_bytes + kOverread);
    constexpr int kLinesAhead = 8;
    for (int line = 0; line < lines; ++line) {
      const uintptr_t later = address(first + line + kLinesAhead) + skipped;
      for (int at = 0; at < bytes; at += kCacheLine) prefetch<Cache::first>(later + at);
      copy_bytes(copy + line * block.line_bytes, matrix_.codes + offset(first + line) + skipped,
                 bytes);
    }
    block.codes = copy;
    return block;
  }

  void aim_at_scales(int line, Lookahead& ahead) const {
    if (params_.group_stride != 1 || params_.lines_per_scale != 1) return;
    const int64_t size = size_of(format().scale), start = scale_index(line, 0) * size;
    ahead.scales = uintptr_t(matrix_.scales) + start;
    ahead.biases =
        format().code == Code::integer ? uintptr_t(matrix_.biases) + start : ahead.scales;
    ahead.scale_line_bytes = size * params_.line_stride;
  }

 private:
  int64_t offset(int line) const { return (int64_t(expert_) * count_ + line) * line_bytes_; }

  int64_t scale_index(int line, int group) const {
    return int64_t(expert_) * params_.expert_stride +
           int64_t(line / params_.lines_per_scale) * params_.line_stride +
           int64_t(group) * params_.group_stride;
  }

  Block with_scales(int first, int lines, int padded, int start, int length,
                    Scratch& scratch) const {
    const int first_group = start >> group_shift_;
    const int groups = ((start + length - 1) >> group_shift_) + 1 - first_group;
    const auto widened = [&](const void* array, Scratch::Use use) {
      const int64_t real = int64_t(lines) * groups, room = int64_t(padded) * groups + kLanes;
      float* values = reserve<float>(scratch, use, room);
      widen_scales(values, array, first, lines, first_group, groups);
      store(values + real, Floats{});
      if (padded > lines) std::memset(values + real, 0, (room - real) * sizeof(float));
      return values;
    };
    const float* scales = widened(matrix_.scales, Scratch::scales);
    const bool has_biases = format().code == Code::integer;
    const float* biases = has_biases ? widened(matrix_.biases, Scratch::biases) : scales;
    return {nullptr, 0, scales, biases, groups, group_shift_};
  }

  void widen_scales(float* target, const void* array, int first, int lines, int first_group,
                    int groups) const {
    const Element type = format().scale;
    const bool adjacent = params_.group_stride == 1;
    if (adjacent && params_.lines_per_scale == 1 && params_.line_stride == groups) {
      return widen(target, array, type, scale_index(first, first_group), int64_t(lines) * groups);
    }
    for (int line = first; line < first + lines; ++line, target += groups) {
      const int64_t index = scale_index(line, first_group);
      if (adjacent) {
        prefetch<Cache::second>(uintptr_t(array) +
                                scale_index(line + lines, first_group) * size_of(type));
        widen(target, array, type, index, groups);
        continue;
      }
      for (int64_t group = 0; group < groups; ++group) {
        target[group] = widen_one(array, type, index + group * params_.group_stride);
      }
    }
  }

  const Matrix& matrix_;
  const MatrixParams& params_;
  int expert_, count_, length_, group_shift_;
  int64_t line_bytes_, total_bytes_;
};

// The index in x at which a row of the batch starts. Rows are scattered, so this also sends for
// the start of a later one.
MOE_INLINE int64_t start_of_row(const Product& product, const Batch& batch, int row) {
  constexpr int kRowsAhead = 2, kMostBytes = 4096;
  const int64_t inner = product.params.inner;
  if (row + kRowsAhead < batch.rows) {
    const int64_t later = product.slots.x_row(batch.slots[row + kRowsAhead]) * inner;
    const uintptr_t address = uintptr_t(element_at(product.x, product.x_type, later));
    const int bytes = lesser(inner * size_of(product.x_type), kMostBytes);
    for (int at = 0; at < bytes; at += kCacheLine) prefetch<Cache::first>(address + at);
  }
  return product.slots.x_row(batch.slots[row]) * inner;
}

// Float32 [rows, the task's columns], with rows padded to whole panels.
struct Sums {
  float* values;
  int stride;

  float* at(int row, int column) const { return values + int64_t(row) * stride + column; }
  Sums from(int row, int column) const { return {at(row, column), stride}; }
};

// Calls body(block, column, lookahead) for the task's columns, `Width` lines at a time. `next` is
// the matrix that the task reads afterwards.
template <int Width, typename Body>
MOE_INLINE void for_each_block(const Task& task, const Lines& lines, const Lines& next,
                               Scratch& scratch, Body body) {
  for (int column = 0; column < task.columns; column += Width) {
    const int line = task.first_column + column, left = task.columns - column;
    Lookahead ahead{};
    ahead.start = lines.address(line);
    ahead.end = lines.address(line + left);
    ahead.next = next.address(task.first_column);
    (left > Width ? lines : next)
        .aim_at_scales(left > Width ? line + Width : task.first_column, ahead);
    body(lines.in_place(line, lesser(left, Width), Width, 0, task.product->params.inner, scratch),
         column, ahead);
  }
}

}  // namespace
}  // namespace moe::cpu
