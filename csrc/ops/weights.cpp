#include "csrc/ops/weights.h"

#include "csrc/ops/checks.h"
#include "mlx/ops.h"

namespace moe {
namespace {

constexpr int kPack = 16;

struct Mode {
  std::string_view name;
  Format format;  // Affine's is only a default.
};

constexpr Mode kModes[] = {{"affine", {Code::integer, 4, 64, Element::none}},
                           {"mxfp4", {Code::e2m1, 4, 32, Element::e8m0}},
                           {"mxfp8", {Code::e4m3, 8, 32, Element::e8m0}},
                           {"nvfp4", {Code::e2m1, 4, 16, Element::e4m3}}};

Format checked_format(const WeightNames& names, const Weights& w, std::optional<int> length) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  const Mode* mode = std::find_if(std::begin(kModes), std::end(kModes),
                                  [&](const Mode& known) { return w.mode == known.name; });
  if (mode == std::end(kModes)) {
    refuse(op, prefix, "mode is '", w.mode,
           "', but needs 'affine', 'mxfp4', 'mxfp8', 'nvfp4' or 'fp8'");
  }
  Format format = mode->format;
  if (format.code != Code::integer) {
    if (w.bits.value_or(format.bits) != format.bits) {
      refuse(op, prefix, "bits is ", *w.bits, ", but ", w.mode, " needs ", format.bits);
    }
    if (w.group_size.value_or(format.group) != format.group) {
      refuse(op, prefix, "group_size is ", *w.group_size, ", but ", w.mode, " needs ",
             format.group);
    }
    return format;
  }

  const auto is_width = [](int64_t bits) { return bits >= 1 && bits <= 8 && bits != 7; };
  const auto is_group = [](int64_t size) { return size == 32 || size == 64 || size == 128; };
  if (w.bits && !is_width(*w.bits)) {
    refuse(op, prefix, "bits is ", *w.bits, ", but needs 1, 2, 3, 4, 5, 6 or 8");
  }
  if (w.group_size && !is_group(*w.group_size)) {
    refuse(op, prefix, "group_size is ", *w.group_size, ", but needs 32, 64 or 128");
  }
  // Shapes that imply no format keep the default, and fail the checks of shape.
  if (length && *length > 0 && w.scales.shape(-1) > 0) {
    const int64_t bits = int64_t(w.weight.shape(-1)) * 32 / *length;
    const int group = *length / w.scales.shape(-1);
    if (is_width(bits)) format.bits = int(bits);
    if (is_group(group)) format.group = group;
  }
  format.bits = int(w.bits.value_or(format.bits));
  format.group = int(w.group_size.value_or(format.group));
  return format;
}

void check_scales(const WeightNames& names, Matrix& matrix, const Weights& w, mx::Stream stream) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  mx::Shape shape = w.weight.shape();
  shape.back() = matrix.length / matrix.format.group;
  if (w.scales.shape() != shape) {
    refuse(op, prefix, "scales has shape ", w.scales.shape(), ", but ", prefix, weight,
           " of shape ", w.weight.shape(), " with bits=", matrix.format.bits,
           " and group_size=", matrix.format.group, " needs ", shape);
  }
  const int64_t per_expert = int64_t(matrix.w_rows) * shape.back();
  matrix.params = {.expert_stride = checked_range(op, per_expert, 0, INT_MAX,
                                                  "an expert's count of ", prefix, "scales"),
                   .row_stride = shape.back(),
                   .group_stride = 1,
                   .rows_per_scale = 1};

  if (matrix.format.code != Code::integer) {
    if (w.scales.dtype() != mx::uint8) {
      refuse(op, prefix, "scales has type ", w.scales.dtype(), ", but ", w.mode, " needs uint8");
    }
    if (w.biases) refuse(op, prefix, "biases is given, but ", w.mode, " needs None");
    return;
  }
  if (!w.biases) refuse(op, prefix, "biases is None, but affine needs one for each scale");
  check_shape(op, *w.biases, shape, prefix, "biases");
  const mx::Dtype type = mx::promote_types(w.scales.dtype(), w.biases->dtype());
  check_float(op, type, prefix, "scales");
  if (w.scales.dtype() != type) matrix.scales = mx::astype(w.scales, type, stream);
  if (w.biases->dtype() != type) matrix.biases = mx::astype(*w.biases, type, stream);
  matrix.format.scale = element_of(type);
}

// MLX's own formats: the format, and the count of codes in a weight row.
std::pair<Format, int64_t> checked_packed(const WeightNames& names, const Weights& w,
                                          std::optional<int> length) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  check_axes(op, w.scales, 2, prefix, "scales");
  const Format format = checked_format(names, w, length);
  if (w.block || w.preshuffled) {
    refuse(op, prefix, w.block ? "block is given" : "scales are preshuffled",
           ", which needs mode 'fp8', not '", w.mode, "'");
  }
  if (w.weight.dtype() != mx::uint32) {
    refuse(op, prefix, weight, " has type ", w.weight.dtype(), ", but needs uint32");
  }
  const int64_t row_bits = int64_t(w.weight.shape(-1)) * 32;
  if (row_bits % (format.bits * format.group) != 0) {
    refuse(op, prefix, weight, " has shape ", w.weight.shape(),
           ", but needs rows of whole groups: ", format.group, " codes of ", format.bits,
           " bits each");
  }
  return {format, row_bits / format.bits};
}

