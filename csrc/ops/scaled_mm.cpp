// Unless the plan's loop takes their codes, FP8 activations are widened in one pass, and then take
// the same matmul as any others.
#include "csrc/ops/ops.h"
#include "csrc/primitives/fixed_shapes.h"
#include "mlx/ops.h"

namespace moe {
namespace {

// Given one scale for each `size` weight rows, as [..., blocks], returns one for each weight row.
mx::array for_each_row(const mx::array& scales, int size, int w_rows, mx::Stream s) {
  if (size == 1) return scales;
  return mx::take(scales, mx::floor_divide(mx::arange(w_rows, s), mx::array(size), s), -1, s);
}

// With one block along K, the loop multiplies the codes' exact values, and the epilogue scales.
void move_scales_to_epilogue(Matrix& b, mx::Stream s) {
  const mx::array by_block = mx::reshape(*b.scales, {b.experts, -1}, s);
  b.column_scales = for_each_row(by_block, b.params.rows_per_scale, b.rows, s);
  b.scales = mx::array({1.0f});
  b.params = {.expert_rows = b.rows,
              .row_step = 1,
              .rows_per_scale = 1,
              .column_scale = ColumnScale::per_column};
}

}  // namespace

Arrays scaled_mm(Builder& builder, const mx::array& a, const MaybeArray& a_scales,
                 std::optional<GivenBlock> given_a_block, const mx::array& b,
                 const mx::array& b_scales, GivenBlock b_block, bool preshuffled,
                 const MaybeArray& indices, mx::Dtype type) {
  constexpr const char* op = "scaled_mm";
  const mx::Stream s = builder.stream;
  check_matrix(op, a, "a");
  const int rows = checked_range(op, a.shape(0), 0, kMostSlots, "the height of a");
  const int K = a.shape(1);
  if (a_scales.has_value() != given_a_block.has_value()) {
    refuse(op, a_scales ? "a_block" : "a_scales",
           " is None, but a_scales and a_block need each other");
  }
  BlockShape a_block{};
  if (a_scales) {
    check_codes(op, a, "a");
    a_block = checked_block(op, *given_a_block, "a_block");
    check_block_scales(op, *a_scales, a, a_block, false, "a_scales");
  } else {
    check_float(op, a.dtype(), "a, which has no a_scales,");
  }
  if (b.ndim() != (indices ? 3 : 2) || b.shape(-1) != K) {
    refuse(op, "b has shape ", b.shape(), ", but a of shape ", a.shape(),
           indices ? " with indices needs (E, N, " : " without indices needs (N, ", K, ")");
  }
  const Weights weights{.weight = b,
                        .scales = &b_scales,
                        .mode = "fp8",
                        .block = b_block,
                        .preshuffled = preshuffled};
  Matrix matrix = checked_matrix({op, "", "b", "b_"}, weights, K, builder);
  if (indices) {
    check_ids(op, *indices, "indices");
    check_shape(op, *indices, {rows}, "indices");
  }
  check_float(op, type, "dtype");
  if (builder.engine.kind == EngineKind::stock) return {};
  if (a.size() == 0 || b.size() == 0) {
    return {with_fixed_shapes(op, mx::zeros({rows, matrix.rows}, type, s), {&a, &b}, s)};
  }

  const bool scales_rows_last = a_scales && a_block.columns >= K;
  const bool scales_columns_last = b_block.second >= K;
  if (scales_columns_last) move_scales_to_epilogue(matrix, s);
  // bfloat16 holds any bare code exactly. A scaled one may lose only what the result would, and can
  // lie outside float16's range.
  const bool is_exact = scales_rows_last && scales_columns_last;
  const mx::Dtype x_type = !a_scales                          ? a.dtype()
                           : is_exact || type == mx::bfloat16 ? mx::bfloat16
                                                              : mx::float32;
  pad_to_packs(matrix, s);

  // Row scales come one to a slot, so each row becomes a token with one slot.
  MaybeArray ids = indices, row_scales;
  if (scales_rows_last) {
    mx::array by_row = for_each_row(mx::flatten(*a_scales, s), a_block.rows, rows, s);
    if (a_block.rows > 1) by_row = with_fixed_shapes(op, by_row, {&a, &*a_scales}, s);
    row_scales = mx::expand_dims(by_row, 1, s);
    if (ids) ids = mx::expand_dims(*ids, 1, s);
  }
  const auto by_token = [&](const mx::array& x) {
    return scales_rows_last ? mx::expand_dims(x, 1, s) : x;
  };
  SlotArrays slots{.x = by_token(a),
                   .ids = ids ? MaybeArray(readable_ids(*ids, builder)) : std::nullopt,
                   .layout = {matrix.experts, 1}};
  Problem problem = problem_for(x_type, false, true);
  problem.first = {.weight_rows = matrix.rows, .K = K};
  const bool has_usual_blocks = a_block.rows == 1 && a_block.columns == kFp8Block &&
                                b_block.second % kFp8Block == 0 && !scales_columns_last;
  problem.fp8_rows = type != mx::bfloat16 ? Fp8Rows::none
                     : is_exact           ? Fp8Rows::scaled_last
                     : has_usual_blocks   ? Fp8Rows::in_blocks
                                          : Fp8Rows::none;
  plan_matmuls(builder, slots, problem);
  const Tile& tile = builder.plan.tile;
  const Fp8Rows taken = tile.loop ? tile.loop->fp8_rows : Fp8Rows::none;
  if (taken == Fp8Rows::in_blocks) row_scales = a_scales;
  if (a_scales && taken == Fp8Rows::none) {
    slots.x =
        by_token(decode(builder, a, scales_rows_last ? std::nullopt : a_scales, a_block, x_type));
  }
  pad_to_packs(*slots.x, s);
  return {multiply(builder, slots, table_for(builder, slots, tile), matrix, nullptr, row_scales,
                   {.tile = tile, .out_type = type})};
}

}  // namespace moe
