// Hopper's consumer for weight rows that run across the output. A warp decodes 32 columns of them
// as any other consumer would, and transposes each block of 8 x 8 in its registers.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/reader.h"
#include "cuda/wgmma.h"

namespace moe {

// `BK` weight rows of the tile's columns. Their scales change with each step, so they share its
// stage.
template <typename S, typename P, int BK>
struct WeightsAcross {
  // What the streams see: one half of a tile, whose rows may end within any step.
  struct Sizes {
    static constexpr int kBN = 2 * BK;
    static constexpr int kProducers = S::kProducers;
    static constexpr int kRowAlignment = S::kRowAlignment;
    static constexpr bool kRagged = true;
  };
  static_assert(!P::kTranspose);
  using F = typename P::Up;
  using Codes = CodeStream<Sizes, F, S::kBN>;
  using Scales = ScaleStream<Sizes, F, S::kBN>;
  static constexpr int kBK = BK;
  static constexpr int kCodeBytes = Codes::kBytes + Scales::kBytes;
  static constexpr int kScaleBytes = 0;

  uint producer;

  MOE_FUNC WeightsAcross(const Tile<P>&, uint producer) : producer(producer) {}

  template <typename Stages>
  MOE_FUNC void copy(const Tile<P>& tile, const Stages& ring, int first_k) const {
    const WeightHalf<F, 1> part{tile.up, first_k};
    const uint stage = hopper::shared_address(ring.codes());
    Codes(part, producer).copy(tile.first_column, stage);
    Scales::copy(part, producer, tile.first_column, stage + Codes::kBytes);
  }

  template <typename Stages>
  MOE_FUNC static auto row(const Tile<P>& tile, const Stages& ring, int first_k, int index,
                           int column) {
    const WeightHalf<F, 1> part{tile.up, first_k};
    // Past the last row x is zero, but whatever lies in place of the scales may be NaN.
    if (S::kRagged) index = min(index, part.rows_left() - 1);
    return RowReader<Sizes, PairDecoder<typename S::X, F>, F, S::kBN, S::kBN, 32, false>(
        part, index, ring.codes(), ring.codes() + Codes::kBytes, column);
  }
};

template <typename S>
struct UntransposedConsumer {
  template <typename P, int BK>
  using Weights = WeightsAcross<S, P, BK>;
  template <int BK>
  using Rows = RowStream<S, BK>;
  static constexpr int kSumsPerThread = S::kBM;
  static constexpr int kScratchBytes = 0;
  static_assert(S::kConsumers == S::kBN, "a warp takes 32 columns");

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    const Tile<P> tile = job.tile(place);
    const int column = place.first_column + hopper::thread_index() / kSimdSize * 32;
    const int quad = hopper::thread_index() % kSimdSize / 4;
    float sums[2][Count / 2] = {};
    hopper::pin(sums[0]);
    hopper::pin(sums[1]);
#pragma unroll 1
    for (int first_k = 0; first_k < tile.K; first_k += Stages::kBK) {
      ring.await_filled();
      hopper::publish_copies();
      const auto rows_from = [&](int k) {
        return Stages::Weights::row(tile, ring, first_k, k + quad, column);
      };
      auto upper = rows_from(0), lower = rows_from(8);
      auto upper_words = upper.words(0), lower_words = lower.words(0);
      uint turned[2][2][4];
      MOE_UNROLL
      for (int k = 0; k < Stages::kBK; k += 16) {
        uint decoded[2][4];
        upper.decode(upper_words, 0, 0, decoded);
        lower.decode(lower_words, 0, 1, decoded);
        // The compiler moves no load across a wait.
        if (k + 16 < Stages::kBK) {
          upper = rows_from(k + 16), lower = rows_from(k + 24);
          upper_words = upper.words(0), lower_words = lower.words(0);
        }
        auto& own = turned[k / 16 % 2];
        MOE_UNROLL
        for (int i = 0; i < 8; i++) {
          own[i / 4][i % 4] = transposed(decoded[i / 4][i % 2 * 2 + i % 4 / 2]);
        }
        hopper::pin(own);
        hopper::begin_wgmma();
        const ulong x = ring.rows_from(0) + Stages::Rows::step_to(k);
        hopper::multiply<typename S::X, Count>(sums[0], own[0], x);
        hopper::multiply<typename S::X, Count>(sums[1], own[1], x);
        hopper::commit_wgmma();
        hopper::await_wgmma<1>();
      }
      hopper::await_wgmma<0>();
      ring.release();
    }
    MOE_UNROLL
    for (int half = 0; half < 2; half++) {
      hopper::pin(sums[half]);
      pair_columns(sums[half], quad % 2 != 0);
      store<S, Count>(job, place, column + 16 * half + quad + quad % 2 * 7, sums[half]);
    }
  }

  // A lane's two columns are eight apart. It trades one with its neighbour for an adjacent one.
  template <int Count>
  MOE_FUNC static void pair_columns(float (&sums)[Count], bool is_odd) {
    MOE_UNROLL
    for (int i = 0; i < Count / 2; i++) {
      float& upper = sums[i / 2 * 4 + i % 2];
      float& lower = sums[i / 2 * 4 + i % 2 + 2];
      const float taken = __shfl_xor_sync(~0u, is_odd ? upper : lower, 4);
      upper = is_odd ? taken : upper;
      lower = is_odd ? lower : taken;
    }
  }
};

}  // namespace moe