std::pair<Format, int64_t> checked_fp8(const WeightNames& names, const Weights& w) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  if (!w.block)
    refuse(op, prefix, "block is None, but fp8 needs one, which ExpertWeights and scaled_mm take");
  check_codes(op, w.weight, prefix, weight);
  const BlockShape block = checked_block(op, *w.block, scales_prefix, "block");
  const int length = w.weight.shape(-1);
  if (block.columns < length && block.columns % kPack != 0) {
    refuse(op, scales_prefix, "block is ", mx::Shape{block.rows, block.columns},
           ", but its second size needs to be a multiple of ", kPack, ", or to cover all ", length,
           " inputs");
  }
  check_block_scales(op, w.scales, w.weight, block, w.preshuffled, scales_prefix, "scales");
  if (w.biases) refuse(op, prefix, "biases is given, but fp8 needs None");
  if (w.bits.value_or(8) != 8) refuse(op, prefix, "bits is ", *w.bits, ", but fp8 needs 8");
  if (w.group_size && *w.group_size != w.block->second) {
    refuse(op, prefix, "group_size is ", *w.group_size, ", but the block needs ", w.block->second);
  }
  // One block along the weight row has no stride, so any group will do.
  const int group = block.columns < length ? block.columns & -block.columns : 128;
  return {{Code::e4m3, 8, group, Element::float32}, length};
}

void locate_block_scales(const WeightNames& names, Matrix& matrix, const Weights& w,
                         mx::Stream stream) {
  const BlockShape block = checked_block(names.op, *w.block, "block");
  const bool has_groups = block.columns < matrix.length;
  if (has_groups && block.columns != matrix.format.group) {
    matrix.scales =
        mx::repeat(w.scales, block.columns / matrix.format.group, w.preshuffled ? -2 : -1, stream);
  }
  const int width = matrix.scales.shape(-1);
  matrix.params = {
      .expert_stride = checked_range(names.op, int64_t(matrix.scales.shape(-2)) * width, 0, INT_MAX,
                                     "an expert's count of ", names.scales_prefix, "scales"),
      .row_stride = w.preshuffled ? 1 : width,
      .group_stride = !has_groups     ? 0
                      : w.preshuffled ? width
                                      : 1,
      .rows_per_scale = block.rows};
}

}  // namespace

Matrix checked_matrix(const WeightNames& names, const Weights& w, std::optional<int> length,
                      const Builder& builder) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  check_axes(op, w.weight, 2, prefix, weight);
  const bool is_fp8 = w.mode == "fp8";
  const auto [format, codes] = is_fp8 ? checked_fp8(names, w) : checked_packed(names, w, length);

  const mx::Shape batch(w.weight.shape().begin(), w.weight.shape().end() - 2);
  int64_t experts = 1;
  for (const int size : batch) experts = std::min<int64_t>(experts * size, INT_MAX);
  const auto owned = [](const mx::array* array) {
    return array ? MaybeArray(*array) : std::nullopt;
  };
  Matrix matrix{.codes = w.weight,
                .scales = w.scales,
                .biases = owned(w.biases),
                .bias = owned(w.bias),
                .global_scale = owned(w.global_scale),
                .format = format,
                .experts = checked_range(op, experts, 0, kMostExperts, "the count of experts in ",
                                         prefix, weight),
                .w_rows = checked_range(op, w.weight.shape(-2), 0, kMostWidth, "the height of ",
                                        prefix, weight),
                .length = checked_range(op, codes, 0, kMostWidth, "the width of ", prefix, weight)};
  (is_fp8 ? locate_block_scales : check_scales)(names, matrix, w, builder.stream);

  if (w.bias) {
    check_float(op, w.bias->dtype(), prefix, "bias");
    check_shape(op, *w.bias, mx::Shape(w.weight.shape().begin(), w.weight.shape().end() - 1),
                prefix, "bias");
    matrix.params.bias_type = element_of(w.bias->dtype());
  }
  if (w.global_scale) {
    if (w.mode != "nvfp4")
      refuse(op, prefix, "global_scale needs mode 'nvfp4', not '", w.mode, "'");
    if (w.global_scale->dtype() != mx::float32) {
      refuse(op, prefix, "global_scale has type ", w.global_scale->dtype(), ", but needs float32");
    }
    if (experts != 1 || w.global_scale->size() != 1) {
      check_shape(op, *w.global_scale, batch, prefix, "global_scale");
    }
    matrix.params.has_global_scale = kScalePerExpert;
  }
  return matrix;
}

void pad_to_packs(mx::array& array, mx::Stream stream) {
  const int missing = -array.shape(-1) & (kPack - 1);
  if (missing == 0) return;
  array = mx::pad(array, {int(array.ndim()) - 1}, {0}, {missing}, mx::array(0, array.dtype()),
                  "constant", stream);
}

void pad_to_packs(Matrix& matrix, mx::Stream stream) {
  if (matrix.length % kPack == 0) return;
  pad_to_packs(matrix.codes, stream);
  matrix.length = matrix.codes.shape(-1);
}

}  // namespace moe
