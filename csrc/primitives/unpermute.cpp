#include "csrc/primitives/unpermute.h"

#include "csrc/primitives/types.h"
#include "metal/portable/routing_params.h"

namespace moe {
namespace {

struct Unpermute {
  static constexpr const char* kName = "MoeUnpermute";
  enum Operand { kRows, kSlotToRow, kWeights };

  bool rows_are_slots;
  int columns;
  Element out_type;

  int width() const { return columns % 8 == 0 ? 8 : 1; }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = in[rows_are_slots ? kWeights : kSlotToRow]->shape();
    shape.back() = columns;
    return {shape};
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {
        "metal/unpermute.metal", nullptr,
        template_id("unpermute", shader_type(in[kRows]->dtype()), shader_type(out_type), width()),
        kRowThreads};
  }

  UnpermuteParams params(const Operands& in, const mx::array& out) const {
    return {.tokens = int(out.size() / columns),
            .slots_per_token = in[rows_are_slots ? kWeights : kSlotToRow]->shape(-1),
            .rows = int(in[kRows]->size() / columns),
            .columns = columns,
            .rows_are_slots = rows_are_slots,
            .weight_type = element_of(in[kWeights])};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>& out) const {
    return {params(in, out[0]), ceil_div(out[0].size() / width(), kRowThreads), kRowThreads};
  }

  std::function<void()> cpu_task(const Operands&, std::vector<mx::array>&, const Engine&) const {
    throw std::logic_error("the CPU sums inside its product");
  }

  bool operator==(const Unpermute&) const = default;
};

}  // namespace

mx::array sum_rows(Builder& builder, const mx::array& rows, const mx::array& slot_to_row,
                   const MaybeArray& weights, bool rows_are_slots, mx::Dtype type) {
  const Unpermute op{rows_are_slots, rows.shape(-1), element_of(type)};
  return apply(builder, op, {rows, slot_to_row, weights}, {type})[0];
}

}  // namespace moe
