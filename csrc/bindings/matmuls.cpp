#include "csrc/bindings/bindings.h"
#include "csrc/bindings/weights.h"

namespace moe {
namespace {

Arrays bound_gather_qmm(Builder& builder, const mx::array& x, const GivenWeights& w,
                        const MaybeArray& lhs_indices, const MaybeArray& rhs_indices,
                        bool transpose) {
  return gather_qmm(builder, x, *w.weights, lhs_indices, rhs_indices, transpose);
}

using Formula = std::tuple<int, float, float>;

// Binds an op that takes a layer's arguments, and then `More`.
template <auto Op, typename... More, typename... Names>
void def_layer_op(nb::module_& module, const char* name, Names... names) {
  const auto bound = [](Builder& builder, const mx::array& x, const mx::array& ids,
                        const MaybeArray& weights, const GivenWeights& gate, const GivenWeights& up,
                        const GivenWeights& down, const Formula& activation,
                        const MaybeArray& expert_map, std::optional<mx::Dtype> type,
                        bool fp8_activations, More... more) {
    const auto [kind, alpha, limit] = activation;
    return Op(builder,
              {x,
               ids,
               weights,
               gate.weights,
               *up.weights,
               *down.weights,
               Activation(kind),
               {alpha, limit},
               expert_map,
               type,
               fp8_activations},
              more...);
  };
  def_op(module, name, +bound, "x"_a, "ids"_a, "weights"_a.none(), "gate"_a.none(), "up"_a,
         "down"_a, "activation"_a, "expert_map"_a.none(), "dtype"_a.none(), "fp8_activations"_a,
         names...);
}

Arrays bound_gradient(Builder& builder, const LayerArguments& arguments, const mx::array& cotangent,
                      const MaybeArray& table, int tile_rows) {
  return expert_mlp_gradient(builder, arguments, cotangent,
                             table ? MaybeTable({*table, tile_rows}) : std::nullopt);
}

}  // namespace

void bind_matmuls(nb::module_& module) {
  def_op(module, "gather_qmm", &bound_gather_qmm, "x"_a, "w"_a, "lhs_indices"_a.none(),
         "rhs_indices"_a.none(), "transpose"_a);
  def_layer_op<expert_mlp>(module, "expert_mlp");
  def_layer_op<bound_gradient, const mx::array&, const MaybeArray&, int>(
      module, "expert_mlp_gradient", "cotangent"_a, "table"_a.none(), "tile_rows"_a);
  module.def(
      "outer_sums",
      [](const Engine& engine, mx::StreamOrDevice stream, const mx::array& left,
         const mx::array& right, const mx::array& ids, int count) {
        Builder builder = builder_for(engine, stream);
        return outer_sums(builder, left, right, ids, count)[0];
      },
      "engine"_a, "stream"_a.none(), "left"_a, "right"_a, "ids"_a, "count"_a);
}

}  // namespace moe
