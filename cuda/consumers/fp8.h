// Hopper's consumer for FP8 codes on both sides. Either all scales are the epilogue's, or each step
// has its own, for every row of x and every weight row.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/halves.h"
#include "cuda/wgmma.h"

namespace moe {

// Rows of x, and after them their scales for this step.
template <typename S, int BK>
struct ScaledRowStream : RowStream<S, BK> {
  using Codes = RowStream<S, BK>;
  static constexpr int kScalesAt = Codes::kBytes;
  static constexpr int kBytes = kScalesAt + 1024;
  static_assert(BK == 128 && S::kBM * sizeof(float) <= 1024);

  typename Codes::Lookup found;

  MOE_FUNC ScaledRowStream(const Slots& slots, typename Codes::Lookup found, int rows,
                           uint producer)
      : Codes(slots, found, rows, producer), found(found) {}

  // Of each 16 rows, the four whose sums one thread holds lie side by side.
  MOE_FUNC static int scale_place(int row) { return (row & ~14) | (row & 6) * 2 | (row & 8) / 4; }

  template <typename P>
  MOE_FUNC void copy(const Job<P>& job, int first_k, uint stage) const {
    const float* scales = reinterpret_cast<const float*>(job.row_scales) + uint(first_k) / BK;
    MOE_UNROLL
    for (int i = 0; i < Codes::kLookups; i++) {
      const int row = Codes::looked_up_row(i, this->producer);
      hopper::copy_async<4>(stage + kScalesAt + 4 * scale_place(row),
                            hopper::strided(scales, found.slots[i], ceil_div(job.p.K, BK)), 4,
                            row < S::kBM);
    }
    Codes::copy(job, first_k, stage);
  }
};

template <typename S, bool ScalesSteps>
struct Fp8ConsumerOf {
  template <typename P, int BK>
  using Weights = Halves<S, P, BK>;
  template <int BK>
  using Rows = cuda::std::conditional_t<ScalesSteps, ScaledRowStream<S, BK>, RowStream<S, BK>>;
  // With FP8 the matrix units keep only 14 bits of a sum. So each step's sums move to float32, this
  // many rows at a time. Their scales need registers too.
  static constexpr int kChunk = ScalesSteps ? 48 : 80;
  static constexpr int kSumsPerThread = (S::kBM + kChunk) / 2;
  static constexpr int kScratchBytes = 0;

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    using Codes = typename Stages::Weights::FirstCodes;
    constexpr int kBK = Stages::kBK;
    const uint lane = hopper::thread_index() % kSimdSize;
    const uint own = (hopper::thread_index() / kSimdSize * 8 + lane % 8) * Codes::kStride +
                     lane / 8 % 2 * Codes::kBytes + lane / 16 * 16;
    const auto w_row = [&](int half) {
      const int column = place.first_column + hopper::thread_index() / 4 * 2 + half;
      return job.tile(place).up.template row<typename P::Up>(min(column, job.p.N - 1));
    };
    const auto first = w_row(0), second = w_row(1);
    const auto scales_at = [&](int k) {
      static_assert(P::Up::kGroup % kBK == 0);
      if (!ScalesSteps) return Pair{};
      const uint at = first.scale_index(min(k, job.p.K - 1));
      return Pair{hopper::load_here(first.scales + at), hopper::load_here(second.scales + at)};
    };
    Pair scales = scales_at(0);
    float sums[Count / 2] = {}, chunk[kChunk / 2] = {};
    hopper::pin(chunk);
#pragma unroll 1
    for (int first_k = 0; first_k < job.p.K; first_k += kBK) {
      ring.await_filled();
      hopper::publish_copies();
      uint codes[kBK / 32][4];
      MOE_UNROLL
      for (int k = 0; k < kBK; k += 32) {
        load_fragment(hopper::shared_address(ring.codes()) + own + k, codes[k / 32]);
      }
      // If the compiler knew that no chunk adds to the last, it would overlap them, and spill.
      const bool never = place.rows < 0;
      const Pair next = scales_at(first_k + kBK);
      add_chunks<0, Count>(ring, codes, scales, chunk, sums, never);
      scales = next;
      ring.release();
    }
    store<S, Count>(job, place, sums);
  }

  // Adds this step's products to the sums of the rows from `First` on.
  template <int First, int Count, typename Stages>
  MOE_FUNC static void add_chunks(const Stages& ring, const uint (&codes)[Stages::kBK / 32][4],
                                  Pair scales, float* scratch, float (&sums)[Count / 2],
                                  bool never) {
    constexpr int kRows = Count - First < kChunk ? Count - First : kChunk;
    auto& chunk = *reinterpret_cast<float (*)[kRows / 2]>(scratch);
    const ulong x = ring.rows_from(0) + First * 128 / 16;
    hopper::begin_wgmma();
    MOE_UNROLL
    for (int k = 0; k < Stages::kBK; k += 32) {
      hopper::multiply<E4M3, kRows>(chunk, codes[k / 32], x + Stages::Rows::step_to(k),
                                    k != 0 || never);
    }
    hopper::commit_wgmma();
    // These load while the matrix units work.
    alignas(16) float of_rows[kRows / 4];
    if constexpr (ScalesSteps) {
      const auto* from = reinterpret_cast<const float4*>(ring.x() + Stages::Rows::kScalesAt);
      MOE_UNROLL
      for (int i = 0; i < kRows / 4; i += 4) {
        *reinterpret_cast<float4*>(of_rows + i) = from[First / 4 + i + threadIdx.x % 4];
      }
      hopper::pin(of_rows);
    }
    hopper::await_wgmma<0>();
    hopper::pin(chunk);
    MOE_UNROLL
    for (int i = 0; i < kRows / 2; i++) {
      const float factor =
          ScalesSteps ? (i & 2 ? scales.high : scales.low) * of_rows[i / 4 * 2 + i % 2] : 1;
      sums[First / 2 + i] = fma(chunk[i], factor, sums[First / 2 + i]);
    }
    hopper::pin(sums);
    if constexpr (First + kRows < Count) {
      add_chunks<First + kRows, Count>(ring, codes, scales, scratch, sums, never);
    }
  }
};

template <typename S>
using Fp8Consumer = Fp8ConsumerOf<S, false>;
template <typename S>
using Fp8BlocksConsumer = Fp8ConsumerOf<S, true>;

}  // namespace moe
