// Finds a matrix's weight rows, and hands out blocks of them that the loops can read without edge
// cases.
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

// Codes as they are stored, and their scales and biases as float32 [weight rows, groups]. What lies
// past the real weight rows and codes is readable but arbitrary, and must not reach a result.
struct Block {
  const uint8_t* codes;
  int64_t row_bytes;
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
  int64_t scale_row_bytes;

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

  MOE_INLINE void prefetch_scales(int w_row) const {
    for (int64_t at = 0; at < scale_row_bytes; at += kCacheLine) {
      prefetch<Cache::first>(scales + w_row * scale_row_bytes + at);
      prefetch<Cache::first>(biases + w_row * scale_row_bytes + at);
    }
  }
};

// One expert's matrix.
class WeightRows {
 public:
  WeightRows(const Matmul& matmul, const Projection& projection, int expert)
      : matrix_(projection.matrix), params_(projection.params), expert_(expert) {
    const MatmulParams& p = matmul.params;
    count_ = matmul.transpose ? p.N : p.K;
    length_ = matmul.transpose ? p.K : p.N;
    own_bytes_ = int64_t(length_) * format().bits / 8;
    row_bytes_ = own_bytes_ * params_.row_step;
    expert_bytes_ = own_bytes_ * params_.expert_rows;
    total_bytes_ = (matmul.slots.p.experts - 1) * expert_bytes_ + span(count_);
    group_shift_ = __builtin_ctz(format().group);
  }

  const Format& format() const { return matrix_.format; }

  uintptr_t address(int w_row) const { return uintptr_t(matrix_.codes) + offset(w_row); }

