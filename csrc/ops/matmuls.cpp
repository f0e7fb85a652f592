#include "csrc/cache/fetch.h"
#include "csrc/ops/checks.h"
#include "csrc/ops/mlp.h"
#include "csrc/ops/ops.h"
#include "csrc/primitives/fixed_shapes.h"
#include "mlx/ops.h"

namespace moe {
namespace {

int compute_capability() {
  if (!mx::is_available(mx::Device::gpu)) return 0;
  const auto& info = mx::device_info(mx::Device::gpu);
  const auto major = info.find("compute_capability_major");
  return major == info.end() ? 0 : int(std::get<size_t>(major->second));
}

// Whether the last two axes have been swapped. A lazy array shows that only by its operation.
bool is_column_major(const mx::array& w) {
  if (w.status() != mx::array::unscheduled) return w.strides(-2) == 1 && w.strides(-1) > 1;
  if (!w.has_primitive() || w.primitive().name() != std::string_view("Transpose")) return false;
  const std::vector<int> axes = static_cast<const mx::Transpose&>(w.primitive()).state();
  return axes[w.ndim() - 2] == int(w.ndim()) - 1;
}

mx::Shape batch_shape(const mx::array& array) {
  return {array.shape().begin(), array.shape().end() - 2};
}

int64_t size_of(const mx::Shape& shape) {
  int64_t size = 1;
  for (const int axis : shape) size = std::min(size * axis, int64_t(1) << 31);
  return size;
}

MaybeArray broadcast_ids(const MaybeArray& ids, const mx::Shape& batch, const mx::Shape& shape,
                         const Builder& builder) {
  const mx::Stream s = builder.stream;
  const mx::array own = ids ? *ids : mx::reshape(mx::arange(int(size_of(batch)), s), batch, s);
  return readable_ids(mx::broadcast_to(own, shape, s), builder);
}

}  // namespace

const Architecture& architecture_for(EngineKind engine) {
  static const Architecture& cuda = architecture_for_capability(compute_capability());
  if (engine == EngineKind::cuda) return cuda;
  return architecture_named(engine == EngineKind::nax         ? "nax"
                            : engine == EngineKind::simdgroup ? "simdgroup"
                                                              : "cpu");
}

Problem problem_for(mx::Dtype x_type, bool has_float32_weights, bool transpose) {
  return {.has_float32_x = x_type == mx::float32,
          .has_float32_weights = has_float32_weights,
          .transpose = transpose,
          .allows_tf32 = x_type == mx::float32 && mx::env::enable_tf32()};
}

void plan_matmuls(Builder& builder, const SlotArrays& slots, Problem problem) {
  // No model gives a token more experts. A longer last axis of ids holds several tokens.
  constexpr int kMostTopK = 32;
  const SlotParams params = slots.params();
  const int last_axis =
      slots.ids && slots.ids->ndim() > 1 ? slots.ids->shape(-1) : params.ids_per_source;
  problem.slots = problem.first.outputs = params.count;
  problem.tokens = params.count / (last_axis <= kMostTopK ? last_axis : 1);
  problem.slots_per_token = params.ids_per_source;
  problem.segment = params.segment();
  problem.experts = slots.layout.experts;
  builder.plan = builder.engine.plan ? *builder.engine.plan
                                     : plan_for(architecture_for(builder.engine.kind), problem);
}

MaybeTable table_for(Builder& builder, const SlotArrays& slots, const Tile& tile,
                     const MaybeTable& at_hand) {
  if (!tile.loop || !builder.plan.sorts) return at_hand;
  if (at_hand) {
    // Another height leaves some threadgroups with no rows, and persistent ones expect their own.
    const int most_ratio = tile.loop->most_groups ? 1 : 4;
    const auto [low, high] = std::minmax(at_hand->tile_rows, tile.bm);
    if (high <= low * most_ratio) return at_hand;
  }
  return sort_for_tiles(builder, slots, tile.bm);
}

Arrays gather_qmm(Builder& builder, const mx::array& x, const Weights& weights,
                  const MaybeArray& lhs_indices, const MaybeArray& rhs_indices, bool transpose) {
  constexpr const char* op = "gather_qmm";
  const mx::Stream s = builder.stream;
  std::optional<cache::Cached> cached = cached_if_on_disk(op, weights, builder);
  Matrix matrix = checked_matrix({op, "", "w"}, cached ? cached->weights(weights) : weights,
                                 std::nullopt, builder);
  if (weights.lora_a) refuse(op, "only expert_mlp takes an adapter");
  // As in MLX, a lone vector is allowed only where there are no indices.
  check_axes(op, x, lhs_indices || rhs_indices || weights.weight.ndim() > 2 ? 2 : 1, "x");
  const mx::array& like = matrix.scales ? *matrix.scales : matrix.codes;
  const bool promotes = matrix.format.layout != Layout::blocks && is_float(like.dtype());
  const mx::Dtype type = promotes ? mx::promote_types(x.dtype(), like.dtype()) : x.dtype();
  check_float(op, type, "x");
  const int K = transpose ? matrix.length : matrix.rows;
  const int columns = transpose ? matrix.rows : matrix.length;
  if (x.shape(-1) != K) {
    refuse(op, "x has shape ", x.shape(), ", but w of shape ", weights.weight.shape(),
           " with bits=", matrix.format.bits, " and transpose=", transpose ? "True" : "False",
           " needs a last axis of ", K);
  }
  if (lhs_indices) check_ids(op, *lhs_indices, "lhs_indices");
  if (rhs_indices) check_ids(op, *rhs_indices, "rhs_indices");

  const bool is_one_matrix = !lhs_indices && !rhs_indices && weights.weight.ndim() == 2;
  const int source_axes = is_one_matrix ? 1 : 2;
  const mx::Shape x_batch(x.shape().begin(), x.shape().end() - source_axes);
  const mx::Shape w_batch = batch_shape(weights.weight);
  const mx::Shape& left = lhs_indices ? lhs_indices->shape() : x_batch;
  const mx::Shape& right = rhs_indices ? rhs_indices->shape() : w_batch;
  mx::Shape shape;
  try {
    shape = mx::broadcast_shapes(left, right);
  } catch (const std::invalid_argument&) {
    refuse(op, lhs_indices ? "lhs_indices" : "x's batch", " has shape ", left, " and ",
           rhs_indices ? "rhs_indices" : "w's batch", " has shape ", right,
           ", but they need to broadcast");
  }
  const int rows = is_one_matrix ? 1 : x.shape(-2);
  checked_range(op, size_of(shape) * rows, 0, kMostSlots, "the count of output rows");
  checked_range(op, size_of(x_batch) * rows, 0, kMostRows, "the count of rows in x");
  if (builder.engine.kind == EngineKind::stock) return {};

  const auto fixed = [&](mx::array y) {
    return with_fixed_shapes(
        op, std::move(y), {&x, &weights.weight, pointer_to(lhs_indices), pointer_to(rhs_indices)},
        s);
  };
  if (size_of(shape) == 0 || rows == 0 || x.size() == 0 || weights.weight.size() == 0) {
    if (!is_one_matrix) shape.push_back(rows);
    shape.push_back(columns);
    return {fixed(mx::zeros(shape, type, s))};
  }

  if (!weights.scales && is_column_major(matrix.codes)) {
    matrix.codes = mx::swapaxes(matrix.codes, -1, -2, s);
    std::swap(matrix.rows, matrix.length);
    matrix.params.expert_rows = matrix.rows;
    transpose = !transpose;
  }
  mx::array typed = mx::astype(x, type, s);
  if (builder.engine.runs_shaders() || transpose) pad_to_packs(typed, s);
  pad_to_packs(matrix, s);
  const bool needs_sources = lhs_indices || !repeats_in_segments(x_batch, shape);
  const SlotArrays slots{
      .x = std::move(typed),
      .ids = is_one_matrix ? std::nullopt : broadcast_ids(rhs_indices, w_batch, shape, builder),
      .source_ids =
          needs_sources ? broadcast_ids(lhs_indices, x_batch, shape, builder) : std::nullopt,
      .layout = {cached ? cached->layer->experts : matrix.experts, source_axes}};
  Problem problem = problem_for(type, matrix.has_float32_codes(), transpose);
  problem.is_unquantized = !matrix.scales;
  problem.first = {.weight_rows = columns, .K = K};
  plan_matmuls(builder, slots, problem);
  const Tile& tile = builder.plan.tile;
  const auto product = [&](const SlotArrays& own) {
    return multiply(builder, own, table_for(builder, own, tile), matrix, nullptr, std::nullopt,
                    {.tile = tile, .transpose = transpose, .out_type = type});
  };
  mx::array y = !cached || cache::skips_fetch(*cached->layer, slots.ids->size())
                    ? product(slots)
                    : streamed_rows(builder, cached->layer, cached->projections, slots, product);
  if (y.shape(-1) != columns) y = mx::split(y, mx::Shape{columns}, -1, s)[0];
  // Indices that were made up or broadcast here hold the batch's shape.
  const auto is_as_given = [&](const MaybeArray& ids) { return ids && ids->shape() == shape; };
  const bool follows_shapes =
      (is_one_matrix || is_as_given(rhs_indices)) && (!needs_sources || is_as_given(lhs_indices));
  return {follows_shapes ? y : fixed(y)};
}

}  // namespace moe
