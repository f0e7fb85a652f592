#include "csrc/ops/weights.h"

#include "csrc/ops/checks.h"
#include "mlx/ops.h"

namespace moe {
namespace {

constexpr int kPack = 16;
constexpr int kMostRank = 1024;

// "1, 2 or 3"
template <typename Items, typename Text>
std::string listed(const Items& items, Text text_of) {
  std::vector<std::string> texts;
  for (const auto& item : items) {
    if (std::string text = text_of(item); !text.empty()) texts.push_back(std::move(text));
  }
  std::string list;
  for (size_t i = 0; i < texts.size(); i++) {
    list += (i == 0 ? "" : i + 1 == texts.size() ? " or " : ", ") + texts[i];
  }
  return list;
}

const Mode& checked_mode(const WeightNames& names, const Weights& w) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  std::string_view name = w.mode;
  if (!w.scales) {
    if (!is_float(w.weight.dtype())) {
      refuse(op, prefix, "scales is None, but ", prefix, weight, " has type ", w.weight.dtype(),
             ", and only float16, bfloat16 and float32 need no scales");
    }
    name = w.weight.dtype() == mx::float32   ? "float32"
           : w.weight.dtype() == mx::float16 ? "float16"
                                             : "bfloat16";
  }
  const auto is_plain = [](const Mode& mode) { return mode.format.layout == Layout::plain; };
  for (const Mode& mode : kModes) {
    if (mode.name == name && is_plain(mode) == !w.scales) return mode;
  }
  refuse(op, prefix, "mode is '", w.mode, "', but needs ", listed(kModes, [&](const Mode& mode) {
           return is_plain(mode) ? "" : "'" + std::string(mode.name) + "'";
         }));
}

// A size that is not given is the one that the shapes imply, if the mode allows that one. Otherwise
// it keeps the default, and fails the checks of shape.
template <size_t Count>
int checked_size(const WeightNames& names, const Mode& mode, const char* name,
                 std::optional<int64_t> given, int64_t implied, int own,
                 const int (&others)[Count]) {
  const auto is_allowed = [&](int64_t size) {
    return size == own || (size != 0 && std::count(others, others + Count, size));
  };
  if (!given) return is_allowed(implied) ? int(implied) : own;
  if (is_allowed(*given)) return int(*given);
  if (others[0] == 0)
    refuse(names.op, names.prefix, name, " is ", *given, ", but ", mode.name, " needs ", own);
  refuse(names.op, names.prefix, name, " is ", *given, ", but needs ",
         listed(others, [](int size) { return size == 0 ? "" : std::to_string(size); }));
}

Format checked_format(const WeightNames& names, const Mode& mode, const Weights& w,
                      std::optional<int> length) {
  const bool implies = length && *length > 0 && w.scales->shape(-1) > 0;
  const int64_t bits = implies ? int64_t(w.weight.shape(-1)) * 32 / *length : 0;
  const int group = implies ? *length / w.scales->shape(-1) : 0;
  Format format = mode.format;
  format.bits = checked_size(names, mode, "bits", w.bits, bits, format.bits, mode.widths);
  format.group =
      checked_size(names, mode, "group_size", w.group_size, group, format.group, mode.groups);
  return format;
}

void check_scales(const WeightNames& names, Matrix& matrix, const Weights& w, mx::Stream stream) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  mx::Shape shape = w.weight.shape();
  shape.back() = matrix.length / matrix.format.group;
  if (w.scales->shape() != shape) {
    refuse(op, prefix, "scales has shape ", w.scales->shape(), ", but ", prefix, weight,
           " of shape ", w.weight.shape(), " with bits=", matrix.format.bits,
           " and group_size=", matrix.format.group, " needs ", shape);
  }
  const int64_t per_expert = int64_t(matrix.rows) * shape.back();
  matrix.params = {.expert_stride = checked_range(op, per_expert, 0, INT_MAX,
                                                  "an expert's count of ", prefix, "scales"),
                   .row_stride = shape.back(),
                   .group_stride = 1,
                   .rows_per_scale = 1};

  if (matrix.format.scale != Element::none) {
    if (w.scales->dtype() == mx::uint8) return;
    refuse(op, prefix, "scales has type ", w.scales->dtype(), ", but ", w.mode, " needs uint8");
  }
  if (w.biases) check_shape(op, *w.biases, shape, prefix, "biases");
  const mx::Dtype type =
      mx::promote_types(w.scales->dtype(), (w.biases ? w.biases : w.scales)->dtype());
  check_float(op, type, prefix, "scales");
  if (w.scales->dtype() != type) matrix.scales = mx::astype(*w.scales, type, stream);
  if (w.biases && w.biases->dtype() != type) matrix.biases = mx::astype(*w.biases, type, stream);
  matrix.format.scale = element_of(type);
}

