// The kernels that csrc/cpu/gradient.h declares.
#pragma once

#include "csrc/cpu/gradient.h"
#include "csrc/cpu/kernel/vector_math.h"
#include "csrc/cpu/kernel/weight_rows.h"
#include "portable/dual.h"

namespace moe::cpu {
namespace {

// In place: `first` and `second` become their gradients, and `given` the hidden row. Returns the
// gradient of the weight.
template <typename Function>
float differentiate_row(const ActivationGradient& job, float weight, float* first, float* second,
                        float* given) {
  const ActivationGradientParams p = job.params;
  Floats dots{};
  for (int column = 0; column < p.columns; column += kLanes) {
    const Floats up = job.is_gated ? load<Floats>(second + column) : splat(1.0f);
    const Dual<Floats> hidden =
        with_slopes<Function, VectorMath>(load<Floats>(first + column), up, p.activation);
    const Floats unweighted = load<Floats>(given + column);
    dots += unweighted * hidden.value;
    store(first + column, weight * unweighted * hidden.by_gate);
    store(second + column, weight * unweighted * hidden.by_up);
    store(given + column, hidden.value);
  }
  float dot = 0;
  for (int lane = 0; lane < kLanes; ++lane) dot += dots[lane];
  return dot;
}

#define MOE_ROW_FUNCTION(name) differentiate_row<activation::name>,
constexpr float (*kDifferentiateRow[])(const ActivationGradient&, float, float*, float*,
                                       float*) = {MOE_ACTIVATIONS(MOE_ROW_FUNCTION)};
#undef MOE_ROW_FUNCTION

void activation_gradient(const ActivationGradient& job, int first_slot, int end_slot,
                         Scratch& scratch) {
  const int64_t columns = job.params.columns, plane = job.params.slots * columns;
  const int64_t width = job.is_gated ? 2 * columns : columns;
  float* first = reserve<float>(scratch, Scratch::row, 3 * columns);
  float *second = first + columns, *given = second + columns;
  for (int slot = first_slot; slot < end_slot; ++slot) {
    const int64_t at = slot * columns;
    widen(first, job.projected, job.type, slot * width, width);
    widen(given, job.unweighted, job.type, at, columns);
    job.for_weights[slot] = kDifferentiateRow[int(job.activation)](
        job, routing_weight(job.weights, job.params.weight_type, slot), first, second, given);
    narrow(job.planes, job.type, kHiddenPlane * plane + at, given, columns);
    narrow(job.planes, job.type, (job.is_gated ? kGatePlane : kUpPlane) * plane + at, first,
           columns);
    if (job.is_gated) narrow(job.planes, job.type, kUpPlane * plane + at, second, columns);
  }
}

// Both operands are widened in blocks of this many slots, and of this many columns of `thin`.
constexpr int kOuterBlock = 64;
constexpr int kOuterDown = 4, kOuterAcross = kRegisters / 8;

// Adds a register tile: kOuterDown columns of `thin` times kOuterAcross vectors of `wide`.
MOE_INLINE void add_outer_tile(const float* thin, Sums wide, int rows, Sums totals) {
  Floats tile[kOuterDown][kOuterAcross];
  const auto for_each_sum = [&](auto body) MOE_LAMBDA {
    MOE_UNROLL
    for (int i = 0; i < kOuterDown; ++i) {
      MOE_UNROLL
      for (int v = 0; v < kOuterAcross; ++v) body(i, v * kLanes, tile[i][v]);
    }
  };
  for_each_sum([](int, int, Floats& sum) MOE_LAMBDA { sum = Floats{}; });
  for (int row = 0; row < rows; ++row, thin += kOuterBlock) {
    for_each_sum([&](int i, int column, Floats& sum)
                     MOE_LAMBDA { sum += thin[i] * load<Floats>(wide.at(row, column)); });
  }
  for_each_sum([&](int i, int column, Floats& sum) MOE_LAMBDA {
    store(totals.at(i, column), load<Floats>(totals.at(i, column)) + sum);
  });
}

void write_outer_sums(const OuterSums& job, OuterShare share, int first_thin, int count,
                      Sums totals, Scratch& scratch) {
  const OuterSumsParams& p = job.params;
  const int64_t start = int64_t(share.expert) * p.thin * p.wide;
  if (!p.is_transposed) {
    for (int i = 0; i < count; ++i) {
      const int64_t at = start + int64_t(first_thin + i) * p.wide + share.first_column;
      narrow(job.out, job.out_type, at, totals.at(i, 0), share.columns);
    }
    return;
  }
  float* turned = reserve<float>(scratch, Scratch::by_group, share.columns * count + kLanes);
  for (int column = 0; column < share.columns; ++column) {
    for (int i = 0; i < count; ++i) turned[column * count + i] = *totals.at(i, column);
  }
  // Whole rows of the result lie end to end.
  const int run = count == p.thin ? share.columns : 1;
  for (int column = 0; column < share.columns; column += run) {
    const int64_t at = start + int64_t(share.first_column + column) * p.thin + first_thin;
    narrow(job.out, job.out_type, at, turned + column * count, run * count);
  }
}

void outer_sums(const OuterSums& job, OuterShare share, Scratch& scratch) {
  const OuterSumsParams& p = job.params;
  const int padded = round_up(share.columns, kOuterAcross * kLanes), stride = padded + kLanes;
  const Sums wide{reserve<float>(scratch, Scratch::x, kOuterBlock * stride), stride};
  const Sums totals{reserve<float>(scratch, Scratch::totals, kOuterBlock * stride), stride};
  float* thin = reserve<float>(scratch, Scratch::row, kOuterBlock * kOuterBlock);
  for (int first_thin = 0; first_thin < p.thin; first_thin += kOuterBlock) {
    const int count = lesser(kOuterBlock, p.thin - first_thin);
    std::memset(totals.values, 0, sizeof(float) * round_up(count, kOuterDown) * stride);
    for (int first_row = 0; first_row < share.rows; first_row += kOuterBlock) {
      const int rows = lesser(kOuterBlock, share.rows - first_row);
      for (int row = 0; row < rows; ++row) {
        const int64_t slot = share.slots[first_row + row];
        widen(wide.at(row, 0), job.wide, job.wide_type,
              slot / p.slots_per_wide_row * p.wide + share.first_column, share.columns);
        for (int at = round_up(share.columns, kLanes); at < padded; at += kLanes) {
          store(wide.at(row, at), Floats{});
        }
        float* own = thin + row * kOuterBlock;
        widen(own, job.thin, job.thin_type, slot * p.thin_stride + p.first_thin + first_thin,
              count);
        const float factor = p.scale * routing_weight(job.weights, p.weight_type, slot);
        for (int i = 0; i < count; i += kLanes) store(own + i, factor * load<Floats>(own + i));
      }
      for (int column = 0; column < padded; column += kOuterAcross * kLanes) {
        for (int i = 0; i < count; i += kOuterDown) {
          add_outer_tile(thin + i, wide.from(0, column), rows, totals.from(i, column));
        }
      }
    }
    write_outer_sums(job, share, first_thin, count, totals, scratch);
  }
}

}  // namespace
}  // namespace moe::cpu
