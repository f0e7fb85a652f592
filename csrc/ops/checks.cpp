#include "csrc/ops/checks.h"

#include "csrc/primitives/dense.h"
#include "mlx/ops.h"

namespace moe {

void check_ids(const char* op, const mx::array& ids, const char* name) {
  if (!mx::issubdtype(ids.dtype(), mx::integer)) {
    refuse(op, name, " has type ", ids.dtype(), ", but needs an integer type");
  }
  checked_range(op, ids.size(), 0, kMostSlots, "the size of ", name);
}

mx::array readable_ids(const mx::array& ids, const Builder& builder) {
  if (ids.itemsize() >= 4) return dense(ids, Alignment::element, builder);
  return dense(mx::astype(ids, mx::int32, builder.stream), Alignment::element, builder);
}

void check_expert_map(const char* op, const MaybeArray& expert_map) {
  if (!expert_map) return;
  check_ids(op, *expert_map, "expert_map");
  if (expert_map->ndim() != 1) {
    refuse(op, "expert_map has shape ", expert_map->shape(), ", but needs one axis");
  }
}

mx::array checked_ids(const mx::array& ids, int bound, mx::Stream s) {
  const mx::array is_kept = mx::less(mx::astype(ids, mx::uint64, s), mx::array(uint64_t(bound)), s);
  return mx::where(is_kept, mx::astype(ids, mx::int32, s), mx::array(-1), s);
}

mx::array mapped_ids(const mx::array& ids, const mx::array& map, const Builder& builder) {
  const mx::Stream s = builder.stream;
  const mx::array padded = mx::concatenate({mx::astype(map, mx::int32, s), mx::array({-1})}, s);
  return readable_ids(mx::take(padded, checked_ids(ids, int(map.size()), s), s), builder);
}

MaybeArray narrowed_ids(const MaybeArray& ids, const Builder& builder) {
  if (!ids) return std::nullopt;
  if (ids->itemsize() < 8) return readable_ids(*ids, builder);
  const mx::Stream stream = builder.stream;
  const mx::array bounded =
      mx::minimum(mx::astype(*ids, mx::uint64, stream), mx::array(uint64_t(UINT32_MAX)), stream);
  return readable_ids(mx::astype(bounded, mx::uint32, stream), builder);
}

}  // namespace moe
