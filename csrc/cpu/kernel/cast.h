// One region of a cast, a row of floats at a time.
#pragma once

#include "csrc/cpu/cast.h"
#include "csrc/cpu/kernel/elements.h"
#include "csrc/cpu/kernel/vector_math.h"

namespace moe::cpu {
namespace {

struct ScalarMath {
  static MOE_INLINE float divide(float top, float bottom) { return top / bottom; }
};

// With room for a vector that starts at any of its columns.
float* reserve_row(Scratch& scratch, Scratch::Use use, int width) {
  return static_cast<float*>(scratch.reserve(use, (width + 2 * kLanes) * sizeof(float)));
}

// May write up to a vector past the end, so a row is filled from left to right.
MOE_INLINE void fill(float* target, int count, float value) {
  for (int i = 0; i < count; i += kLanes) store(target + i, splat(value));
}

MOE_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

template <int Distance = kLanes / 2>
MOE_INLINE float largest_lane(Floats values) {
  if constexpr (Distance == 0) {
    return values[0];
  } else {
    Floats other = values;
    exchange<Distance>(values, other);
    return largest_lane<Distance / 2>(larger(values, other));
  }
}

MOE_INLINE float largest_of(const float* values, int count) {
  if (count == 1) return values[0];
  Floats largest{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) largest = larger(largest, load<Floats>(values + i));
  if (i < count) largest = larger(largest, keep_first(load<Floats>(values + i), count - i));
  return largest_lane(largest);
}

void read_columns(const Cast& cast, int64_t source, int left, int count, float* values) {
  const int width = cast.params.columns * (cast.gated ? 2 : 1);
  if (cast.x_type != Element::e4m3) {
    return widen(values, cast.x, cast.x_type, source * width + left, count);
  }
  const float* scales = cast.x_scales + source * divide_up(width, kInputGroup);
  for (int at = 0, run; at < count; at += run) {
    const int column = left + at;
    run = lesser(count - at, kInputGroup - column % kInputGroup);
    widen(values + at, cast.x, cast.x_type, source * width + column, run);
    const float scale = scales[column / kInputGroup];
    for (int i = at; i < at + run; i += kLanes) store(values + i, load<Floats>(values + i) * scale);
  }
}

void read_row(const Cast& cast, int row, Region region, float* values, float* up) {
  const int width = region.right - region.left;
  const int source = source_row(cast.table, row, cast.params);
  if (source < 0) return fill(values, width, 0.0f);
  read_columns(cast, source, region.left, width, values);
  if (!cast.gated) return;
  read_columns(cast, source, cast.params.columns + region.left, width, up);
  for (int i = 0; i < width; i += kLanes) {
    store(values + i, swiglu<VectorMath>(load<Floats>(values + i), load<Floats>(up + i)));
  }
}

void raise_maxima(float* maxima, const float* values, int width, bool is_first) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats size = Floats(load<Words>(values + i) & 0x7FFFFFFF);
    const Floats finite = size < __builtin_inff() ? size : Floats{};
    store(maxima + i, is_first ? finite : larger(load<Floats>(maxima + i), finite));
  }
}

void encode_row(uint8_t* codes, const float* values, const float* multipliers, int width) {
  const auto encoded = [&](int i) MOE_LAMBDA {
    return to_e4m3<Words>(load<Floats>(values + i) * load<Floats>(multipliers + i));
  };
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) store_low_bytes(codes + i, encoded(i));
  if (i == width) return;
  uint8_t last[kLanes];
  store_low_bytes(last, encoded(i));
  std::memcpy(codes + i, last, width - i);
}

void cast_region(const Cast& cast, Region region, Scratch& scratch) {
  const CastParams p = cast.params;
  const int width = region.right - region.left;
  float* values = reserve_row(scratch, Scratch::x, width);
  float* up = reserve_row(scratch, Scratch::up, width);
  float* maxima = reserve_row(scratch, Scratch::row, width);
  float* multipliers = reserve_row(scratch, Scratch::scales, width);
  const bool measures = p.stage != CastStage::encode;

  for (int top = region.top, bottom; top < region.bottom; top = bottom) {
    bottom = top + lesser(p.part_rows, region.bottom - top);
    for (int row = top; measures && row < bottom; ++row) {
      read_row(cast, row, region, values, up);
      raise_maxima(maxima, values, width, row == top);
    }

    int64_t index =
        top / p.block_rows * divide_up(p.columns, p.block_columns) + region.left / p.block_columns;
    const bool writes_scales = top % p.block_rows == 0;
    for (int at = 0, count; at < width; at += count, ++index) {
      count = lesser(p.block_columns, width - at);
      const float largest = measures ? largest_of(maxima + at, count) : cast.maxima[index];
      const BlockScale block = block_scale<ScalarMath>(largest, p.round_scales);
      if (writes_scales) cast.scales[index] = p.stage == CastStage::measure ? largest : block.scale;
      fill(multipliers + at, count, block.multiplier);
    }
    if (p.stage == CastStage::measure) continue;

    for (int row = top; row < bottom; ++row) {
      if (!measures || bottom - top > 1) read_row(cast, row, region, values, up);
      encode_row(cast.codes + int64_t(row) * p.columns + region.left, values, multipliers, width);
    }
  }
}

void cast_back_region(const CastBack& cast, Region region, Scratch& scratch) {
  const CastBackParams p = cast.params;
  const int width = region.right - region.left;
  float* values = reserve_row(scratch, Scratch::x, width);
  float* scales = reserve_row(scratch, Scratch::scales, width);
  if (p.blocks_across == 0) fill(scales, width, 1.0f);

  for (int row = region.top; row < region.bottom; ++row) {
    if (p.blocks_across != 0 && (row == region.top || row % p.block_rows == 0)) {
      int64_t index = int64_t(row / p.block_rows) * p.blocks_across + region.left / p.block_columns;
      for (int at = 0, count; at < width; at += count, ++index) {
        count = lesser(p.block_columns, width - at);
        fill(scales + at, count, cast.scales[index]);
      }
    }
    const int64_t first = int64_t(row) * p.columns + region.left;
    widen(values, cast.codes, Element::e4m3, first, width);
    for (int i = 0; i < width; i += kLanes) {
      store(values + i, load<Floats>(values + i) * load<Floats>(scales + i));
    }
    narrow(cast.out, cast.out_type, first, values, width);
  }
}

}  // namespace
}  // namespace moe::cpu
