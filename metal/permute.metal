// Copies rows of any type through a table, and writes zeros where the table names no row.
#include "metal/common.h"
#include "metal/portable/routing_params.h"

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
  const long first =
      flat_position(group) * (kWordsPerThread * kRowThreads) + long(simd * kSimdSize + lane);

  // Each loop's loads are in flight together.
  long from[kWordsPerThread];
  long to[kWordsPerThread];
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    const Quotient in_span = divided(first + i * kRowThreads, p.span);
    const Quotient place = divided(in_span.whole, p.rows);
    const long column = place.whole * p.span + in_span.rest;
    const int source = column < width ? checked_id(table, 1, place.rest, p.sources) : -1;
    from[i] = source < 0 ? -1 : long(source) * width + column;
    to[i] = column < width ? long(place.rest) * width + column : -1;
  }
  Word words[kWordsPerThread] = {};
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    if (from[i] >= 0) words[i] = x[from[i]];
  }
  MOE_UNROLL
  for (int i = 0; i < kWordsPerThread; i++) {
    if (to[i] >= 0) out[to[i]] = words[i];
  }
}

}  // namespace moe
