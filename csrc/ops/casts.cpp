#include "csrc/ops/ops.h"
#include "portable/cast.h"

namespace moe {

Arrays cast(Builder& builder, const char* op, const mx::array& x, GivenBlock given_block,
            const MaybeArray& pos_to_token, const MaybeArray& x_scales, bool round_scales,
            bool swiglu) {
  check_matrix(op, x, "x");
  const BlockShape block = checked_block(op, given_block, "block");
  if (x_scales) {
    check_codes(op, x, "x, which has x_scales,");
    check_block_scales(op, *x_scales, x, {1, kInputGroup}, false, "x_scales");
  } else if (x.dtype() == mx::uint8) {
    refuse(op, "x has type uint8, but e4m3 codes need x_scales of shape ",
           mx::Shape{x.shape(0), int(ceil_div(x.shape(1), kInputGroup))});
  } else {
    check_float(op, x.dtype(), "x");
  }
  if (swiglu && x.shape(1) % 2 != 0) {
    refuse(op, "x has shape ", x.shape(), ", but swiglu needs an even width: gate, and then up");
  }
  if (pos_to_token) {
    check_ids(op, *pos_to_token, "pos_to_token");
    if (pos_to_token->ndim() != 1) {
      refuse(op, "pos_to_token has shape ", pos_to_token->shape(), ", but needs one axis");
    }
  }
  if (builder.engine.kind == EngineKind::stock) return {};
  return encode(builder, {x, x_scales, narrowed_ids(pos_to_token, builder), swiglu}, block,
                round_scales);
}

Arrays cast_back(Builder& builder, const mx::array& codes, const mx::array& scales,
                 GivenBlock given_block, mx::Dtype type) {
  constexpr const char* op = "cast_back";
  check_matrix(op, codes, "codes");
  check_codes(op, codes, "codes");
  const BlockShape block = checked_block(op, given_block, "block");
  check_block_scales(op, scales, codes, block, false, "scales");
  check_float(op, type, "dtype");
  if (builder.engine.kind == EngineKind::stock) return {};
  return {decode(builder, codes, scales, block, type)};
}

}  // namespace moe
