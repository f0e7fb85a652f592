// Hopper's consumer for float32. A float32 is the sum of three bfloat16, so six products of such
// parts give all of a product's bits.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/halves.h"
#include "cuda/wgmma.h"
#include "metal/formats/plain.h"

namespace moe {

// The largest part is cut and not rounded, which could overflow.
MOE_FUNC void split_in_three(Pair pair, uint& high, uint& middle, uint& low) {
  high = __byte_perm(bits_of(pair.low), bits_of(pair.high), 0x7632);
  const Pair rest{pair.low - unpacked<bfloat>(&high, 0), pair.high - unpacked<bfloat>(&high, 1)};
  middle = Packed<bfloat>::of(rest.low, rest.high);
  low = Packed<bfloat>::of(rest.low - unpacked<bfloat>(&middle, 0),
                           rest.high - unpacked<bfloat>(&middle, 1));
}

// Rows of x, which the producers split on their way into three planes.
template <typename S, int BK>
struct SplitRowStream : RowStream<S, BK> {
  using Plane = RowStream<S, BK>;
  using Plane::Plane;
  static constexpr int kBytes = 3 * Plane::kBytes;
  static constexpr bool kIsCopied = false;

  template <typename P>
  MOE_FUNC void copy(const Job<P>& job, int first_k, uint stage) const {
    const int length = P::row_length(job.p.K);
    const int first = first_k + 8 * (this->producer % 8);
    const auto for_each = [&](auto visit) {
      MOE_UNROLL
      for (int turn = 0; turn < Plane::kTurns; turn++) {
        if (turn != 0 && turn * Plane::kSpacing >= this->rows) break;
        MOE_UNROLL
        for (int block = 0; block < BK / 64; block++) visit(turn, block);
      }
    };
    // All of the loads start before any is waited for.
    Elements<float, 8> values[Plane::kTurns][BK / 64] = {};
    for_each([&](int turn, int block) {
      if (S::kRagged && first + 64 * block >= length) return;
      values[turn][block].load(hopper::strided(job.x + first, this->sources[turn], length) +
                               64 * block);
    });
    for_each([&](int turn, int block) {
      uint parts[3][4];
      MOE_UNROLL
      for (int i = 0; i < 4; i++) {
        split_in_three({values[turn][block].at(2 * i), values[turn][block].at(2 * i + 1)},
                       parts[0][i], parts[1][i], parts[2][i]);
      }
      MOE_UNROLL
      for (int i = 0; i < 3; i++) {
        hopper::store_shared(stage + this->place(turn, block) + i * Plane::kBytes, parts[i]);
      }
    });
    hopper::publish_copies();
  }
};

template <typename F>
struct Float32Decoder : PairDecoder<bfloat, F> {
  MOE_FUNC static uint2 prepare(StoredScale<F> stored) {
    return AnyPairDecoder<bfloat, F>::prepare(stored);
  }
  MOE_FUNC static Pair decode(const uint* words, int eighth, uint quarter, uint2 scale) {
    return PairDecoder<bfloat, F>::dequantize(words, eighth, quarter, scale);
  }
};

// Minifloats times one-byte scales have few bits.
template <typename F>
constexpr bool kFitsBfloat = F::kHasScale ? !F::kHasBias && sizeof(typename F::Stored) == 1
                                          : is_same_v<typename F::Codes, codes::plain<bfloat>>;

template <typename S>
struct Float32Consumer {
  template <typename P, int BK>
  using Weights = Halves<S, P, BK>;
  template <int BK>
  using Rows = SplitRowStream<S, BK>;
  static constexpr int kSumsPerThread = S::kBM;
  static constexpr int kScratchBytes = 0;

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void consume(const Job<P>& job, TilePlace place, Stages& ring) {
    const Tile<P> tile = job.tile(place);
    float sums[Count / 2] = {};
#pragma unroll 1
    for (int first_k = 0; first_k < tile.K; first_k += Stages::kBK) {
      ring.await_filled();
      ring.enter_step(first_k);
#pragma unroll 1
      for (int k = first_k; k < min(first_k + Stages::kBK, tile.K); k += 64) {
        add_slice<Count>(tile, ring, k, sums);
      }
      ring.release();
    }
    store<S, Count>(job, place, sums);
  }

  template <int Count, typename P, typename Stages>
  MOE_FUNC static void add_slice(const Tile<P>& tile, const Stages& ring, uint first_k,
                                 float (&sums)[Count / 2]) {
    using W = typename Stages::Weights;
    using Gate = typename P::Gate;
    using Up = typename P::Up;
    constexpr bool kIsWhole = kFitsBfloat<Gate> && kFitsBfloat<Up>;
    using GateDecoder =
        cuda::std::conditional_t<kIsWhole, PairDecoder<bfloat, Gate>, Float32Decoder<Gate>>;
    using UpDecoder =
        cuda::std::conditional_t<kIsWhole, PairDecoder<bfloat, Up>, Float32Decoder<Up>>;
    const uint index = hopper::thread_index() / 4;
    const auto first = W::template first<GateDecoder, 64, false>(tile, ring, index, first_k);
    const auto second = W::template second<UpDecoder, 64, false>(tile, ring, index, first_k);
    const ulong x = ring.rows_from(first_k % Stages::kBK);

    MOE_UNROLL
    for (int k = 0; k < 64; k += 32) {
      cuda::std::conditional_t<kIsWhole, uint, Pair> decoded[2][4];
      first.decode(k, 0, decoded);
      second.decode(k, 1, decoded);
      uint parts[kIsWhole ? 1 : 3][2][4];
      MOE_UNROLL
      for (int i = 0; i < 8; i++) {
        if constexpr (kIsWhole) {
          parts[0][i / 4][i % 4] = decoded[i / 4][i % 4];
        } else {
          split_in_three(decoded[i / 4][i % 4], parts[0][i / 4][i % 4], parts[1][i / 4][i % 4],
                         parts[2][i / 4][i % 4]);
        }
      }
      add_products<Count, Stages>(parts, x + Stages::Rows::step_to(k), sums);
    }
  }

  // The matrix units cut their sums short, and do not round. So each run of them is brief, and
  // takes the smallest products first.
  template <int Count, typename Stages, int Parts>
  MOE_FUNC static void add_products(uint (&parts)[Parts][2][4], ulong x, float (&sums)[Count / 2]) {
    float partial[Count / 2];
    MOE_UNROLL
    for (auto& part : parts) hopper::pin(part);
    hopper::begin_wgmma();
    MOE_UNROLL
    for (int order = 2; order >= 0; order--) {
      MOE_UNROLL
      for (int i = 0; i < 2 * Parts; i++) {
        if (i / 2 > order) continue;
        const ulong plane = x + (order - i / 2) * Stages::Rows::Plane::kBytes / 16;
        hopper::multiply<bfloat, Count>(partial, parts[i / 2][i % 2],
                                        plane + Stages::Rows::step_to(i % 2 * 16),
                                        order != 2 || i != 0);
      }
    }
    hopper::commit_wgmma();
    hopper::await_wgmma<0>();
    hopper::pin(partial);
    MOE_UNROLL
    for (int i = 0; i < Count / 2; i++) sums[i] += partial[i];
  }
};

}  // namespace moe
