// These wait on memory, so the instructions that every processor has are enough.
#include <algorithm>
#include <cstring>

#include "csrc/cpu/kernel/elements.h"
#include "csrc/cpu/routing.h"
#include "csrc/cpu/routing_ranges.h"

namespace moe::cpu {
namespace {

// Columns at a time, so that the sums stay in the first cache.
constexpr int kSpan = 2048;

// sums += weight * rows[first, first + count)
void add_row(float* __restrict sums, const RoutedRows& in, int64_t first, int count, float weight) {
  if (in.type == Element::bfloat16) {
    const uint16_t* __restrict row = static_cast<const uint16_t*>(in.rows) + first;
    for (int i = 0; i < count; i++) sums[i] += weight * float_from_bits(uint32_t(row[i]) << 16);
    return;
  }
  float values[kSpan];
  widen(values, in.rows, in.type, first, count);
  for (int i = 0; i < count; i++) sums[i] += weight * values[i];
}

}  // namespace

void permute(const PermuteParams& p, const uint8_t* x, const uint32_t* table, uint8_t* out) {
  for_ranges(p.rows, p.row_bytes, [&](int first, int last) {
    for (int row = first; row < last; row++) {
      uint8_t* to = out + int64_t(row) * p.row_bytes;
      const int source = checked_id(table, 1, row, p.sources);
      if (source < 0) {
        std::memset(to, 0, p.row_bytes);
      } else {
        std::memcpy(to, x + int64_t(source) * p.row_bytes, p.row_bytes);
      }
    }
  });
}

void unpermute(const UnpermuteParams& p, const RoutedRows& in, const uint32_t* expert_map,
               void* out, Element out_type) {
  for_ranges(p.tokens, 2 * int64_t(p.columns) * p.slots_per_token, [&](int first, int last) {
    float sums[kSpan];
    for (int token = first; token < last; token++) {
      for (int column = 0; column < p.columns; column += kSpan) {
        const int count = std::min(kSpan, p.columns - column);
        std::fill_n(sums, round_up(count, kLanes), 0.0f);
        for (int j = 0; j < p.slots_per_token; j++) {
          const int slot = token * p.slots_per_token + j;
          const int row = row_of_slot(in.table, expert_map, slot, p);
          if (row < 0) continue;
          add_row(sums, in, int64_t(row) * p.columns + column, count,
                  routing_weight(in.weights, p.weight_type, slot));
        }
        narrow(out, out_type, int64_t(token) * p.columns + column, sums, count);
      }
    }
  });
}

void unpermute_gradient(const UnpermuteParams& p, const RoutedRows& in, const void* cotangent,
                        void* for_rows, float* for_weights) {
  const int64_t row_bytes = int64_t(p.columns) * size_of(in.type);
  for_ranges(p.rows, 3 * row_bytes, [&](int first, int last) {
    float given[kSpan], own[kSpan];
    for (int row = first; row < last; row++) {
      const int slot = checked_id(in.table, 1, row, p.tokens * p.slots_per_token);
      for_weights[row] = 0.0f;
      if (slot < 0) {
        std::memset(static_cast<char*>(for_rows) + row * row_bytes, 0, row_bytes);
        continue;
      }
      const float weight = routing_weight(in.weights, p.weight_type, slot);
      Floats dots{};
      for (int column = 0; column < p.columns; column += kSpan) {
        const int count = std::min(kSpan, p.columns - column);
        widen(given, cotangent, in.type, int64_t(slot / p.slots_per_token) * p.columns + column,
              count);
        widen(own, in.rows, in.type, int64_t(row) * p.columns + column, count);
        for (int i = 0; i < count; i += kLanes) {
          dots += load<Floats>(given + i) * load<Floats>(own + i);
          store(given + i, weight * load<Floats>(given + i));
        }
        narrow(for_rows, in.type, int64_t(row) * p.columns + column, given, count);
      }
      for (int lane = 0; lane < kLanes; lane++) for_weights[row] += dots[lane];
    }
  });
}

}  // namespace moe::cpu
