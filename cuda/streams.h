// The Hopper loop's operands on their way into shared memory. Copying never waits for data, so it
// can run as far ahead as there is room. `S` is the engine, which holds the sizes.
#pragma once

#include "cuda/hopper.h"
#include "metal/product/job.h"

namespace moe {

MOE_FUNC constexpr int power_of_two_from(int count) {
  return count <= 1 ? 1 : 2 * power_of_two_from(ceil_div(count, 2));
}

// Half of a tile's lines: its gate or its up, or with no gate every second column. Lines past the
// matrix are not read, since whatever is in their place only reaches sums that are never stored.
template <typename F, int Step>
struct Side {
  Matrix<F> matrix;
  int first;

  MOE_FUNC Line<F> line(int index) const { return matrix.line(first + index * Step); }
  MOE_FUNC int lines_left() const { return (matrix.lines - first + Step - 1) / Step; }
};

template <typename P>
MOE_FUNC auto first_side(const Tile<P>& tile) {
  if constexpr (P::kGated) {
    return Side<typename P::Gate, 1>{tile.gate, tile.first_column};
  } else {
    return Side<typename P::Up, 2>{tile.up, tile.first_column};
  }
}

template <typename P>
MOE_FUNC auto second_side(const Tile<P>& tile) {
  return Side<typename P::Up, 2 / P::kSides>{tile.up, tile.first_column + !P::kGated};
}

// The codes of one side, for one step.
template <typename S, typename F, int Depth>
struct CodeStream {
  static constexpr int kLines = S::kLines / 2;
  static constexpr int kLineBytes = Depth * F::kBits / 8;
  static constexpr int kPiece = kLineBytes % S::kLineAlignment == 0 ? S::kLineAlignment : 8;
  static constexpr int kLanes = power_of_two_from(ceil_div(kLineBytes, kLineBytes > 128 ? 32 : 16));
  static constexpr int kSpacing = S::kCopiers / kLanes;
  // An odd number of 16-byte vectors puts eight lines on different banks.
  static constexpr int kStride = (ceil_div(kLineBytes, 16) | 1) * 16;
  static constexpr int kBytes = kLines * kStride;

  uint copier;
  int length;
  uint stride;
  int lines_left;
  const uchar* codes;

  template <int Step>
  MOE_FUNC CodeStream(Side<F, Step> side, uint copier)
      : copier(copier),
        length(side.matrix.length),
        stride(uint(length) / 8 * F::kBits * Step),
        lines_left(side.lines_left() - copier / kLanes),
        codes(hopper::kept(side.line(copier / kLanes).codes + copier % kLanes * kPiece)) {}

  MOE_FUNC void copy(int first_k, uint stage) const {
    const uint within = copier % kLanes * kPiece;
    const uint bytes_left = uint(length - first_k) / 8 * F::kBits;
    const uchar* from = codes + uint(first_k) / 8 * F::kBits;
    const uint to = stage + copier / kLanes * kStride + within;
    MOE_UNROLL
    for (int at = 0; at < kLineBytes; at += kLanes * kPiece) {
      const bool in_step = at + kLanes * kPiece <= kLineBytes || at + within < kLineBytes;
      const int left = !S::kRagged || at + within < bytes_left ? lines_left : 0;
      MOE_UNROLL
      for (int index = 0; index < kLines; index += kSpacing) {
        const bool in_side = index + kSpacing <= kLines || index + copier / kLanes < kLines;
        hopper::copy_async<kPiece>(to + index * kStride + at,
                                   hopper::strided(from, index, stride) + at,
                                   index < left ? kPiece : 0, in_step && in_side);
      }
    }
  }
};

// The scales of one side, for a span of several steps: a step's own are too few for a good copy.
// Copies must be aligned and scales need not be, so a line's lie `skew` bytes into its place.
template <typename S, typename F, int Span>
struct ScaleStream {
  using Stored = typename F::Stored;
  static constexpr int kLines = S::kLines / 2;
  static constexpr int kPiece = F::kBlockScaled ? sizeof(Stored) : 16;
  static constexpr int kSpanBytes = ceil_div(Span, F::kGroup) * sizeof(Stored);
  static constexpr int kPieces = ceil_div(kSpanBytes + kPiece - sizeof(Stored), kPiece);
  static constexpr int kLanes = power_of_two_from(kPieces);
  static constexpr int kStride = (ceil_div(kPieces * kPiece, 16) | 1) * 16;
  static constexpr int kBiasesAt = kLines * kStride;
  static constexpr int kBytes = (F::kHasBias ? 2 : 1) * kBiasesAt;

