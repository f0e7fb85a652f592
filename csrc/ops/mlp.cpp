#include "csrc/ops/mlp.h"

#include "csrc/primitives/unpermute.h"

namespace moe {

std::pair<SlotArrays, MaybeArray> Mlp::hidden(SlotArrays slots) const {
  const Plan& plan = builder.plan;
  MaybeArray table = table_for(builder, slots, plan.tile);
  slots.x = multiply(builder, slots, table, up, gate, std::nullopt,
                     {.tile = plan.tile,
                      .activation = activation,
                      .activation_params = activation_params,
                      .out_type = slots.x->dtype()});
  make_input(*slots.x);
  if (plan.down.bm != plan.tile.bm) table = table_for(builder, slots, plan.down);
  return {std::move(slots), std::move(table)};
}

// A row can pass float16's range although the weighted sum does not.
mx::Dtype Mlp::rows_type(const SlotArrays& slots) const {
  return slots.x->dtype() == mx::bfloat16 && type == mx::bfloat16 ? mx::bfloat16 : mx::float32;
}

mx::array Mlp::whole(const SlotArrays& given, const MaybeArray& weights) const {
  const auto [slots, table] = hidden(given);
  const Tile& tile = builder.plan.down;
  if (!tile.loop || !weights) {
    return multiply(builder, slots, table, down, nullptr, weights,
                    {.tile = tile, .out_type = type});
  }
  const mx::array rows = multiply(builder, slots, table, down, nullptr, std::nullopt,
                                  {.tile = tile, .out_type = rows_type(slots)});
  return sum_slots(builder, rows, slots, *weights, type);
}

}  // namespace moe
