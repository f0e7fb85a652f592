// One expert's quantized matrix, read where it lies.
#pragma once

#include "metal/matmul/formats.h"

namespace moe {

// A scale as it was loaded, so that nothing waits for the load until the scale is needed. Each part
// has a word to itself, since packing two into a register would wait as well.
template <typename F>
struct StoredScale {
  uint factor;
  uint bias;

  MOE_FUNC Scale widen() const thread {
    using Stored = typename F::Stored;
    return Scale{widened<Stored>(factor), F::kHasBias ? widened<Stored>(bias) : 0.0f};
  }
};

// One packed weight row of a matrix.
template <typename F>
struct WeightRow {
  const device uchar* codes;
  const device typename F::Stored* scales;
  const device typename F::Stored* biases;
  int group_stride;

  template <int Count>
  MOE_FUNC void load(int position, thread uint* words) const thread {
    load_words<Count * F::kBits / 8>(codes + uint(position) / 8 * F::kBits, words);
  }

  MOE_FUNC uint scale_index(int position) const thread {
    const uint group = uint(position) / F::kGroup;
    return F::kBlockScaled ? group * uint(group_stride) : group;
  }

  MOE_FUNC StoredScale<F> stored_scale(int position) const thread {
    const uint at = scale_index(position);
    return StoredScale<F>{load_bits(scales + at), F::kHasBias ? load_bits(biases + at) : 0u};
  }

  MOE_FUNC Scale scale(int position) const thread { return stored_scale(position).widen(); }
};

// What turns a column's dot product into its projection.
struct Finish {
  float factor;
  float bias;

  MOE_FUNC float of(float sum) const thread { return fma(sum, factor, bias); }
  // For a sum that is split between lanes, of which one adds the bias.
  MOE_FUNC float share(float sum, bool adds_bias) const thread {
    return fma(sum, factor, adds_bias ? bias : 0.0f);
  }
};

// The arrays of one projection, for all experts.
struct Projection {
  const device uchar* codes;
  const device uchar* scales;
  const device uchar* biases;
  const device uchar* bias;
  const device float* global_scale;
  MatrixParams p;
};

template <typename F>
struct Matrix {
  Projection all;
  int expert;
  int w_rows;
  int length;

  MOE_FUNC WeightRow<F> w_row(int index) const thread {
    using Stored = typename F::Stored;
    const size_t row_in_all = size_t(expert) * size_t(w_rows) + size_t(index);
    const int scale_row = F::kBlockScaled ? index / all.p.rows_per_scale : index;
    const size_t scale =
        size_t(expert) * size_t(all.p.expert_stride) + size_t(scale_row * all.p.row_stride);
    return WeightRow<F>{all.codes + row_in_all * size_t(length / 8 * F::kBits),
                        reinterpret_cast<const device Stored*>(all.scales) + scale,
                        reinterpret_cast<const device Stored*>(all.biases) + scale,
                        all.p.group_stride};
  }

  // A matrix whose weight rows are not the output's columns has no bias.
  MOE_FUNC Finish finish(int column) const thread {
    Finish result{1.0f, 0.0f};
    const size_t at = size_t(expert) * size_t(w_rows) + size_t(column);
    if (all.p.has_global_scale != 0) {
      result.factor =
          F::kBlockScaled ? all.global_scale[at] : all.global_scale[expert] / kGlobalScaleUnit;
    }
    if (all.p.bias_type != Element::none) {
      result.bias = read_float(all.bias, all.p.bias_type, at);
    }
    return result;
  }
};

// What a matmul is specialised on. With no gate, `GateFormat` repeats `UpFormat`.
template <typename XType, typename OutType, typename UpFormat, typename GateFormat, bool Gated,
          Activation Kind, bool Transpose>
struct Matmul {
  using X = XType;
  using Out = OutType;
  using Up = UpFormat;
  using Gate = GateFormat;
  static MOE_CONSTANT bool kGated = Gated;
  static MOE_CONSTANT bool kTranspose = Transpose;
  // Weight rows that one output column takes.
  static MOE_CONSTANT int kProjections = Gated ? 2 : 1;
  // The longest run of codes that suits both formats.
  static MOE_CONSTANT int kPack = Up::kPack < Gate::kPack ? Up::kPack : Gate::kPack;

  template <typename Math = ShaderMath>
  MOE_FUNC static Out output(float gate, float up, ActivationParams p) {
    return static_cast<Out>(activate<Kind, Math>(Gated ? gate : up, Gated ? up : 1.0f, p));
  }

  template <typename F>
  MOE_FUNC static Matrix<F> matrix(Projection all, int expert, int K, int columns) {
    return Matrix<F>{all, expert, Transpose ? columns : K, Transpose ? K : columns};
  }

  // The host pads rows of x to 16 elements, which only matters when weight rows are not columns.
  MOE_FUNC static const device X* row_of(const device X* x, int row, int K) {
    return x + size_t(row) * size_t((K + 15) & ~15);
  }
};

}  // namespace moe
