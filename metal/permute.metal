// Copies rows of any type through a table, and writes zeros where the table names no row.
#include "metal/common.h"
#include "portable/routing_params.h"

namespace moe {

// `Word` is the widest type that divides a row.
template <typename Word>
[[kernel]] void permute(const device Word* x [[buffer(0)]], const device uint* table [[buffer(1)]],
                        device Word* out [[buffer(2)]],
                        const constant PermuteParams& params [[buffer(3)]],
                        uint3 group [[threadgroup_position_in_grid]],
                        uint simd [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  const PermuteParams p = params;
  const int width = p.row_bytes / int(sizeof(Word));
  // A thread copies the same word of several rows, so that it divides only once.
  const long position = flat_position(group) * kRowThreads + long(simd * kSimdSize + lane);
  const Quotient in_span = divided(position, p.span);
  const Quotient place = divided(in_span.whole, ceil_div(p.rows, kWordsPerThread));
  const long column = place.whole * p.span + in_span.rest;
  if (column >= width) return;
  const int first = place.rest * kWordsPerThread;

  // Each loop's loads are in flight together.
  int sources[kWordsPerThread];
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    sources[i] = checked_id(table, 1, min(first + i, p.rows - 1), p.sources);
  }
  Word words[kWordsPerThread] = {};
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    if (sources[i] >= 0) words[i] = x[long(sources[i]) * width + column];
  }
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    if (first + i < p.rows) out[long(first + i) * width + column] = words[i];
  }
}

}  // namespace moe
