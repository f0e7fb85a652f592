#include "csrc/bindings/bindings.h"

namespace moe {

void bind_routing(nb::module_& module) {
  def_op(module, "sort_experts", &sort_experts, "op"_a, "ids"_a, "num_experts"_a, "block_size"_a,
         "capacity"_a.none(), "max_rows"_a.none(), "expert_map"_a.none(),
         "fills_with_slot_count"_a);
}

}  // namespace moe