  // Codes [start, start + length) of `padded` weight rows, of which `w_rows` are real. They
  // are copied only at the buffer's end.
  Block in_place(int first, int w_rows, int padded, int start, int length, Scratch& scratch) const {
    Block block = with_scales(first, w_rows, padded, start, length, scratch);
    const int64_t readable = padded * row_bytes_ + kOverread, real = span(w_rows);
    block.row_bytes = row_bytes_;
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

  // The same, always copied together, since many weight rows a power of two apart would evict each
  // other from the cache.
  Block copied(int first, int w_rows, int start, int length, Scratch& scratch) const {
    Block block = with_scales(first, w_rows, w_rows, start, length, scratch);
    const int64_t bytes = length * format().bits / 8, skipped = int64_t(start) * format().bits / 8;
    block.row_bytes = round_up(bytes, kCacheLine) | kCacheLine;
    uint8_t* copy = reserve<uint8_t>(scratch, Scratch::codes, w_rows * block.row_bytes + kOverread);
    constexpr int kRowsAhead = 8;
    for (int w_row = 0; w_row < w_rows; ++w_row) {
      const uintptr_t later = address(first + w_row + kRowsAhead) + skipped;
      for (int at = 0; at < bytes; at += kCacheLine) prefetch<Cache::first>(later + at);
      copy_bytes(copy + w_row * block.row_bytes, matrix_.codes + offset(first + w_row) + skipped,
                 bytes);
    }
    block.codes = copy;
    return block;
  }

  // Sends for codes [start, start + length) of some weight rows, and for their scales.
  MOE_INLINE void prefetch_rows(int first, int end, int start, int length) const {
    const auto send_for = [](uintptr_t from, int64_t bytes) MOE_LAMBDA {
      for (uintptr_t at = from & -kCacheLine; at < from + bytes; at += kCacheLine) {
        prefetch<Cache::second>(at);
      }
    };
    const int64_t bits = format().bits, size = size_of(format().scale);
    const bool has_own_scales = matrix_.scales && params_.rows_per_scale == 1;
    for (int w_row = first; w_row < end; ++w_row) {
      send_for(address(w_row) + start * bits / 8, length * bits / 8);
      if (!has_own_scales) continue;
      const int64_t at = scale_index(w_row, start >> group_shift_);
      const int64_t bytes = ((length >> group_shift_) + 1) * size;
      send_for(uintptr_t(matrix_.scales) + at * size, bytes);
      if (format().has_biases) send_for(uintptr_t(matrix_.biases) + at * size, bytes);
    }
  }

  void aim_at_scales(int w_row, Lookahead& ahead) const {
    if (params_.group_stride != 1 || params_.rows_per_scale != 1) return;
    const int64_t size = size_of(format().scale), start = scale_index(w_row, 0) * size;
    ahead.scales = uintptr_t(matrix_.scales) + start;
    ahead.biases = format().has_biases ? uintptr_t(matrix_.biases) + start : ahead.scales;
    ahead.scale_row_bytes = size * params_.row_stride;
  }

 private:
  int64_t offset(int w_row) const { return expert_ * expert_bytes_ + w_row * row_bytes_; }
  int64_t span(int w_rows) const { return (w_rows - 1) * row_bytes_ + own_bytes_; }

  int64_t scale_index(int w_row, int group) const {
    return int64_t(expert_) * params_.expert_stride +
           int64_t(w_row / params_.rows_per_scale) * params_.row_stride +
           int64_t(group) * params_.group_stride;
  }

  Block with_scales(int first, int w_rows, int padded, int start, int length,
                    Scratch& scratch) const {
    const int first_group = start >> group_shift_;
    const int groups = ((start + length - 1) >> group_shift_) + 1 - first_group;
    const auto widened = [&](const void* array, Scratch::Use use) {
      const int64_t real = int64_t(w_rows) * groups, room = int64_t(padded) * groups + kLanes;
      float* values = reserve<float>(scratch, use, room);
      widen_scales(values, array, first, w_rows, first_group, groups);
      store(values + real, Floats{});
      if (padded > w_rows) std::memset(values + real, 0, (room - real) * sizeof(float));
      return values;
    };
    const float* scales = widened(matrix_.scales, Scratch::scales);
    const float* biases = format().has_biases ? widened(matrix_.biases, Scratch::biases) : scales;
    return {nullptr, 0, scales, biases, groups, group_shift_};
  }

  void widen_scales(float* target, const void* array, int first, int w_rows, int first_group,
                    int groups) const {
    const Element type = format().scale;
    if (type == Element::none) return void(std::memset(target, 0, sizeof(float) * w_rows * groups));
    const bool adjacent = params_.group_stride == 1;
    if (adjacent && params_.rows_per_scale == 1 && params_.row_stride == groups) {
      return widen(target, array, type, scale_index(first, first_group), int64_t(w_rows) * groups);
    }
    for (int w_row = first; w_row < first + w_rows; ++w_row, target += groups) {
      const int64_t index = scale_index(w_row, first_group);
      if (adjacent) {
        prefetch<Cache::second>(uintptr_t(array) +
                                scale_index(w_row + w_rows, first_group) * size_of(type));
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
  int64_t own_bytes_;  // Of one row, where `row_bytes_` is from one to the next.
  int64_t row_bytes_, expert_bytes_, total_bytes_;
};

// The index in x at which a row of the batch starts. Rows are scattered, so this also sends for
// the start of a later one.
MOE_INLINE int64_t start_of_row(const Matmul& matmul, const Batch& batch, int row) {
  constexpr int kRowsAhead = 2, kMostBytes = 4096;
  const int64_t K = matmul.params.K;
  if (row + kRowsAhead < batch.rows) {
    const int64_t later = matmul.slots.x_row(batch.slots[row + kRowsAhead]) * K;
    const uintptr_t address = uintptr_t(element_at(matmul.x, matmul.x_type, later));
    const int bytes = lesser(K * size_of(matmul.x_type), kMostBytes);
    for (int at = 0; at < bytes; at += kCacheLine) prefetch<Cache::first>(address + at);
  }
  return matmul.slots.x_row(batch.slots[row]) * K;
}

// Float32 [rows, the task's columns], with rows padded to whole panels.
struct Sums {
  float* values;
  int stride;

  float* at(int row, int column) const { return values + int64_t(row) * stride + column; }
  Sums from(int row, int column) const { return {at(row, column), stride}; }
};

// Calls body(block, column, lookahead) for the task's columns, `Width` weight rows at a time.
// `next` is the matrix that the task reads afterwards.
template <int Width, typename Body>
MOE_INLINE void for_each_block(const Task& task, const WeightRows& w_rows, const WeightRows& next,
                               Scratch& scratch, Body body) {
  for (int column = 0; column < task.columns; column += Width) {
    const int w_row = task.first_column + column, left = task.columns - column;
    Lookahead ahead{};
    ahead.start = w_rows.address(w_row);
    ahead.end = w_rows.address(w_row + left);
    ahead.next = next.address(task.first_column);
    (left > Width ? w_rows : next)
        .aim_at_scales(left > Width ? w_row + Width : task.first_column, ahead);
    body(w_rows.in_place(w_row, lesser(left, Width), Width, 0, task.matmul->params.K, scratch),
         column, ahead);
  }
}

}  // namespace
}  // namespace moe::cpu
