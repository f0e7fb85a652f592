// The matmuls on experts that stay on disk. A row's bits depend only on the plan and on its own
// expert's rows, so experts can go in groups. The care is all in how a token's rows are summed.
#include "csrc/cache/fetch.h"
#include "csrc/cpu/matmul.h"
#include "csrc/ops/checks.h"
#include "csrc/ops/mlp.h"
#include "csrc/primitives/unpermute.h"
#include "mlx/ops.h"

namespace moe {
namespace {

using cache::Places;
using cache::Unit;

SlotArrays in_pool(SlotArrays slots, const Places& places, const cache::Layer& layer,
                   const Builder& builder) {
  if (slots.lora_ids) {
    const mx::Stream s = builder.stream;
    const mx::array ids = mx::astype(*slots.ids, mx::int32, s);
    const mx::array is_dropped = mx::less(places.by_slot, mx::array(0), s);
    slots.lora_ids = readable_ids(mx::where(is_dropped, places.by_slot, ids, s), builder);
  }
  slots.ids = readable_ids(places.by_slot, builder);
  slots.layout.experts = layer.capacity();
  return slots;
}

// Down's rows in float32, from the batches that the CPU's summing kernel would form.
mx::array rows_on_cpu(const Mlp& mlp, const SlotArrays& given) {
  const mx::Stream s = mlp.builder.stream;
  const int top_k = given.ids->shape(-1), tokens = int(given.ids->size()) / top_k;
  const SlotArrays slots = mlp.hidden(given).first;
  const MaybeArray lora_rows = adapter_rows(mlp.builder, slots, {}, {}, mlp.down, nullptr);
  Arrays spans;
  for (int first = 0, end; first < tokens; first = end) {
    end = top_k == 1 ? tokens : first + cpu::summed_span(tokens - first);
    const auto own = [&](const MaybeArray& array) -> MaybeArray {
      if (!array) return std::nullopt;
      const mx::array rows = mx::flatten(*array, 0, int(slots.ids->ndim()) - 1, s);
      return mx::split(rows, mx::Shape{first * top_k, end * top_k}, 0, s)[1];
    };
    const SlotArrays span{.x = own(slots.x),
                          .ids = own(slots.ids),
                          .layout = slots.layout,
                          .lora_ids = own(slots.lora_ids)};
    spans.push_back(multiply(mlp.builder, span, std::nullopt, mlp.down, nullptr, std::nullopt,
                             {.lora_rows = pointer_to(own(lora_rows))}));
  }
  return mx::concatenate(spans, 0, s);
}

// How the CPU's kernel rounds a weighted sum depends on the instruction set. So that kernel does
// this sum too: each row is an expert of its own, a 1 x H matrix that multiplies a one.
mx::array summed_on_cpu(const Mlp& mlp, const mx::array& rows, const SlotArrays& slots,
                        const mx::array& weights) {
  Builder& builder = mlp.builder;
  const mx::Stream s = builder.stream;
  const int count = rows.shape(0), columns = rows.shape(1);
  const mx::array ids = checked_ids(*slots.ids, slots.layout.experts, s);
  const mx::array order = mx::argsort(ids, -1, s);
  const mx::array numbers = mx::reshape(mx::arange(count, s), ids.shape(), s);
  const mx::array kept = mx::where(mx::less(ids, mx::array(0), s), ids, numbers, s);
  mx::Shape ones = ids.shape();
  ones.back() = 1;
  const SlotArrays sorted{
      .x = mx::ones(ones, mx::float32, s),
      .ids = numbers,
      .expert_map = readable_ids(mx::flatten(mx::take_along_axis(kept, order, -1, s), s), builder),
      .layout = {count, 1}};

  const mx::array one = mx::zeros({1, 1, columns}, mx::float32, s);
  Matrix matrix = plain_matrix(one, builder);
  matrix.codes = mx::reshape(rows, {count, 1, columns}, s);
  matrix.experts = count;
  pad_to_packs(matrix, s);
  const mx::array y = multiply(builder, sorted, std::nullopt, matrix, nullptr,
                               mx::take_along_axis(weights, order, -1, s),
                               {.transpose = false, .out_type = mlp.type});
  return y.shape(-1) == columns ? y : mx::split(y, mx::Shape{columns}, -1, s)[0];
}

}  // namespace

std::optional<cache::Cached> cached_if_on_disk(const char* op, const Weights& weights,
                                               const Builder& builder) {
  if (builder.engine.kind == EngineKind::stock || !cache::is_on_disk(weights.weight)) return {};
  check_axes(op, weights.weight, 3, "a weight on disk");
  return std::make_optional<cache::Cached>(op, builder.stream);
}

mx::array streamed_rows(Builder& builder, const std::shared_ptr<const cache::Layer>& layer,
                        uint32_t projections, const SlotArrays& slots,
                        const std::function<mx::array(const SlotArrays&)>& product, Arrays inputs) {
  inputs.push_back(*slots.x);
  if (slots.source_ids) inputs.push_back(*slots.source_ids);
  return cache::with_experts(
      builder, layer, projections, Unit::expert, *slots.ids, inputs,
      [&](const Places& places) { return product(in_pool(slots, places, *layer, builder)); });
}

mx::array streamed_mlp(const Mlp& mlp, const std::shared_ptr<const cache::Layer>& layer,
                       uint32_t first_projections, uint32_t projections, SlotArrays slots,
                       const MaybeArray& weights) {
  Builder& builder = mlp.builder;
  const Plan& plan = builder.plan;
  if (slots.expert_map) {
    slots.ids = mapped_ids(*slots.ids, *std::exchange(slots.expert_map, {}), builder);
  }
  const auto rows = [&](uint32_t needed, const auto& product) {
    return streamed_rows(builder, layer, needed, slots, product, mlp.adapters());
  };
  const auto by_tokens = [&](uint32_t needed, const auto& product) {
    Arrays inputs = mlp.adapters();
    inputs.insert(inputs.end(), {*slots.x, *weights});
    return cache::with_experts(builder, layer, needed, Unit::token, *slots.ids, inputs, product);
  };
  if (!weights) return rows(projections, [&](auto& own) { return mlp.whole(own, std::nullopt); });

  const bool fits = std::min<int64_t>(slots.ids->size(), layer->experts) <= layer->capacity();
  if (!builder.engine.runs_shaders()) {
    if (!fits) {
      const mx::array all = rows(projections, [&](auto& own) { return rows_on_cpu(mlp, own); });
      return summed_on_cpu(mlp, all, slots, *weights);
    }
    // The CPU sums in the order of the ids, so it has to see the real ones.
    return by_tokens(projections, [&](const Places& places) {
      return mlp.whole(
          {slots.x, slots.ids, {}, places.by_expert, {layer->capacity(), 1}, slots.lora_ids},
          weights);
    });
  }
  if (fits || !(plan.tile.loop || plan.down.loop)) {
    return by_tokens(projections, [&](const Places& places) {
      return mlp.whole(in_pool(slots, places, *layer, builder), weights);
    });
  }
  if (plan.down.loop) {
    const mx::array all = rows(projections, [&](const SlotArrays& given) {
      const auto [own, table] = mlp.hidden(given);
      return mlp.projected_down(own, table, std::nullopt, mlp.rows_type(own));
    });
    return sum_slots(builder, all, slots, weights, mlp.type);
  }
  // Tiles need all of an expert's slots, and then a GEMV needs all of a token's.
  slots.x = rows(first_projections, [&](auto& own) { return *mlp.hidden(own).first.x; });
  return by_tokens(projections & ~first_projections, [&](const Places& places) {
    return mlp.projected_down(in_pool(slots, places, *layer, builder), {}, weights, mlp.type);
  });
}

}  // namespace moe