  // Scales and biases both start at an aligned address, so they have the same skew.
  MOE_FUNC static uint skew(uint line_address, int span_k) {
    return (line_address + uint(span_k) / F::kGroup * sizeof(Stored)) % kPiece;
  }

  template <int Step>
  MOE_FUNC static void copy(Side<F, Step> side, uint copier, int span_k, uint buffer) {
    const int at = copier % kLanes * kPiece;
    if (at >= kPieces * kPiece) return;
    const int groups_left = ceil_div(side.matrix.length, F::kGroup) - uint(span_k) / F::kGroup;
    const int bytes = min(kSpanBytes, groups_left * int(sizeof(Stored)));
    const int lines = min(kLines, side.lines_left());
#pragma unroll 1
    for (int index = copier / kLanes; index < lines; index += S::kCopiers / kLanes) {
      const Line<F> line = side.line(index);
      const int ahead = at - skew(size_t(line.scales), span_k);
      const int present = max(0, min(kPiece, bytes - ahead));
      const long offset = long(line.scale_index(span_k) * sizeof(Stored)) +
                          long(ahead) * (F::kBlockScaled ? line.group_stride : 1);
      const auto put = [&](uint to, const Stored* from) {
        hopper::copy_async<kPiece>(to + index * kStride + at,
                                   reinterpret_cast<const uchar*>(from) + offset, present);
      };
      put(buffer, line.scales);
      if (F::kHasBias) put(buffer + kBiasesAt, line.biases);
    }
  }
};

// Rows of x, in blocks 64 deep whose 16-byte pieces are swizzled as the matrix units expect.
template <typename S, int Depth>
struct RowStream {
  static constexpr int kBytes = S::kRows * Depth * sizeof(typename S::X);
  static constexpr int kSpacing = S::kCopiers / 8;
  static constexpr int kTurns = S::kRows / kSpacing;
  static_assert(kSpacing % 8 == 0 && S::kRows % kSpacing == 0, "whole turns, all swizzled alike");

  // A warp copies four rows a turn, and its lanes look up eight turns' rows at once.
  static constexpr int kLookups = ceil_div(kTurns, 8);
  // Skipping rows takes a branch, which is worth it only for several turns at a time.
  static constexpr int kTurnsPerCheck = kTurns > 6 ? 3 : 1;

  struct Lookup {
    int slots[kLookups];
  };

  uint copier;
  int rows;
  int sources[kTurns];

  // Does not wait for what it loads. Rows past the tile repeat its last one.
  MOE_FUNC static Lookup look_up(const Schedule& schedule, TilePlace place, uint copier) {
    Lookup found;
    MOE_UNROLL
    for (int i = 0; i < kLookups; i++) {
      const int row = (8 * i + copier % 8) * kSpacing + copier / 8;
      found.slots[i] =
          place.rows != 0 ? schedule.slot(place.first_row + min(row, place.rows - 1)) : 0;
    }
    return found;
  }

  MOE_FUNC RowStream(const Slots& slots, Lookup found, int rows, uint copier)
      : copier(copier), rows(rows) {
    MOE_UNROLL
    for (int& slot : found.slots) slot = slots.x_row(slot);
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      sources[turn] = __shfl_sync(~0u, found.slots[turn / 8], turn % 8, 8);
    }
  }

  // Whatever is in the rows past the tile only reaches sums that are never stored.
  MOE_FUNC void copy(const typename S::X* x, int length, int first_k, uint stage) const {
    const uint piece = copier % 8;
    const uint to = stage + copier / 8 * 128 + (piece ^ (copier / 8 % 8)) * 16;
    x = hopper::kept(x + uint(first_k + 8 * piece));
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      if (turn != 0 && turn % kTurnsPerCheck == 0 && turn * kSpacing >= rows) break;
      const auto* from = hopper::strided(x, sources[turn], length);
      MOE_UNROLL
      for (int block = 0; block < Depth / 64; block++) {
        const bool in_k = !S::kRagged || first_k + 64 * block + 8 * piece < length;
        hopper::copy_async<16>(to + (block * S::kRows + turn * kSpacing) * 128, from + 64 * block,
                               in_k ? 16 : 0);
      }
    }
  }
};

}  // namespace moe