// MLX's own formats: the format, and the count of codes in a weight row.
std::pair<Format, int64_t> checked_groups(const WeightNames& names, const Mode& mode,
                                          const Weights& w, std::optional<int> length) {
  const auto& [op, prefix, weight, scales_prefix] = names;
  check_axes(op, *w.scales, 2, prefix, "scales");
  const Format format = checked_format(names, mode, w, length);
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

std::pair<Format, int64_t> checked_blocks(const WeightNames& names, const Mode& mode,
                                          const Weights& w) {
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
  check_block_scales(op, *w.scales, w.weight, block, w.preshuffled, scales_prefix, "scales");

  if (w.bits.value_or(8) != 8) refuse(op, prefix, "bits is ", *w.bits, ", but fp8 needs 8");
  if (w.group_size && *w.group_size != w.block->second) {
    refuse(op, prefix, "group_size is ", *w.group_size, ", but the block needs ", w.block->second);
  }
  // One block along the weight row has no stride, so any group will do.
  Format format = mode.format;
  if (block.columns < length) format.group = block.columns & -block.columns;
  return {format, length};
}

std::pair<Format, int64_t> checked_plain(const WeightNames& names, const Mode& mode,
                                         const Weights& w) {
  const char* extra = w.bits                     ? "bits"
                      : w.group_size             ? "group_size"
                      : w.block                  ? "block"
                      : w.mode != kModes[0].name ? "mode"
                                                 : nullptr;
  if (extra) refuse(names.op, names.prefix, extra, " is given, but scales is None");
  return {mode.format, w.weight.shape(-1)};
}

void locate_block_scales(const WeightNames& names, Matrix& matrix, const Weights& w,
                         mx::Stream stream) {
  const BlockShape block = checked_block(names.op, *w.block, "block");
  const bool has_groups = block.columns < matrix.length;
  if (has_groups && block.columns != matrix.format.group) {
    matrix.scales =
        mx::repeat(*w.scales, block.columns / matrix.format.group, w.preshuffled ? -2 : -1, stream);
  }
  const int width = matrix.scales->shape(-1);
  matrix.params = {.expert_stride = checked_range(
                       names.op, int64_t(matrix.scales->shape(-2)) * width, 0, INT_MAX,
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
  const Mode& mode = checked_mode(names, w);
  const Layout layout = mode.format.layout;
  const auto [format, codes] = layout == Layout::groups   ? checked_groups(names, mode, w, length)
                               : layout == Layout::blocks ? checked_blocks(names, mode, w)
                                                          : checked_plain(names, mode, w);
  if (w.biases && !format.has_biases)
    refuse(op, prefix, "biases is given, but ", mode.name, " needs None");
  if (!w.biases && format.has_biases)
    refuse(op, prefix, "biases is None, but ", mode.name, " needs one for each scale");

  const mx::Shape batch(w.weight.shape().begin(), w.weight.shape().end() - 2);
  int64_t experts = 1;
  for (const int size : batch) experts = std::min<int64_t>(experts * size, INT_MAX);
  const auto owned = [](const mx::array* array) {
    return array ? MaybeArray(*array) : std::nullopt;
  };
  Matrix matrix{.codes = w.weight,
                .scales = owned(w.scales),
                .biases = owned(w.biases),
                .bias = owned(w.bias),
                .column_scales = owned(w.global_scale),
                .format = format,
                .params = {.rows_per_scale = 1},
                .is_preshuffled = w.preshuffled,
                .experts = checked_range(op, experts, 0, kMostExperts, "the count of experts in ",
                                         prefix, weight),
                .rows = checked_range(op, w.weight.shape(-2), 0, kMostWidth, "the height of ",
                                      prefix, weight),
                .length = checked_range(op, codes, 0, kMostWidth, "the width of ", prefix, weight)};
  if (layout == Layout::groups) check_scales(names, matrix, w, builder.stream);
  if (layout == Layout::blocks) locate_block_scales(names, matrix, w, builder.stream);
  matrix.params.expert_rows = matrix.params.bias_expert_stride = matrix.rows;
  matrix.params.row_step = matrix.params.bias_stride = 1;

  if (w.bias) {
    check_float(op, w.bias->dtype(), prefix, "bias");
    check_shape(op, *w.bias, mx::Shape(w.weight.shape().begin(), w.weight.shape().end() - 1),
                prefix, "bias");
    matrix.params.bias_type = element_of(w.bias->dtype());
  }
  if (w.global_scale) {
    if (!mode.takes_global_scale)
      refuse(op, prefix, "global_scale needs mode 'nvfp4', not '", mode.name, "'");
    if (w.global_scale->dtype() != mx::float32) {
      refuse(op, prefix, "global_scale has type ", w.global_scale->dtype(), ", but needs float32");
    }
    if (experts != 1 || w.global_scale->size() != 1) {
      check_shape(op, *w.global_scale, batch, prefix, "global_scale");
    }
    matrix.params.column_scale = ColumnScale::per_expert;
  }
  return matrix;
}

void add_checked_lora(const WeightNames& names, const Weights& w, int experts, Matrix& matrix) {
  if (!w.lora_a) return;
  const auto& [op, prefix, weight, scales_prefix] = names;
  check_float(op, w.lora_a->dtype(), prefix, "lora.a");
  check_float(op, w.lora_b->dtype(), prefix, "lora.b");
  check_axes(op, *w.lora_a, 3, prefix, "lora.a");
  const int rank =
      checked_range(op, w.lora_a->shape(1), 1, kMostRank, "the rank of ", prefix, "lora.a");
  check_shape(op, *w.lora_a, {experts, rank, matrix.length}, prefix, "lora.a");
  check_shape(op, *w.lora_b, {experts, matrix.rows, rank}, prefix, "lora.b");
  matrix.lora_a = *w.lora_a;
  matrix.lora_b = *w.lora_b;
  matrix.params.lora_scale = w.lora_scale;
}

Matrix plain_matrix(const mx::array& stack, const Builder& builder) {
  return checked_matrix({"expert_mlp", "", "a stack"}, {.weight = stack, .mode = kModes[0].name},
                        std::nullopt, builder);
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
  if (matrix.lora_a) pad_to_packs(*matrix.lora_a, stream);
  matrix.length = matrix.codes.shape(-1);
}

}  // namespace moe
