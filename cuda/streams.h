// The Hopper loop's operands on their way into shared memory. Copying never waits for data, so it
// can run as far ahead as there is room. `S` is the loop, which holds the sizes.
#pragma once

#include "cuda/hopper.h"
#include "metal/matmul/job.h"

namespace moe {

MOE_FUNC constexpr int power_of_two_from(int count) {
  return count <= 1 ? 1 : 2 * power_of_two_from(ceil_div(count, 2));
}

// Half of a tile's weight rows: its gate or its up, or with no gate every second column. Weight
// rows past the matrix are not read, since whatever is in their place only reaches sums that are
// never stored.
template <typename F, int Step>
struct WeightHalf {
  Matrix matrix;
  int first;

  MOE_FUNC WeightRow<F> w_row(int index) const { return matrix.row<F>(first + index * Step); }
  MOE_FUNC int rows_left() const { return (matrix.rows - first + Step - 1) / Step; }
};

// The codes of one half, for one step.
template <typename S, typename F, int BK>
struct CodeStream {
  static constexpr int kBN = S::kBN / 2;
  static constexpr int kRowBytes = BK * F::kBits / 8;
  static constexpr int kPiece = kRowBytes % S::kRowAlignment == 0 ? S::kRowAlignment : 8;
  static constexpr int kLanes = power_of_two_from(ceil_div(kRowBytes, kRowBytes > 128 ? 32 : 16));
  static constexpr int kSpacing = S::kProducers / kLanes;
  // An odd number of 16-byte vectors puts eight weight rows on different banks.
  static constexpr int kStride = (ceil_div(kRowBytes, 16) | 1) * 16;
  static constexpr int kBytes = kBN * kStride;

  uint producer;
  int length;
  uint stride;
  int rows_left;
  const uchar* codes;

  template <int Step>
  MOE_FUNC CodeStream(WeightHalf<F, Step> part, uint producer)
      : producer(producer),
        length(part.matrix.length),
        stride(uint(length) / 8 * F::kBits * Step * part.matrix.all.p.row_step),
        rows_left(part.rows_left() - producer / kLanes),
        codes(hopper::kept(part.w_row(producer / kLanes).codes + producer % kLanes * kPiece)) {}

  MOE_FUNC void copy(int first_k, uint stage) const {
    const uint within = producer % kLanes * kPiece;
    const uint bytes_left = uint(length - first_k) / 8 * F::kBits;
    const uchar* from = codes + uint(first_k) / 8 * F::kBits;
    const uint to = stage + producer / kLanes * kStride + within;
    MOE_UNROLL
    for (int at = 0; at < kRowBytes; at += kLanes * kPiece) {
      const bool in_step = at + kLanes * kPiece <= kRowBytes || at + within < kRowBytes;
      const int left = !S::kRagged || at + within < bytes_left ? rows_left : 0;
      MOE_UNROLL
      for (int index = 0; index < kBN; index += kSpacing) {
        const bool in_half = index + kSpacing <= kBN || index + producer / kLanes < kBN;
        hopper::copy_async<kPiece>(to + index * kStride + at,
                                   hopper::strided(from, index, stride) + at,
                                   index < left ? kPiece : 0, in_step && in_half);
      }
    }
  }
};

// The scales of one half, for a span of several steps: a step's own are too few for a good copy.
// Copies must be aligned and scales need not be, so a weight row's lie `skew` bytes into its place.
template <typename S, typename F, int Span>
struct ScaleStream {
  using Stored = typename F::Stored;
  static constexpr int kBN = S::kBN / 2;
  static constexpr int kPiece = F::kBlockScaled ? sizeof(Stored) : 16;
  static constexpr int kSpanBytes = ceil_div(Span, F::kGroup) * sizeof(Stored);
  static constexpr int kPieces = ceil_div(kSpanBytes + kPiece - sizeof(Stored), kPiece);
  static constexpr int kLanes = power_of_two_from(kPieces);
  static constexpr int kStride = (ceil_div(kPieces * kPiece, 16) | 1) * 16;
  static constexpr int kBiasesAt = kBN * kStride;
  static constexpr int kBytes = (F::kHasScale + F::kHasBias) * kBiasesAt;

  // Scales and biases both start at an aligned address, so they have the same skew.
  MOE_FUNC static uint skew(uint row_address, int span_k) {
    return F::kBlockScaled ? 0 : (row_address + uint(span_k) / F::kGroup * sizeof(Stored)) % kPiece;
  }

