#include "csrc/bindings/bindings.h"
#include "csrc/bindings/weights.h"

namespace moe {
namespace {

Arrays bound_gather_qmm(Builder& builder, const mx::array& x, const GivenWeights& w,
                        const MaybeArray& lhs_indices, const MaybeArray& rhs_indices,
                        bool transpose) {
  return gather_qmm(builder, x, *w.weights, lhs_indices, rhs_indices, transpose);
}

Arrays bound_expert_mlp(Builder& builder, const mx::array& x, const mx::array& ids,
                        const MaybeArray& weights, const GivenWeights& gate, const GivenWeights& up,
                        const GivenWeights& down, const std::tuple<int, float, float>& activation,
                        const MaybeArray& expert_map, std::optional<mx::Dtype> type,
                        bool fp8_activations) {
  const auto [kind, alpha, limit] = activation;
  return expert_mlp(builder, x, ids, weights, gate.weights, *up.weights, *down.weights,
                    Activation(kind), {alpha, limit}, expert_map, type, fp8_activations);
}

}  // namespace

void bind_matmuls(nb::module_& module) {
  def_op(module, "gather_qmm", &bound_gather_qmm, "x"_a, "w"_a, "lhs_indices"_a.none(),
         "rhs_indices"_a.none(), "transpose"_a);
  def_op(module, "expert_mlp", &bound_expert_mlp, "x"_a, "ids"_a, "weights"_a.none(),
         "gate"_a.none(), "up"_a, "down"_a, "activation"_a, "expert_map"_a.none(), "dtype"_a.none(),
         "fp8_activations"_a);
}

}  // namespace moe
