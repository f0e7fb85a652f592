#include "csrc/bindings/bindings.h"

namespace moe {

void bind_fp8(nb::module_& module) {
  def_op(module, "cast", &cast, "op"_a, "x"_a, "block"_a, "pos_to_token"_a.none(),
         "x_scales"_a.none(), "round_scales"_a, "swiglu"_a);
  def_op(module, "cast_back", &cast_back, "codes"_a, "scales"_a, "block"_a, "dtype"_a);
  def_op(module, "scaled_mm", &scaled_mm, "a"_a, "a_scales"_a.none(), "a_block"_a.none(), "b"_a,
         "b_scales"_a, "b_block"_a, "preshuffled"_a, "indices"_a.none(), "dtype"_a);
}

}  // namespace moe
