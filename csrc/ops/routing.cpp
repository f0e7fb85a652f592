#include "csrc/ops/checks.h"
#include "csrc/ops/ops.h"

namespace moe {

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

  builder.plan = builder.engine.plan.value_or(Plan{.counts_first = choose_counts_first(slots)});
  const Table table = sort_slots(builder,
                                 {.ids = readable_ids(ids, builder),
                                  .expert_map = narrowed_ids(expert_map, builder),
                                  .layout = {int(experts), 0}},
                                 options);
  return {table.row_to_token, table.row_to_slot, table.slot_to_row,
          table.offsets,      table.counts,      table.block_experts};
}

}  // namespace moe
