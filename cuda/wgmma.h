// The cuda engine on Hopper. Packed codes and rows of x stream through shared memory, and weights
// are decoded into registers. The weights are wgmma's tall operand, so a tile can be as few as
// eight rows of x.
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
  using Stored = typename F::Stored;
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

  Matrix<F> matrix;
  int first_line;
  Stored scales[kScaleTurns];
  Stored biases[kScaleTurns];

  // Lines past the matrix repeat its last one, and their sums are never stored.
  MOE_FUNC Line<F> line(int index) const {
    return matrix.line(min(first_line + index, matrix.lines - 1));
  }

  MOE_FUNC void copy_codes(int first_k, uint stage) const {
    MOE_UNROLL
    for (int turn = 0; turn < kPieceTurns; turn++) {
      const uint piece = turn * Threads + threadIdx.x;
      if (Lines * kPiecesPerLine % Threads != 0 && piece >= Lines * kPiecesPerLine) continue;
      const uint index = piece / kPiecesPerLine;
      const uint within = piece % kPiecesPerLine * kPiece;
      const uint byte = uint(first_k) / 8 * F::kBits + within;
      const bool present = byte < uint(matrix.length) / 8 * F::kBits;
      hopper::copy_async<kPiece>(stage + index * kStride + within,
                                 line(index).codes + (present ? byte : 0), present);
    }
  }

  // Scales are too small and too loosely aligned to copy, so they wait a step in registers.
  MOE_FUNC void fetch_scales(int first_k) {
    MOE_UNROLL
    for (int turn = 0; turn < kScaleTurns; turn++) {
      const uint item = turn * Threads + threadIdx.x;
      const int k = first_k + item % kGroups * kGroup;
      if (item >= Lines * kGroups || k >= matrix.length) continue;
      const Line<F> source = line(item / kGroups);
      scales[turn] = source.scales[source.scale_index(k)];
      if (F::kHasBias) biases[turn] = source.biases[source.scale_index(k)];
    }
  }

  MOE_FUNC void store_scales(int first_k, uchar* stage) const {
    MOE_UNROLL
    for (int turn = 0; turn < kScaleTurns; turn++) {
      const uint item = turn * Threads + threadIdx.x;
      if (item >= Lines * kGroups) continue;
      Scale scale{0.0f, 0.0f};
      if (first_k + int(item % kGroups) * kGroup < matrix.length) {
        scale = Scale{widened(scales[turn]), F::kHasBias ? widened(biases[turn]) : 0.0f};
      }
      uint2* to = reinterpret_cast<uint2*>(stage + kScalesAt);
      to[item / kGroups * kScaleStride + item % kGroups] = Decoder::prepare(scale);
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

// One warpgroup per 64 lines. `Bytes` of shared memory hold as many steps along K as fit.
template <typename X, int Rows, int Lines, int Depth, int Bytes, int LineAlignment>
struct WgmmaEngine {
  static constexpr int kRows = Rows;
  static constexpr int kLines = Lines;
  static constexpr int kThreads = 2 * Lines;
  static constexpr int kStagedVectors = 1;
  static constexpr int kSwizzleBytes = 1024;
  static constexpr int kXBytes = Rows * Depth * sizeof(X);
  static_assert(Depth % 64 == 0 && Lines % 64 == 0, "whole swizzled rows and warpgroups");

  template <typename F>
  using Stream = WeightStream<X, F, Lines / 2, Depth, kThreads, LineAlignment>;

  template <typename P>
  MOE_FUNC static void run(const Tile<P>& tile, uint4*, int, int) {
    extern __shared__ uint4 dynamic_memory[];
    uchar* memory = reinterpret_cast<uchar*>(dynamic_memory);
    memory += -uint(__cvta_generic_to_shared(memory)) % kSwizzleBytes;
    // An expert's last tile is usually short, and shorter products take less time.
    if constexpr (Rows >= 128) {
      if (tile.rows <= Rows / 4) return run_rows<Rows / 4>(tile, memory);
    }
    if constexpr (Rows >= 64) {
      if (tile.rows <= Rows / 2) return run_rows<Rows / 2>(tile, memory);
    }
    run_rows<Rows>(tile, memory);
  }

  // Rows of x for one thread to copy: every `kSpacing`-th, and the same 16 bytes of each 128.
  template <int Count>
  struct RowStream {
    static constexpr int kSpacing = kThreads / 8;
    static constexpr int kTurns = ceil_div(Count, kSpacing);
    const X* rows[kTurns];

    template <typename P>
    MOE_FUNC RowStream(const Tile<P>& tile) {
      MOE_UNROLL
      for (int turn = 0; turn < kTurns; turn++) {
        rows[turn] = tile.x_row(min(turn * kSpacing + int(threadIdx.x / 8), tile.rows - 1));
      }
    }

    // Rows past the tile stay as they are: they only reach sums that are never stored.
    MOE_FUNC void copy(int first_k, int inner, int tile_rows, uint stage) const {
      const uint piece = threadIdx.x % 8;
      MOE_UNROLL
      for (int turn = 0; turn < kTurns; turn++) {
        const uint row = turn * kSpacing + threadIdx.x / 8;
        if (row >= tile_rows) continue;
        MOE_UNROLL
        for (int block = 0; block < Depth / 64; block++) {
          const int k = first_k + 64 * block + 8 * piece;
          hopper::copy_async<16>(stage + (block * Rows + row) * 128 + (piece ^ (row % 8)) * 16,
                                 rows[turn] + (k < inner ? k : 0), k < inner);
        }
      }
    }
  };

  template <int Count, typename P>
  MOE_FUNC static void run_rows(const Tile<P>& tile, uchar* memory) {
    using First = Stream<typename P::Gate>;
    using Second = Stream<typename P::Up>;
    constexpr int kWeightBytes = First::kBytes + Second::kBytes;
    constexpr int kStages = (Bytes - kSwizzleBytes) / (kXBytes + kWeightBytes);
    // With room to spare, a step's last products run on into the next step.
    constexpr int kInUse = Rows >= 64 && kStages >= 4 ? 2 : 1;
    constexpr int kAhead = kStages - kInUse;
    static_assert(kAhead >= 1, "too little shared memory for this tile");

    uchar* weights = memory + kStages * kXBytes;
    const uint x_address = __cvta_generic_to_shared(memory);
    const uint weights_address = x_address + kStages * kXBytes;
    First first{tile.gate, tile.first_column};
    if constexpr (!P::kGated) first.matrix = tile.up;
    Second second{tile.up, tile.first_column + (P::kGated ? 0 : Lines / 2)};
    const RowStream<Count> rows(tile);

    const auto start_copies = [&](int first_k, int stage) {
      if (first_k < tile.inner) {
        first.copy_codes(first_k, weights_address + stage * kWeightBytes);
        second.copy_codes(first_k, weights_address + stage * kWeightBytes + First::kBytes);
        rows.copy(first_k, tile.inner, tile.rows, x_address + stage * kXBytes);
      }
      hopper::commit_copies();
    };
    const auto pass_scales = [&](int first_k, int stage) {
      first.store_scales(first_k, weights + stage * kWeightBytes);
      second.store_scales(first_k, weights + stage * kWeightBytes + First::kBytes);
      first.fetch_scales(first_k + Depth);
      second.fetch_scales(first_k + Depth);
    };

    first.fetch_scales(0);
    second.fetch_scales(0);
#pragma unroll 1
    for (int stage = 0; stage < kAhead; stage++) start_copies(stage * Depth, stage);
    pass_scales(0, 0);

    float sums[Count / 2] = {};
    hopper::pin(sums);
    uint decoded[2][2][4];
    int stage = 0;
#pragma unroll 1
    for (int first_k = 0; first_k < tile.inner; first_k += Depth) {
      hopper::await_copies<kAhead - 1>();
      __syncthreads();
      const int next = stage + 1 == kStages ? 0 : stage + 1;
      const uchar* codes = weights + stage * kWeightBytes;
      const unsigned long x = hopper::swizzled_rows(x_address + stage * kXBytes);

      // Two sets of registers: one is decoded while the matrix units read the other.
      MOE_UNROLL
      for (int k = 0; k < Depth; k += 32) {
        auto& own = decoded[k / 32 % 2];
        First::decode(codes, k, 0, own);
        Second::decode(codes + First::kBytes, k, 1, own);
        hopper::begin_products();
        hopper::multiply<X, Count>(sums, own[0], x + (k / 64 * Rows * 128 + k % 64 * 2) / 16);
        hopper::multiply<X, Count>(sums, own[1], x + (k / 64 * Rows * 128 + k % 64 * 2 + 32) / 16);
        hopper::commit_products();
        if (k == 0) {
          pass_scales(first_k + Depth, next);
          start_copies(first_k + kAhead * Depth, (stage + kAhead) % kStages);
        }
        hopper::await_products<1>();
      }
      if (kInUse == 1) hopper::await_products<0>();
      stage = next;
    }
    hopper::await_products<0>();
    hopper::pin(sums);
    __syncthreads();
    store<Count>(tile, sums, memory);
  }

  // A lane holds one column of many rows, so the tile turns in shared memory on its way out.
  template <int Count, typename P>
  MOE_FUNC static void store(const Tile<P>& tile, const float (&sums)[Count / 2], uchar* memory) {
    using Out = typename P::Out;
    constexpr int kColumns = Lines / P::kSides;
    constexpr int kPerVector = 16 / sizeof(Out);
    constexpr int kStride = kColumns + kPerVector;
    static_assert(Rows * kStride * sizeof(Out) <= Bytes - kSwizzleBytes,
                  "no room to turn the tile");
    Out* turned = reinterpret_cast<Out*>(memory);

    const int column = threadIdx.x / 4;
    const int other = P::kGated ? column : column + Lines / 2;
    const int last = tile.columns - 1;
    const Finish second = tile.up.finish(min(tile.first_column + other, last));
    const Finish first = P::kGated ? tile.gate.finish(min(tile.first_column + column, last))
                                   : tile.up.finish(min(tile.first_column + column, last));
    MOE_UNROLL
    for (int i = 0; i < Count / 4; i++) {
      const int index = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      Out* row = turned + index * kStride;
      const float upper = first.of(sums[i / 2 * 4 + i % 2]) * tile.row_factor(index);
      const float lower = second.of(sums[i / 2 * 4 + i % 2 + 2]) * tile.row_factor(index);
      row[other] = P::output(upper, lower, tile.activation);
      if (!P::kGated) row[column] = P::output(0.0f, upper, tile.activation);
    }
    __syncthreads();

    const int width = min(kColumns, tile.columns - tile.first_column);
    constexpr int kAcross = kColumns / kPerVector;
    const int at = threadIdx.x % kAcross * kPerVector;
    if (at >= width) return;
    for (int row = threadIdx.x / kAcross; row < tile.rows; row += kThreads / kAcross) {
      const Out* from = turned + row * kStride + at;
      Out* to = tile.out_row(row) + at;
      if (tile.columns % kPerVector == 0) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
        for (int i = 0; i < min(kPerVector, width - at); i++) to[i] = from[i];
      }
    }
  }
};

}  // namespace moe
