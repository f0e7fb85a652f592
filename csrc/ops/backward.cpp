// An expert layer's backward pass. It projects x again, so that nothing but the sort's table is
// kept from the forward pass.
#include "csrc/primitives/backward.h"

#include "csrc/ops/checks.h"
#include "csrc/ops/mlp.h"
#include "csrc/primitives/unpermute.h"
#include "mlx/ops.h"

namespace moe {
namespace {

// One projection, taken from its outputs back to its inputs. The adapter's halves trade places.
class Reversed {
 public:
  // `rows` are the gradients of its outputs, for each slot or for each token. `first_table` suits
  // the plan's first tile, and `table` the one that has no transpose.
  Reversed(Builder& builder, SlotArrays slots, const MaybeTable& first_table,
           const MaybeTable& table, const Matrix& forward, const mx::array& rows)
      : builder_(builder),
        slots_(std::move(slots)),
        table_(table),
        forward_(forward),
        matrix_(forward) {
    slots_.x = rows;
    matrix_.bias.reset();
    matrix_.params.bias_type = Element::none;
    if (!forward.lora_a) return;
    matrix_.lora_a =
        mx::contiguous(mx::swapaxes(*forward.lora_b, 1, 2, builder.stream), false, builder.stream);
    matrix_.lora_b = forward.lora_a;
    lora_rows_ = adapter_rows(builder, slots_, first_table, builder.plan.tile, matrix_, nullptr);
  }

  mx::array by_slot() const {
    return multiply(builder_, slots_, table_, matrix_, nullptr, std::nullopt,
                    {.tile = builder_.plan.down,
                     .transpose = false,
                     .out_type = slots_.x->dtype(),
                     .lora_rows = pointer_to(lora_rows_)});
  }

  // In float32. The CPU's matmul could sum too, but then reads the weight rows in short pieces.
  mx::array by_token() const { return sum_slots(builder_, by_slot(), slots_, {}, mx::float32); }

  // Appends the gradients of A and B. In the forward pass, `inputs` gave `lora_rows` from `first`
  // on.
  void add_adapter(Arrays& gradients, const mx::array& inputs, const MaybeArray& lora_rows,
                   int first, const MaybeArray& weights) const {
    if (!forward_.lora_a) return;
    SlotArrays with_inputs = slots_;
    with_inputs.x = inputs;
    const int rank = forward_.lora_a->shape(1);
    const float scale = forward_.params.lora_scale;
    gradients.push_back(sum_outer_products(builder_, with_inputs, table_, *lora_rows_, weights,
                                           {0, rank, false, scale, forward_.lora_a->dtype()}));
    gradients.push_back(sum_outer_products(builder_, slots_, table_, *lora_rows, weights,
                                           {first, rank, true, scale, forward_.lora_b->dtype()}));
  }

