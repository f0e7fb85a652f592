#include "csrc/ops/mlp.h"

#include "csrc/primitives/unpermute.h"
#include "mlx/ops.h"

namespace moe {

MaybeArray adapter_rows(Builder& builder, const SlotArrays& given, const MaybeTable& table,
                        const Tile& tile, const Matrix& up, const Matrix* gate) {
  const bool has_gate = gate && gate->lora_a;
  if (!up.lora_a && !has_gate) return std::nullopt;
  const Matrix first = plain_matrix(has_gate ? *gate->lora_a : *up.lora_a, builder);
  const SlotArrays slots{.x = given.x, .ids = given.lora_ids, .layout = {first.experts, 1}};
  const MatmulOptions options{.tile = adapter_tile(tile)};
  // For cached weights, the table names places and not experts.
  const bool shares_ids = given.lora_ids->id() == given.ids->id();
  const MaybeTable own = table_for(builder, slots, options.tile, shares_ids ? table : std::nullopt);
  const auto rows = [&](const Matrix& matrix, const Matrix* before) {
    return multiply(builder, slots, own, matrix, before, std::nullopt, options);
  };
  if (!has_gate || !up.lora_a) return rows(first, nullptr);
  const Matrix second = plain_matrix(*up.lora_a, builder);
  if (first.rows == second.rows) return rows(second, &first);
  return mx::concatenate({rows(first, nullptr), rows(second, nullptr)}, -1, builder.stream);
}

std::pair<SlotArrays, MaybeTable> Mlp::hidden(SlotArrays slots) const {
  const Plan& plan = builder.plan;
  const MaybeTable table = table_for(builder, slots, plan.tile);
  const MaybeArray lora_rows = adapter_rows(builder, slots, table, plan.tile, up, gate);
  slots.x = multiply(builder, slots, table, up, gate, std::nullopt,
                     {.tile = plan.tile,
                      .activation = activation,
                      .activation_params = activation_params,
                      .out_type = slots.x->dtype(),
                      .lora_rows = pointer_to(lora_rows)});
  make_input(*slots.x);
  MaybeTable for_down = table_for(builder, slots, plan.down, table);
  return {std::move(slots), std::move(for_down)};
}

// A row can pass float16's range although the weighted sum does not.
mx::Dtype Mlp::rows_type(const SlotArrays& slots) const {
  return slots.x->dtype() == mx::bfloat16 && type == mx::bfloat16 ? mx::bfloat16 : mx::float32;
}

mx::array Mlp::projected_down(const SlotArrays& slots, const MaybeTable& table,
                              const MaybeArray& weights, mx::Dtype out_type) const {
  const Tile& tile = builder.plan.down;
  const MaybeArray lora_rows = adapter_rows(builder, slots, table, tile, down, nullptr);
  return multiply(builder, slots, table, down, nullptr, weights,
                  {.tile = tile, .out_type = out_type, .lora_rows = pointer_to(lora_rows)});
}

mx::array Mlp::whole(const SlotArrays& given, const MaybeArray& weights, MaybeTable* sorted) const {
  const auto [slots, table] = hidden(given);
  if (sorted) *sorted = table;
  if (!builder.plan.down.loop || !weights) return projected_down(slots, table, weights, type);
  const mx::array rows = projected_down(slots, table, std::nullopt, rows_type(slots));
  return sum_slots(builder, rows, slots, weights, type);
}

Arrays Mlp::adapters() const {
  Arrays arrays;
  for (const Matrix* matrix : {gate, &up, &down}) {
    if (matrix && matrix->lora_a) arrays.insert(arrays.end(), {*matrix->lora_a, *matrix->lora_b});
  }
  return arrays;
}

}  // namespace moe
