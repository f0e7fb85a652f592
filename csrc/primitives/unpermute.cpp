#include "csrc/primitives/unpermute.h"

#include "csrc/cpu/routing.h"
#include "csrc/primitives/types.h"

namespace moe {
namespace {

// The sum may end with an expert map, and its gradient ends with the cotangent.
enum Operand { kRows, kTable, kWeights, kExpertMap, kCotangent = kExpertMap };

int width_for(int columns) { return columns % 8 == 0 ? 8 : 1; }

cpu::RoutedRows host_rows(const Operands& in) {
  return {data_of<char>(in[kRows]), element_of(in[kRows]), data_of<uint32_t>(in[kTable]),
          data_of<char>(in[kWeights])};
}

struct Unpermute {
  static constexpr const char* kName = "MoeUnpermute";

  int experts;  // Given only if the rows lie in slot order.
  int columns;
  Element out_type;

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = in[kTable]->shape();
    shape.back() = columns;
    return {shape};
  }

  bool fits(const Operands& in) const {
    return in[kRows]->shape(-1) == columns &&
           (!in[kWeights] || in[kWeights]->size() == in[kTable]->size());
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {{"metal/unpermute.metal"},
            template_id("unpermute", shader_type(in[kRows]->dtype()), shader_type(out_type),
                        width_for(columns)),
            kRowThreads};
  }

  UnpermuteParams params(const Operands& in, const mx::array& out) const {
    return {.tokens = int(out.size() / columns),
            .slots_per_token = in[kTable]->shape(-1),
            .rows = int(in[kRows]->size() / columns),
            .columns = columns,
            .experts = experts,
            .id_words = int(in[kTable]->itemsize() / 4),
            .map_size = in[kExpertMap] ? int(in[kExpertMap]->size()) : -1,
            .weight_type = element_of(in[kWeights])};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>& out) const {
    return {params(in, out[0]), ceil_div(out[0].size() / width_for(columns), kRowThreads),
            kRowThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine&) const {
    return
        [p = params(in, out[0]), rows = host_rows(in), map = data_of<uint32_t>(in[kExpertMap]),
         to = data_of<char>(out[0]), type = out_type] { cpu::unpermute(p, rows, map, to, type); };
  }

  bool operator==(const Unpermute&) const = default;
};

struct UnpermuteGradient {
  static constexpr const char* kName = "MoeUnpermuteGradient";

  int columns;

  std::vector<mx::Shape> shapes(const Operands& in) const {
    return {in[kRows]->shape(), in[kTable]->shape()};
  }

  bool fits(const Operands& in) const {
    return in[kRows]->shape() == mx::Shape{in[kTable]->shape(0), columns} &&
           in[kCotangent]->size() * in[kWeights]->shape(-1) == in[kWeights]->size() * columns;
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {{"metal/unpermute.metal"},
            template_id("unpermute_gradient", shader_type(in[kRows]->dtype()), width_for(columns)),
            kRowThreads};
  }

  UnpermuteParams params(const Operands& in) const {
    return {.tokens = int(in[kCotangent]->size() / columns),
            .slots_per_token = in[kWeights]->shape(-1),
            .rows = in[kRows]->shape(0),
            .columns = columns,
            .weight_type = element_of(in[kWeights])};
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    return {params(in), ceil_div(in[kRows]->shape(0), kRowThreads / 32), kRowThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine&) const {
    return [p = params(in), rows = host_rows(in), cotangent = data_of<char>(in[kCotangent]),
            for_rows = data_of<char>(out[0]), for_weights = data_of<float>(out[1])] {
      cpu::unpermute_gradient(p, rows, cotangent, for_rows, for_weights);
    };
  }

  bool operator==(const UnpermuteGradient&) const = default;
};

}  // namespace

std::vector<mx::array> sum_rows_gradient(Builder& builder, const mx::array& rows,
                                         const mx::array& row_to_slot, const mx::array& weights,
                                         const mx::array& cotangent) {
  return apply(builder, UnpermuteGradient{rows.shape(-1)},
               {{rows, Alignment::vector},
                row_to_slot,
                {weights, Alignment::element},
                {cotangent, Alignment::vector}},
               {rows.dtype(), mx::float32});
}

mx::array sum_rows(Builder& builder, const mx::array& rows, const mx::array& slot_to_row,
                   const MaybeArray& weights) {
  const Unpermute op{0, rows.shape(-1), element_of(rows.dtype())};
  return apply(
      builder, op,
      {{rows, Alignment::vector}, slot_to_row, {weights, Alignment::element}, std::nullopt},
      {rows.dtype()})[0];
}

mx::array sum_slots(Builder& builder, const mx::array& rows, const SlotArrays& slots,
                    const MaybeArray& weights, mx::Dtype type) {
  const Unpermute op{slots.layout.experts, rows.shape(-1), element_of(type)};
  return apply(builder, op, {rows, slots.ids, {weights, Alignment::element}, slots.expert_map},
               {type})[0];
}

}  // namespace moe
