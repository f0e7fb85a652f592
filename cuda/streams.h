// The Hopper loop's operands on their way through shared memory. `Threads` threads do the copying,
// and `copier` is a thread's number among them.
#pragma once

#include "cuda/hopper.h"
#include "cuda/pairs.h"
#include "metal/product/tile.h"

namespace moe {

// Half of a tile's lines: its gate or its up, or with no gate one half of its columns.
// `LineAlignment` is the power of two, up to 16, that divides the bytes of every line.
template <typename X, typename F, int Lines, int Depth, int Threads, int LineAlignment>
struct WeightStream {
  using Decoder = PairDecoder<X, F>;
  static constexpr int kLineBytes = Depth * F::kBits / 8;
  static constexpr int kPiece = kLineBytes % LineAlignment == 0 ? LineAlignment : 8;
  static constexpr int kPiecesPerLine = kLineBytes / kPiece;
  static constexpr int kPieceTurns = ceil_div(Lines * kPiecesPerLine, Threads);
  // An odd number of 16-byte vectors puts eight lines on different banks.
  static constexpr int kStride = (ceil_div(kLineBytes, 16) | 1) * 16;
  static constexpr int kGroup = F::kGroup < Depth ? F::kGroup : Depth;
  static constexpr int kGroups = Depth / kGroup;
  static constexpr int kScaleTurns = ceil_div(Lines * kGroups, Threads);
  static constexpr int kScaleStride = kGroups | 1;
  static constexpr int kScalesAt = Lines * kStride;
  static constexpr int kBytes = kScalesAt + Lines * kScaleStride * sizeof(uint2);
  static_assert(Threads % kGroups == 0, "a thread keeps to one group of each step");

  uint copier;
  int length;
  const uchar* codes[kPieceTurns];
  Line<F> scale_lines[kScaleTurns];
  StoredScale<F> scales[kScaleTurns];

  // Lines past the matrix repeat its last one, and their sums are never stored.
  MOE_FUNC WeightStream(Matrix<F> matrix, int first_line, uint copier)
      : copier(copier), length(matrix.length) {
    const auto line = [&](int index) {
      return matrix.line(min(first_line + index, matrix.lines - 1));
    };
    MOE_UNROLL
    for (int turn = 0; turn < kPieceTurns; turn++) {
      const uint piece = turn * Threads + copier;
      codes[turn] =
          hopper::kept(line(piece / kPiecesPerLine).codes + piece % kPiecesPerLine * kPiece);
    }
    MOE_UNROLL
    for (int turn = 0; turn < kScaleTurns; turn++) {
      Line<F>& own = scale_lines[turn] = line((turn * Threads + copier) / kGroups);
      own.scales = hopper::kept(own.scales);
      if (F::kHasBias) own.biases = hopper::kept(own.biases);
    }
  }

  MOE_FUNC void copy_codes(int first_k, uint stage) const {
    const uint first_byte = uint(first_k) / 8 * F::kBits;
    const uint bytes_left = uint(length - first_k) / 8 * F::kBits;
    MOE_UNROLL
    for (int turn = 0; turn < kPieceTurns; turn++) {
      const uint piece = turn * Threads + copier;
      if ((turn + 1) * Threads > Lines * kPiecesPerLine && piece >= Lines * kPiecesPerLine)
        continue;
      const uint within = piece % kPiecesPerLine * kPiece;
      hopper::copy_async<kPiece>(stage + piece / kPiecesPerLine * kStride + within,
                                 codes[turn] + first_byte, within < bytes_left);
    }
  }

  MOE_FUNC bool has_scale(int turn) const {
    return (turn + 1) * Threads <= Lines * kGroups || turn * Threads + copier < Lines * kGroups;
  }

  // Scales are too small and too loosely aligned to copy, so they wait a step in registers.
  MOE_FUNC void fetch_scales(int first_k) {
    const int k = first_k + copier % kGroups * kGroup;
    MOE_UNROLL
    for (int turn = 0; turn < kScaleTurns; turn++) {
      scales[turn] = {};
      if (has_scale(turn) && k < length) scales[turn] = scale_lines[turn].stored_scale(k);
    }
  }

  MOE_FUNC void store_scales(uchar* stage) const {
    uint2* to = reinterpret_cast<uint2*>(stage + kScalesAt) + copier / kGroups * kScaleStride +
                copier % kGroups;
    MOE_UNROLL
    for (int turn = 0; turn < kScaleTurns; turn++) {
      if (has_scale(turn))
        to[turn * Threads / kGroups * kScaleStride] = Decoder::prepare(scales[turn]);
    }
  }

  // Decodes this lane's four pairs out of the 32 weights from `k` on, in its warp's eight lines.
  MOE_FUNC static void decode(const uchar* stage, int k, int side, uint (&weights)[2][4]) {
    const uint index = threadIdx.x / 4;
    const uint2* prepared = reinterpret_cast<const uint2*>(stage + kScalesAt);
    uint words[F::kBits];
    load_words<4 * F::kBits>(stage + index * kStride + k / 8 * F::kBits, words);
    MOE_UNROLL
    for (int eighth = 0; eighth < 4; eighth++) {
      const uint2 scale = prepared[index * kScaleStride + (k + 8 * eighth) / kGroup];
      weights[eighth / 2][eighth % 2 * 2 + side] =
          Decoder::decode(words, eighth, threadIdx.x % 4, scale);
    }
  }
};

// Rows of x, in blocks 64 deep whose 16-byte pieces are swizzled as the matrix units expect.
template <typename X, int Rows, int Depth, int Threads>
struct RowStream {
  static constexpr int kSpacing = Threads / 8;
  static constexpr int kTurns = ceil_div(Rows, kSpacing);

  uint copier;
  int rows;
  int length;
  const X* sources[kTurns];

  template <typename P>
  MOE_FUNC RowStream(const Tile<P>& tile, uint copier)
      : copier(copier), rows(tile.rows), length(tile.inner) {
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const int row = min(turn * kSpacing + int(copier / 8), rows - 1);
      sources[turn] = hopper::kept(tile.x_row(row) + copier % 8 * 8);
    }
  }

  // Rows past the tile stay as they are: they only reach sums that are never stored.
  MOE_FUNC void copy(int first_k, uint stage) const {
    const uint piece = copier % 8;
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const uint row = turn * kSpacing + copier / 8;
      if (row >= rows) continue;
      const X* from = sources[turn] + uint(first_k);
      MOE_UNROLL
      for (int block = 0; block < Depth / 64; block++) {
        hopper::copy_async<16>(stage + (block * Rows + row) * 128 + (piece ^ (row % 8)) * 16,
                               from + 64 * block, first_k + 64 * block + 8 * piece < length);
      }
    }
  }
};

}  // namespace moe
