// Validates and plans an expert layer.
#include "csrc/cache/fetch.h"
#include "csrc/ops/checks.h"
#include "csrc/ops/mlp.h"
#include "csrc/primitives/fixed_shapes.h"
#include "mlx/ops.h"

namespace moe {
namespace {

// The values that per_token_cast leaves, in the rows' own type.
mx::array rounded_to_fp8(Builder& builder, const mx::array& rows) {
  constexpr BlockShape kBlock{1, 128};
  const mx::array matrix = mx::reshape(rows, {-1, rows.shape(-1)}, builder.stream);
  const Arrays cast = encode(builder, {matrix}, kBlock, false);
  const mx::array values = decode(builder, cast[0], cast[1], kBlock, rows.dtype());
  return with_fixed_shapes("expert_mlp", mx::reshape(values, rows.shape(), builder.stream), {&rows},
                           builder.stream);
}

}  // namespace

Projections checked_layer(const char* op, const Builder& builder, const LayerArguments& arguments,
                          cache::Cached* cached, uint32_t* first_projections) {
  const mx::array &x = arguments.x, &ids = arguments.ids;
  check_axes(op, x, 1, "x");
  check_float(op, x.dtype(), "x");
  check_axes(op, ids, 1, "ids");
  check_ids(op, ids, "ids");
  mx::Shape shape = x.shape();
  shape.back() = ids.shape(-1);
  check_shape(op, ids, shape, "ids");
  if (const MaybeArray& weights = arguments.weights) {
    check_float(op, weights->dtype(), "weights");
    check_shape(op, *weights, shape, "weights");
  }
  check_expert_map(op, arguments.expert_map);
  check_float(op, arguments.type.value_or(x.dtype()), "dtype");

  const auto checked = [&](const char* prefix, const Weights& given, int length) {
    if (given.weight.ndim() != 3) {
      refuse(op, prefix, "weight has shape ", given.weight.shape(),
             ", but needs three axes: experts, outputs and packed inputs");
    }
    if (arguments.fp8_activations && given.mode != "fp8") {
      refuse(op, prefix, "mode is '", given.mode, "', but fp8_activations needs 'fp8'");
    }
    const WeightNames names{op, prefix, "weight"};
    Matrix matrix = checked_matrix(names, cached ? cached->weights(given) : given, length, builder);
    if (matrix.length != length) {
      refuse(op, prefix, "weight of shape ", given.weight.shape(),
             " with bits=", matrix.format.bits, " takes ", matrix.length,
             " inputs, but needs to take ", length);
    }
    add_checked_lora(names, given, given.weight.shape(0), matrix);
    return matrix;
  };
  Matrix up = checked("up.", arguments.up, x.shape(-1));
  std::optional<Matrix> gate;
  if (arguments.gate) {
    gate.emplace(checked("gate.", *arguments.gate, x.shape(-1)));
    check_shape(op, gate->codes, {up.experts, up.rows, gate->codes.shape(-1)}, "gate.weight");
  }
  if (cached) *first_projections = cached->projections;
  Matrix down = checked("down.", arguments.down, up.rows);
  check_shape(op, down.codes, {up.experts, down.rows, down.codes.shape(-1)}, "down.weight");
  if (up.length == 0 || up.rows == 0) {
    refuse(op, "up.weight has shape ", up.codes.shape(), ", but needs inputs and outputs");
  }
  // One kernel reads both B, as one type.
  if (gate && gate->lora_b && up.lora_b) {
    const mx::Dtype type = mx::promote_types(gate->lora_b->dtype(), up.lora_b->dtype());
    gate->lora_b = mx::astype(*gate->lora_b, type, builder.stream);
    up.lora_b = mx::astype(*up.lora_b, type, builder.stream);
  }
  return {std::move(gate), std::move(up), std::move(down)};
}

SlotArrays layer_slots(const Builder& builder, const LayerArguments& arguments,
                       const Projections& projections, int experts) {
  const auto& [gate, up, down] = projections;
  SlotArrays slots{.x = arguments.x,
                   .ids = readable_ids(arguments.ids, builder),
                   .expert_map = narrowed_ids(arguments.expert_map, builder),
                   .layout = {experts, 1}};
  if (!up.lora_a && !down.lora_a && !(gate && gate->lora_a)) return slots;
  if (slots.expert_map) {
    slots.ids = mapped_ids(*slots.ids, *std::exchange(slots.expert_map, {}), builder);
  }
  slots.lora_ids = slots.ids;
  return slots;
}

mx::Shape result_shape(const LayerArguments& arguments, const Matrix& down) {
  mx::Shape shape = arguments.ids.shape();
  if (arguments.weights) shape.pop_back();
  shape.push_back(down.rows);
  return shape;
}

Problem layer_problem(const LayerArguments& arguments, const Projections& projections) {
  const auto& [gate, up, down] = projections;
  const mx::array& ids = arguments.ids;
  const bool has_float32_weights =
      up.has_float32_codes() || down.has_float32_codes() || (gate && gate->has_float32_codes());
  Problem problem = problem_for(arguments.x.dtype(), has_float32_weights, true);
  problem.is_unquantized = !up.scales && !down.scales && !(gate && gate->scales);
  problem.first = {.weight_rows = up.rows * (gate ? 2 : 1), .K = up.length};
  problem.down = {int64_t(ids.size()) / (arguments.weights ? ids.shape(-1) : 1), down.rows,
                  down.length};
  return problem;
}

Arrays expert_mlp(Builder& builder, const LayerArguments& arguments) {
  constexpr const char* op = "expert_mlp";
  const mx::array &x = arguments.x, &ids = arguments.ids;
  const MaybeArray& weights = arguments.weights;
  std::optional<cache::Cached> cached = cached_if_on_disk(op, arguments.up, builder);
  uint32_t first_projections = 0;
  Projections projections =
      checked_layer(op, builder, arguments, cached ? &*cached : nullptr, &first_projections);
  if (builder.engine.kind == EngineKind::stock) return {};

  auto& [gate, up, down] = projections;
  const mx::Dtype type = arguments.type.value_or(x.dtype());
  if (ids.size() == 0 || up.experts == 0 || down.rows == 0) {
    return {with_fixed_shapes(op, mx::zeros(result_shape(arguments, down), type, builder.stream),
                              {&x, &ids, &up.codes, &down.codes}, builder.stream)};
  }

  pad_to_packs(up, builder.stream);
  pad_to_packs(down, builder.stream);
  if (gate) pad_to_packs(*gate, builder.stream);
  const auto make_input = [&](mx::array& rows) {
    pad_to_packs(rows, builder.stream);
    if (arguments.fp8_activations) rows = rounded_to_fp8(builder, rows);
  };
  // The plan comes from the whole layer, so that the bits do not depend on the size of a cache.
  SlotArrays slots = layer_slots(builder, arguments, projections, arguments.up.weight.shape(0));
  make_input(*slots.x);
  plan_matmuls(builder, slots, layer_problem(arguments, projections));
  const Mlp mlp{builder,
                gate ? &*gate : nullptr,
                up,
                down,
                arguments.activation,
                arguments.activation_params,
                make_input,
                type};
  if (cached && !cache::skips_fetch(*cached->layer, ids.size())) {
    return {
        streamed_mlp(mlp, cached->layer, first_projections, cached->projections, slots, weights)};
  }
  MaybeTable table;
  mx::array y = mlp.whole(slots, weights, &table);
  if (!table || !y.is_tracer()) return {std::move(y)};
  return {std::move(y), table->array, mx::array(table->tile_rows)};
}

}  // namespace moe
