#include "csrc/bindings/bindings.h"

namespace moe {
namespace {

using MaybeBorrowed = std::optional<const mx::array*>;

// The fields of mlx_moe.ExpertWeights, in order. The caller's tuple keeps them alive.
using WeightFields = std::tuple<const mx::array&, const mx::array&, MaybeBorrowed,
                                std::optional<int64_t>, std::optional<int64_t>, std::string_view,
                                MaybeBorrowed, MaybeBorrowed, std::optional<GivenBlock>, bool>;

Weights weights_of(const WeightFields& fields) {
  const auto& [weight, scales, biases, group_size, bits, mode, bias, global_scale, block,
               preshuffled] = fields;
  return {weight, scales,     biases.value_or(nullptr), group_size,
          bits,   mode,       bias.value_or(nullptr),   global_scale.value_or(nullptr),
          block,  preshuffled};
}

Arrays bound_gather_qmm(Builder& builder, const mx::array& x, const WeightFields& weights,
                        const MaybeArray& lhs_indices, const MaybeArray& rhs_indices,
                        bool transpose) {
  return gather_qmm(builder, x, weights_of(weights), lhs_indices, rhs_indices, transpose);
}

Arrays bound_expert_mlp(Builder& builder, const mx::array& x, const mx::array& ids,
                        const MaybeArray& weights, const std::optional<WeightFields>& gate,
                        const WeightFields& up, const WeightFields& down,
                        const std::tuple<int, float, float>& activation,
                        const MaybeArray& expert_map, std::optional<mx::Dtype> type,
                        bool fp8_activations) {
  const auto [kind, alpha, limit] = activation;
  return expert_mlp(builder, x, ids, weights,
                    gate ? std::optional(weights_of(*gate)) : std::nullopt, weights_of(up),
                    weights_of(down), Activation(kind), {alpha, limit}, expert_map, type,
                    fp8_activations);
}

}  // namespace

void bind_matmuls(nb::module_& module) {
  def_op(module, "gather_qmm", &bound_gather_qmm, "x"_a, "weights"_a, "lhs_indices"_a.none(),
         "rhs_indices"_a.none(), "transpose"_a);
  def_op(module, "expert_mlp", &bound_expert_mlp, "x"_a, "ids"_a, "weights"_a.none(),
         "gate"_a.none(), "up"_a, "down"_a, "activation"_a, "expert_map"_a.none(), "dtype"_a.none(),
         "fp8_activations"_a);
}

}  // namespace moe
