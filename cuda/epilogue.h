// From Hopper's sums to the output. In two rows of every eight, a lane holds a gate and its up, or
// else two adjacent columns.
#pragma once

#include "cuda/hopper.h"
#include "metal/matmul/job.h"

namespace moe {

// A hidden activation that is rounded to 16 bits hides these functions' error. With the
// exact ones, the epilogue of a tall tile takes a quarter as many instructions as its loop.
struct QuickMath {
  MOE_FUNC static float exp(float value) { return __expf(value); }
  MOE_FUNC static float tanh(float value) { return tanhf(value); }
  MOE_FUNC static float divide(float top, float bottom) { return __fdividef(top, bottom); }
};

// Adds one projection's B z to the sums that `takes_first` and `takes_second` pick, as TF32: eight
// ranks are one matrix instruction for every eight rows. `slots` has a row's in each lane.
template <int Rank, int Count, typename P>
MOE_FUNC void add_adapter(const Tile<P>& tile, bool is_gate, bool takes_first, bool takes_second,
                          int column, const int* slots, float (&sums)[Count / 2]) {
  using Lora = typename P::Lora;
  const Adapters& all = tile.adapters;
  const auto* b = reinterpret_cast<const typename Lora::Type*>(is_gate ? all.gate : all.up) +
                  size_t(tile.lora_expert) * tile.N * Rank;
  const float scale = is_gate ? all.gate_scale : all.up_scale;
  const int lane = hopper::thread_index() % kSimdSize;
#pragma unroll 1
  for (int first = lane % 4; first < lane % 4 + Rank; first += 8) {
    const auto is_inside = [&](int rank) { return Rank % 8 == 0 || rank < Rank; };
    uint left[4];
    MOE_UNROLL
    for (int i = 0; i < 4; i++) {
      const int rank = first + i / 2 * 4;
      const size_t own = min(column + (P::kGated ? 0 : i % 2), tile.N - 1);
      const size_t at = P::kTranspose ? own * Rank + rank : size_t(rank) * tile.N + own;
      const bool takes = (i % 2 == 0 ? takes_first : takes_second) && is_inside(rank);
      left[i] = takes ? to_tf32(scale * float(b[at])) : 0;
    }
    MOE_UNROLL
    for (int i = 0; i < Count / 8; i++) {
      const int slot = max(0, __shfl_sync(~0u, slots[i / 4], i % 4 * 8 + lane / 4));
      const float* z = all.rows + size_t(slot) * Lora::kRanks + (is_gate ? 0 : Lora::kGateRank);
      const auto right = [&](int rank) { return is_inside(rank) ? to_tf32(__ldg(z + rank)) : 0; };
      multiply_fragments<float>(sums + 4 * i, left, right(first), right(first + 4));
    }
  }
}

// `column` is the lane's, or the first of its two.
template <typename S, int Count, typename P>
MOE_FUNC void store(const Job<P>& job, TilePlace place, int column, float (&sums)[Count / 2]) {
  using Out = typename P::Out;
  using Math = cuda::std::conditional_t<is_same_v<typename S::X, float>, ShaderMath, QuickMath>;
  const Tile<P> tile = job.tile(place);
  const int lane = hopper::thread_index() % kSimdSize;

  int out_rows[ceil_div(Count, kSimdSize)];
  float factors[ceil_div(Count, kSimdSize)];
  MOE_UNROLL
  for (int row = 0; row < Count; row += kSimdSize) {
    const int slot = row + lane < tile.rows ? job.schedule.slot(place.first_row + row + lane) : -1;
    out_rows[row / kSimdSize] = slot;
    factors[row / kSimdSize] = slot < 0 ? 1.0f : tile.row_scale(slot);
  }
  const int last = tile.N - 1;
  const Finish first = (P::kGated ? tile.gate : tile.up).finish(min(column, last));
  const Finish second = tile.up.finish(min(column + !P::kGated, last));
  MOE_UNROLL
  for (int i = 0; i < Count / 2; i++) sums[i] = (i % 4 < 2 ? first : second).of(sums[i]);

  // TF32 has the bits of float16, and three more than bfloat16.
  constexpr bool kAddsTf32 = P::kHasLora && is_same_v<typename S::X, bfloat>;
  if constexpr (kAddsTf32) {
    using Lora = typename P::Lora;
    add_adapter<Lora::kGateRank, Count>(tile, true, true, false, column, out_rows, sums);
    add_adapter<Lora::kUpRank, Count>(tile, false, !P::kGated, true, column, out_rows, sums);
  }

  Out* const out = hopper::kept(tile.out + column);
  MOE_UNROLL
  for (int i = 0; i < Count / 4; i++) {
    const int holder = i / 2 % 4 * 8 + lane % 4 * 2 + i % 2;
    const int row = __shfl_sync(~0u, out_rows[i / 8], holder);
    const float factor = P::kHasRowScales ? __shfl_sync(~0u, factors[i / 8], holder) : 1.0f;
    float upper = sums[i / 2 * 4 + i % 2];
    float lower = sums[i / 2 * 4 + i % 2 + 2];
    if constexpr (P::kHasLora && !kAddsTf32) {
      const int own = column - tile.first_column;
      upper = tile.with_lora(upper, true, max(row, 0), own);
      lower = tile.with_lora(lower, false, max(row, 0), own + !P::kGated);
    }
    upper *= factor;
    lower *= factor;
    struct alignas(2 * sizeof(Out)) Two {
      Out left, right;
    } const pair{P::template output<Math>(upper, P::kGated ? lower : upper, tile.activation),
                 P::template output<Math>(lower, lower, tile.activation)};
    Out* to = hopper::strided(out, row, P::out_width(tile.N));
    const bool stores = row >= 0 && column <= last;
    if constexpr (!P::kGated && S::kEvenColumns) {
      if (stores) *reinterpret_cast<Two*>(to) = pair;
    } else {
      if (stores) to[0] = pair.left;
      if (!P::kGated && stores && column < last) to[1] = pair.right;
      if (P::kKeepsBoth && stores) to[tile.N] = pair.right;
    }
  }
}

// For a consumer whose every four lanes share a weight row of each half.
template <typename S, int Count, typename P>
MOE_FUNC void store(const Job<P>& job, TilePlace place, float (&sums)[Count / 2]) {
  const int column = place.first_column + hopper::thread_index() / 4 * (2 / P::kProjections);
  store<S, Count>(job, place, column, sums);
}

}  // namespace moe
