#include "csrc/primitives/sort.h"

#include "csrc/cpu/routing.h"
#include "csrc/plan/plan.h"
#include "portable/tiles.h"

namespace moe {
namespace {

// x is there only for its shape.
enum Operand { kX, kIds, kSourceIds, kExpertMap, kChunkCounts };

struct SortBase {
  SlotLayout layout;
  SortOptions options;
  bool counts_first;

  SortParams params(const Operands& in) const {
    const SlotParams slots = layout.params(in[kX], in[kIds], in[kSourceIds], in[kExpertMap]);
    const int chunk = choose_sort_chunk(slots.count, slots.experts, counts_first);
    const bool has_tokens = in[kIds] && in[kIds]->ndim() > 1;
    return {.slots = slots,
            .slots_per_token = has_tokens ? std::max(1, in[kIds]->shape(-1)) : 1,
            .block = options.block,
            .capacity = options.capacity,
            .max_rows = options.max_rows,
            .rows = int(options.rows(slots.count, slots.experts)),
            .filler = options.fills_with_slot_count ? slots.count : -1,
            .chunk = chunk,
            .chunks = int(std::max<int64_t>(1, ceil_div(slots.count, chunk))),
            .counted = counts_first};
  }

  bool fits(const Operands& in) const { return layout.fits(in[kX], in[kIds], in[kSourceIds]); }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    const SortParams p = params(in);
    return {p, p.chunks, kSortThreads};
  }

  bool operator==(const SortBase&) const = default;
};

struct CountExperts : SortBase {
  static constexpr const char* kName = "MoeCountExperts";

  std::vector<mx::Shape> shapes(const Operands& in) const {
    return {{params(in).chunks, layout.experts}};
  }

  Shader shader(const Operands&, const Engine&) const {
    return {{"metal/sort.metal"}, template_id("count_experts", kSortThreads), kSortThreads};
  }

  std::function<void()> cpu_task(const Operands&, std::vector<mx::array>&, const Engine&) const {
    throw std::logic_error("the CPU sorts in one step");
  }
};

struct SortExperts : SortBase {
  static constexpr const char* kName = "MoeSortExperts";

  std::vector<mx::Shape> shapes(const Operands& in) const {
    const SortParams p = params(in);
    const mx::Shape slots = in[kX] ? mx::Shape{p.slots.count} : in[kIds]->shape();
    return {{p.rows}, {p.rows}, slots, {layout.experts + 1}, {layout.experts}, {p.rows / p.block}};
  }

  Shader shader(const Operands&, const Engine&) const {
    return {{"metal/sort.metal"}, template_id("sort_experts", kSortThreads), kSortThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine&) const {
    const SortParams p = params(in);
    const Slots slots = host_slots(p.slots, in[kIds], in[kSourceIds], in[kExpertMap]);
    const cpu::Table table{data_of<int>(out[0]), data_of<int>(out[1]), data_of<int>(out[2]),
                           data_of<int>(out[3]), data_of<int>(out[4]), data_of<int>(out[5])};
    return [=] { cpu::sort_slots(p, slots, table); };
  }
};

struct SortForTiles : SortBase {
  static constexpr const char* kName = "MoeSortForTiles";

  // Two axes, since the table can be longer than one may be.
  std::vector<mx::Shape> shapes(const Operands& in) const {
    const SortParams p = params(in);
    const int64_t words = p.rows / p.block * (sizeof(RowTile) / sizeof(int)) + p.slots.count;
    const int parts = int(words / INT_MAX + 1);
    return {{parts, int(ceil_div(words, parts))}};
  }

  Shader shader(const Operands&, const Engine&) const {
    return {{"metal/sort.metal"}, template_id("sort_for_tiles", kSortThreads), kSortThreads};
  }

  std::function<void()> cpu_task(const Operands&, std::vector<mx::array>&, const Engine&) const {
    throw std::logic_error("the CPU sorts inside its matmul");
  }
};

template <typename Sort>
std::vector<mx::array> sorted(Builder& builder, const SlotArrays& slots, const SortOptions& options,
                              int outputs) {
  const bool counts_first = builder.engine.runs_shaders() && builder.plan.counts_first;
  const SortBase sort{slots.layout, options, counts_first};
  MaybeArray chunk_counts;
  if (counts_first) {
    chunk_counts = apply(builder, CountExperts{sort},
                         {slots.x, slots.ids, slots.source_ids, slots.expert_map}, {mx::int32})[0];
  }
  return apply(builder, Sort{sort},
               {slots.x, slots.ids, slots.source_ids, slots.expert_map, chunk_counts},
               std::vector(outputs, mx::int32));
}

}  // namespace

std::vector<mx::array> sort_slots(Builder& builder, const SlotArrays& slots,
                                  const SortOptions& options) {
  return sorted<SortExperts>(builder, slots, options, 6);
}

Table sort_for_tiles(Builder& builder, const SlotArrays& slots, int tile_rows) {
  return {sorted<SortForTiles>(builder, slots, {.block = tile_rows}, 1)[0], tile_rows};
}

}  // namespace moe
