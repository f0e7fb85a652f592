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

  template <typename P>
  MOE_FUNC void copy(const Job<P>& job, int first_k, uint stage) const {
    Codes::copy(job, first_k, stage);
    const float* scales = reinterpret_cast<const float*>(job.row_scales) + uint(first_k) / BK;
    MOE_UNROLL
    for (int i = 0; i < Codes::kLookups; i++) {
      const int row = Codes::looked_up_row(i, this->producer);
      hopper::copy_async<4>(stage + kScalesAt + 4 * row,
                            hopper::strided(scales, found.slots[i], ceil_div(job.p.K, BK)), 4,
                            row < S::kBM);
    }
  }
};

template <typename S, bool ScalesSteps>
struct Fp8ConsumerOf {
  template <typename P, int BK>
  using Weights = Halves<S, P, BK>;
  template <int BK>
  using Rows = cuda::std::conditional_t<ScalesSteps, ScaledRowStream<S, BK>, RowStream<S, BK>>;
  // With FP8 the matrix units keep only 14 bits of a sum. So each step's sums move to float32, this
  // many rows at a time.
  static constexpr int kChunk = S::kBM / 2;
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
      constexpr int kFirst = Count < kChunk ? Count : kChunk;
      start<0, kFirst>(ring, codes, chunk, never);
      const Pair next = scales_at(first_k + kBK);
      finish<0, kFirst>(ring, scales, chunk, sums);
      if constexpr (Count > kFirst) {
        start<kFirst, Count - kFirst>(ring, codes, chunk, never);
        finish<kFirst, Count - kFirst>(ring, scales, chunk, sums);
      }
      scales = next;
      ring.release();
    }
    store<S, Count>(job, place, sums);
  }

  template <int First, int Rows, typename Stages>
  MOE_FUNC static void start(const Stages& ring, const uint (&codes)[Stages::kBK / 32][4],
                             float* chunk, bool never) {
    const ulong x = ring.rows_from(0) + First * 128 / 16;
    hopper::begin_wgmma();
    MOE_UNROLL
    for (int k = 0; k < Stages::kBK; k += 32) {
      hopper::multiply<E4M3, Rows>(*reinterpret_cast<float (*)[Rows / 2]>(chunk), codes[k / 32],
                                   x + Stages::Rows::step_to(k), k != 0 || never);
    }
    hopper::commit_wgmma();
  }

  template <int First, int Rows, typename Stages, int Sums>
  MOE_FUNC static void finish(const Stages& ring, Pair scales, float* chunk, float (&sums)[Sums]) {
    hopper::await_wgmma<0>();
    hopper::pin(*reinterpret_cast<float (*)[Rows / 2]>(chunk));
    MOE_UNROLL
    for (int i = 0; i < Rows / 2; i += 4) {
      float factors[4] = {1, 1, 1, 1};
      if constexpr (ScalesSteps) {
        const float2 of_rows = reinterpret_cast<const float2*>(
            ring.x() + Stages::Rows::kScalesAt)[First / 2 + i + threadIdx.x % 4];
        factors[0] = scales.low * of_rows.x, factors[1] = scales.low * of_rows.y;
        factors[2] = scales.high * of_rows.x, factors[3] = scales.high * of_rows.y;
      }
      MOE_UNROLL
      for (int j = 0; j < 4; j++) {
        sums[First / 2 + i + j] = fma(chunk[i + j], factors[j], sums[First / 2 + i + j]);
      }
    }
    hopper::pin(sums);
  }
};

template <typename S>
using Fp8Consumer = Fp8ConsumerOf<S, false>;
template <typename S>
using Fp8BlocksConsumer = Fp8ConsumerOf<S, true>;

}  // namespace moe