  template <int Step>
  MOE_FUNC static void copy(WeightHalf<F, Step> part, uint producer, int span_k, uint buffer) {
    const int at = producer % kLanes * kPiece;
    if (!F::kHasScale || at >= kPieces * kPiece) return;
    const int groups_left = ceil_div(part.matrix.length, F::kGroup) - uint(span_k) / F::kGroup;
    const int bytes = min(kSpanBytes, groups_left * int(sizeof(Stored)));
    const int w_rows = min(kBN, part.rows_left());
#pragma unroll 1
    for (int index = producer / kLanes; index < w_rows; index += S::kProducers / kLanes) {
      const WeightRow<F> w_row = part.w_row(index);
      const int ahead = at - skew(size_t(w_row.scales), span_k);
      const int present = max(0, min(kPiece, bytes - ahead));
      const long offset = long(w_row.scale_index(span_k) * sizeof(Stored)) +
                          long(ahead) * (F::kBlockScaled ? w_row.group_stride : 1);
      const auto put = [&](uint to, const Stored* from) {
        hopper::copy_async<kPiece>(to + index * kStride + at,
                                   reinterpret_cast<const uchar*>(from) + offset, present);
      };
      put(buffer, w_row.scales);
      if (F::kHasBias) put(buffer + kBiasesAt, w_row.biases);
    }
  }
};

// Rows of x, in blocks 128 bytes deep whose 16-byte pieces are swizzled as the matrix units expect.
template <typename S, int BK>
struct RowStream {
  static constexpr int kDepth = sizeof(typename S::X) == 1 ? 128 : 64;
  static constexpr int kBytes = BK / kDepth * S::kBM * 128;
  // Rather than stored by the producers themselves.
  static constexpr bool kIsCopied = true;
  static constexpr int kSpacing = S::kProducers / 8;
  static constexpr int kTurns = S::kBM / kSpacing;
  static_assert(kSpacing % 8 == 0 && S::kBM % kSpacing == 0, "whole turns, all swizzled alike");

  // A warp copies four rows a turn, and its lanes look up eight turns' rows at once.
  static constexpr int kLookups = ceil_div(kTurns, 8);
  // Skipping rows takes a branch, which is worth it only for several turns at a time.
  static constexpr int kTurnsPerCheck = kTurns > 6 ? 3 : 1;

  struct Lookup {
    int slots[kLookups];
  };

  uint producer;
  int rows;
  int sources[kTurns];

  MOE_FUNC static int looked_up_row(int i, uint producer) {
    return (8 * i + producer % 8) * kSpacing + producer / 8;
  }

  // Does not wait for what it loads. Rows past the tile repeat its last one.
  MOE_FUNC static Lookup look_up(const Schedule& schedule, TilePlace place, uint producer) {
    Lookup found;
    MOE_UNROLL
    for (int i = 0; i < kLookups; i++) {
      const int row = looked_up_row(i, producer);
      found.slots[i] =
          place.rows != 0 ? schedule.slot(place.first_row + min(row, place.rows - 1)) : 0;
    }
    return found;
  }

  MOE_FUNC RowStream(const Slots& slots, Lookup found, int rows, uint producer)
      : producer(producer), rows(rows) {
    MOE_UNROLL
    for (int& slot : found.slots) slot = slots.x_row(slot);
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      sources[turn] = __shfl_sync(~0u, found.slots[turn / 8], turn % 8, 8);
    }
  }

  // What to add to the description of a block's start, for the elements from `k` on.
  MOE_FUNC static constexpr int step_to(int k) {
    return (k / kDepth * S::kBM * 128 + k % kDepth * 128 / kDepth) / 16;
  }

  // Where in a stage this producer's piece goes.
  MOE_FUNC uint place(int turn, int block) const {
    return producer / 8 * 128 + (producer % 8 ^ producer / 8 % 8) * 16 +
           (block * S::kBM + turn * kSpacing) * 128;
  }

  // Whatever is in the rows past the tile only reaches sums that are never stored.
  template <typename P>
  MOE_FUNC void copy(const Job<P>& job, int first_k, uint stage) const {
    const int length = P::row_length(job.p.K);
    const uint first = first_k + producer % 8 * (kDepth / 8);
    const auto* x = hopper::kept(job.x + first);
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      if (turn != 0 && turn % kTurnsPerCheck == 0 && turn * kSpacing >= rows) break;
      const auto* from = hopper::strided(x, sources[turn], length);
      MOE_UNROLL
      for (int block = 0; block < BK / kDepth; block++) {
        const bool in_k = !S::kRagged || first + kDepth * block < length;
        hopper::copy_async<16>(stage + place(turn, block), from + kDepth * block, in_k ? 16 : 0);
      }
    }
  }
};

}  // namespace moe