 private:
  Builder& builder_;
  SlotArrays slots_;
  const MaybeTable& table_;
  const Matrix& forward_;
  Matrix matrix_;
  MaybeArray lora_rows_;
};

void check_backward(const char* op, const LayerArguments& arguments, const Projections& projections,
                    const mx::array& cotangent) {
  const auto& [gate, up, down] = projections;
  check_shape(op, cotangent, result_shape(arguments, down), "cotangent");
  const mx::Dtype type = arguments.x.dtype();
  if (type == mx::float16 || cotangent.dtype() != type || arguments.fp8_activations ||
      cotangent.size() == 0 || arguments.ids.size() == 0 || up.experts == 0 ||
      (up.length | up.rows | down.rows) % 16 != 0) {
    refuse(op, "the kernels have no backward pass for this layer");
  }
}

}  // namespace

Arrays expert_mlp_gradient(Builder& builder, const LayerArguments& arguments,
                           const mx::array& cotangent, const MaybeTable& given) {
  constexpr const char* op = "the gradient of expert_mlp";
  const Projections projections = checked_layer(op, builder, arguments);
  check_backward(op, arguments, projections, cotangent);
  if (builder.engine.kind == EngineKind::stock) return {};

  const auto& [maybe_gate, up, down] = projections;
  const Matrix* gate = maybe_gate ? &*maybe_gate : nullptr;
  const mx::Stream s = builder.stream;
  const mx::Dtype type = arguments.x.dtype();
  const SlotArrays slots = layer_slots(builder, arguments, projections, up.experts);
  Problem problem = layer_problem(arguments, projections);
  problem.is_backward = true;
  problem.down = {int64_t(arguments.ids.size()), up.length, up.rows};
  plan_matmuls(builder, slots, problem);
  const Plan& plan = builder.plan;
  const MaybeTable first_table = table_for(builder, slots, plan.tile, given);
  MaybeTable table = table_for(builder, slots, plan.down, first_table);
  // An adapter's gradients need each expert's slots, however few there are.
  if (!table && slots.lora_ids && builder.engine.runs_shaders()) {
    table = sort_for_tiles(builder, slots, std::max({plan.tile.bm, plan.down.bm, 1}));
  }

  const MaybeArray first_lora = adapter_rows(builder, slots, first_table, plan.tile, up, gate);
  const mx::array projected =
      multiply(builder, slots, first_table, up, gate, std::nullopt,
               {.tile = plan.tile, .out_type = type, .lora_rows = pointer_to(first_lora)});
  const Reversed from_down(builder, slots, first_table, table, down, cotangent);
  const auto [stacked, for_weights] =
      activation_gradient(builder, projected, from_down.by_slot(), arguments.weights,
                          arguments.activation, arguments.activation_params);
  Arrays planes = mx::split(stacked, stacked.shape(0), 0, s);
  for (mx::array& plane : planes) plane = mx::squeeze(plane, 0, s);

  const Reversed from_up(builder, slots, first_table, table, up, planes[kUpPlane]);
  Arrays gradients{from_up.by_token(), for_weights};
  gradients.insert(gradients.end(), planes.begin(), planes.end());
  const int gate_rank = gate && gate->lora_a ? gate->lora_a->shape(1) : 0;
  from_up.add_adapter(gradients, arguments.x, first_lora, gate_rank, std::nullopt);
  if (gate) {
    const Reversed from_gate(builder, slots, first_table, table, *gate, planes[kGatePlane]);
    gradients[0] = mx::add(gradients[0], from_gate.by_token(), s);
    from_gate.add_adapter(gradients, arguments.x, first_lora, 0, std::nullopt);
  }
  gradients[0] = mx::astype(gradients[0], type, s);

  SlotArrays hidden = slots;
  hidden.x = planes[kHiddenPlane];
  const MaybeArray down_lora = adapter_rows(builder, hidden, first_table, plan.tile, down, nullptr);
  from_down.add_adapter(gradients, *hidden.x, down_lora, 0, arguments.weights);
  return gradients;
}

Arrays outer_sums(Builder& builder, const mx::array& left, const mx::array& right,
                  const mx::array& ids, int count) {
  constexpr const char* op = "outer_sums";
  check_ids(op, ids, "ids");
  for (const mx::array* operand : {&left, &right}) {
    check_float(op, operand->dtype(), "an operand");
    check_axes(op, *operand, 2, "an operand");
    mx::Shape shape = ids.shape();
    shape.insert(shape.end(), {left.shape(-2), operand->shape(-1)});
    check_shape(op, *operand, shape, "an operand");
  }
  checked_range(op, count, 0, kMostRows, "count");
  checked_range(op, int64_t(ids.size()) * left.shape(-2), 0, kMostSlots, "the count of rows");
  if (builder.engine.kind != EngineKind::cpu) refuse(op, "only the CPU has this kernel");
  const SlotArrays slots{.x = right, .ids = readable_ids(ids, builder), .layout = {count, 2}};
  return {sum_outer_products(builder, slots, {}, left, std::nullopt, {.thin = left.shape(-1)})};
}

}  // namespace moe
