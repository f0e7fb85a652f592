#include "csrc/ops/checks.h"
#include "csrc/ops/ops.h"
#include "csrc/primitives/permute.h"
#include "csrc/primitives/route.h"
#include "csrc/primitives/unpermute.h"
#include "mlx/ops.h"

namespace moe {
namespace {

// Choosing takes a round over all experts for each of the k.
constexpr int kMostTopK = 4096;

void check_table(const char* op, const mx::array& table) {
  if (!mx::issubdtype(table.dtype(), mx::integer)) {
    refuse(op, "routing holds an array of type ", table.dtype(), ", but needs integers");
  }
  checked_range(op, table.size(), 0, kMostRows, "the count of the routing's rows");
}

}  // namespace

Arrays sort_experts(Builder& builder, const char* op, const mx::array& ids, int64_t experts,
                    int64_t block_size, std::optional<int64_t> capacity,
                    std::optional<int64_t> max_rows, const MaybeArray& expert_map,
                    bool fills_with_slot_count) {
  check_axes(op, ids, 1, "ids");
  check_ids(op, ids, "ids");
  check_expert_map(op, expert_map);
  checked_range(op, experts, 1, kMostExperts, "num_experts");
  const int64_t slots = ids.size();
  const SortOptions options{
      .block = checked_range(op, block_size, 1, kMostWidth, "block_size"),
      .capacity = checked_range(op, std::min<int64_t>(capacity.value_or(INT_MAX), INT_MAX), 0,
                                INT_MAX, "capacity"),
      .max_rows = max_rows ? checked_range(op, *max_rows, 0, slots, "max_rows") : INT_MAX,
      .fills_with_slot_count = fills_with_slot_count};
  checked_range(op, options.rows(slots, experts), 0, kMostRows, "the count of padded rows");
  if (builder.engine.kind == EngineKind::stock) return {};

  const bool counts_first = slots > architecture_for(builder.engine.kind).most_slots_in_one_sort;
  builder.plan = builder.engine.plan.value_or(Plan{.counts_first = counts_first});
  return sort_slots(builder,
                    {.ids = readable_ids(ids, builder),
                     .expert_map = narrowed_ids(expert_map, builder),
                     .layout = {int(experts), 0}},
                    options);
}

Arrays route(Builder& builder, const mx::array& logits, int64_t top_k, const MaybeArray& bias,
             std::optional<int64_t> groups, std::optional<int64_t> top_groups, bool normalize,
             float scale, const MaybeArray& expert_scale, const RouteOptions& options) {
  constexpr const char* op = "route";
  check_axes(op, logits, 1, "logits");
  check_float(op, logits.dtype(), "logits");
  const int experts = checked_range(op, logits.shape(-1), 1, kMostExperts, "the count of experts");
  RouteParams p{.experts = experts,
                .top_k = checked_range(op, top_k, 1, std::min(experts, kMostTopK), "top_k"),
                .score = options.score,
                .rank = options.rank,
                .ties_to_higher = options.ties_to_higher,
                .group_best_of = options.group_best_of,
                .group_ties_to_higher = options.group_ties_to_higher,
                .losers_score_zero = options.losers_score_zero,
                .normalize = normalize,
                .scale = scale};
  checked_range(op, logits.size() / experts * top_k, 0, kMostSlots, "the count of slots");
  const auto checked_type = [&](const MaybeArray& array, const char* name) {
    if (!array) return Element::none;
    check_float(op, array->dtype(), name);
    check_shape(op, *array, {experts}, name);
    return element_of(array->dtype());
  };
  p.bias_type = checked_type(bias, "bias");
  p.expert_scale_type = checked_type(expert_scale, "expert_scale");

  if (groups.has_value() != top_groups.has_value()) {
    refuse(op, groups ? "top_groups" : "groups",
           " is None, but groups and top_groups need each other");
  }
  if (groups) {
    checked_range(op, *groups, 1, kMostGroups, "groups");
    if (experts % *groups != 0) {
      refuse(op, "groups is ", *groups, ", but needs to divide the ", experts, " experts");
    }
    p.top_groups = checked_range(op, *top_groups, 1, *groups, "top_groups");
    p.groups = *top_groups < *groups ? int(*groups) : 0;
    const int64_t competing = experts / *groups * *top_groups;
    if (top_k > competing && !options.losers_score_zero) {
      refuse(op, "top_k is ", top_k, ", but needs to be at most the ", competing,
             " experts in the top_groups");
    }
  }
  if (builder.engine.kind == EngineKind::stock) return {};
  return pick_experts(builder, p, logits, bias, expert_scale);
}

Arrays permute(Builder& builder, const mx::array& x, const mx::array& table,
               const std::vector<int>& sources) {
  constexpr const char* op = "permute";
  check_table(op, table);
  const mx::Shape leading(sources.begin(), sources.end());
  if (x.ndim() < leading.size() || !std::equal(leading.begin(), leading.end(), x.shape().begin())) {
    refuse(op, "x has shape ", x.shape(), ", but the routing needs it to start with ", leading);
  }
  int64_t row_bytes = x.itemsize();
  for (size_t axis = leading.size(); axis < x.ndim(); axis++) {
    row_bytes = checked_range(op, row_bytes * x.shape(axis), 0, INT_MAX, "a row's size in bytes");
  }
  if (row_bytes != 0)
    checked_range(op, x.nbytes() / row_bytes, 0, kMostRows, "the count of rows in x");
  if (builder.engine.kind == EngineKind::stock) return {};
  return {copy_rows(builder, x, *narrowed_ids(table, builder), int(leading.size()))};
}

Arrays unpermute(Builder& builder, const mx::array& rows, const mx::array& row_to_slot,
                 const mx::array& slot_to_row, const MaybeArray& weights) {
  constexpr const char* op = "unpermute";
  check_table(op, row_to_slot);
  check_ids(op, slot_to_row, "routing.slot_to_row");
  check_axes(op, slot_to_row, 2, "routing.slot_to_row");
  check_float(op, rows.dtype(), "rows");
  if (rows.ndim() != 2 || mx::Shape{rows.shape(0)} != row_to_slot.shape()) {
    refuse(op, "rows has shape ", rows.shape(), ", but the routing needs (", row_to_slot.size(),
           ", H)");
  }
  checked_range(op, rows.shape(1), 0, kMostWidth, "the width of rows");
  if (weights) {
    check_float(op, weights->dtype(), "weights");
    check_shape(op, *weights, slot_to_row.shape(), "weights");
  }
  if (builder.engine.kind == EngineKind::stock) return {};
  return {sum_rows(builder, rows, *narrowed_ids(slot_to_row, builder), weights)};
}

Arrays unpermute_gradient(Builder& builder, const mx::array& rows, const mx::array& row_to_slot,
                          const mx::array& weights, const mx::array& cotangent) {
  if (builder.engine.kind == EngineKind::stock) return {};
  const mx::array typed = mx::astype(cotangent, rows.dtype(), builder.stream);
  return sum_rows_gradient(builder, rows, *narrowed_ids(row_to_slot, builder), weights, typed);
}

}  // namespace moe
