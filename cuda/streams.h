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
  using Format = F;
  static constexpr int kStep = Step;

  Matrix<F> matrix;
  int first;

  MOE_FUNC Line<F> line(int index) const { return matrix.line(first + index * Step); }
  MOE_FUNC int lines_left() const { return (matrix.lines - first + Step - 1) / Step; }
};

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
  static constexpr int kTurns = ceil_div(S::kRows, kSpacing);

  uint copier;
  int sources[kTurns];

  template <typename P>
  MOE_FUNC RowStream(const Job<P>& job, TilePlace place, uint copier) : copier(copier) {
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const int row = turn * kSpacing + copier / 8;
      sources[turn] = row < place.rows ? job.schedule.slot(place.first_row + row) : -1;
    }
    MOE_UNROLL
    for (int& source : sources) source = source < 0 ? -1 : job.schedule.slots.x_row(source);
  }

  // Rows past the tile stay as they are: they only reach sums that are never stored.
  template <typename P>
  MOE_FUNC void copy(const Job<P>& job, int first_k, uint stage) const {
    const uint piece = copier % 8;
    const auto* x = job.x + uint(first_k + 8 * piece);
    const uint to = stage + copier / 8 * 128 + (piece ^ (copier / 8 % 8)) * 16;
    MOE_UNROLL
    for (int turn = 0; turn < kTurns; turn++) {
      const auto* from = hopper::strided(x, sources[turn], job.p.inner);
      MOE_UNROLL
      for (int block = 0; block < Depth / 64; block++) {
        const bool present = !S::kRagged || first_k + 64 * block + 8 * piece < job.p.inner;
        hopper::copy_async<16>(
            (to ^ turn * kSpacing % 8 * 16) + (block * S::kRows + turn * kSpacing) * 128,
            from + 64 * block, present ? 16 : 0, sources[turn] >= 0);
      }
    }
  }
};

}  // namespace moe
