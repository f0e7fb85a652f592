// The ops: each validates, chooses and composes primitives. For the stock engine each only
// validates, and returns no arrays.
#pragma once

#include "csrc/ops/weights.h"
#include "csrc/plan/plan.h"
#include "portable/route_params.h"

namespace moe {

using Arrays = std::vector<mx::array>;

Arrays gather_qmm(Builder& builder, const mx::array& x, const Weights& weights,
                  const MaybeArray& lhs_indices, const MaybeArray& rhs_indices, bool transpose);

struct LayerArguments {
  const mx::array& x;
  const mx::array& ids;
  const MaybeArray& weights;
  const std::optional<Weights>& gate;
  const Weights& up;
  const Weights& down;
  Activation activation;
  ActivationParams activation_params;
  const MaybeArray& expert_map;
  std::optional<mx::Dtype> type;
  bool fp8_activations;
};

// The result. In a trace, if the slots were sorted, also their table and its tiles' height.
Arrays expert_mlp(Builder& builder, const LayerArguments& arguments);

// For a layer that is not empty, has widths that are multiples of 16, and leaves its activations
// alone. x and the cotangent are both bfloat16 or both float32. It gives:
//
//   the gradients of x, and in float32 of the routing weights, short of down's bias
//   for each slot its hidden row, and the gradients of up's row and the gate's, if there is one
//   the gradients of A and B for each adapter, in the order up, gate, down
Arrays expert_mlp_gradient(Builder& builder, const LayerArguments& arguments,
                           const mx::array& cotangent, const MaybeTable& table);

// On the CPU: for each id in [0, count), the float32 sum of left.T @ right over its matrices.
Arrays outer_sums(Builder& builder, const mx::array& left, const mx::array& right,
                  const mx::array& ids, int count);

Arrays scaled_mm(Builder& builder, const mx::array& a, const MaybeArray& a_scales,
                 std::optional<GivenBlock> a_block, const mx::array& b, const mx::array& b_scales,
                 GivenBlock b_block, bool preshuffled, const MaybeArray& indices, mx::Dtype type);

// Codes and scales.
Arrays cast(Builder& builder, const char* op, const mx::array& x, GivenBlock block,
            const MaybeArray& pos_to_token, const MaybeArray& x_scales, bool round_scales,
            bool swiglu);

Arrays cast_back(Builder& builder, const mx::array& codes, const mx::array& scales,
                 GivenBlock block, mx::Dtype type);

// The six arrays of a routing table.
Arrays sort_experts(Builder& builder, const char* op, const mx::array& ids, int64_t experts,
                    int64_t block_size, std::optional<int64_t> capacity,
                    std::optional<int64_t> max_rows, const MaybeArray& expert_map,
                    bool fills_with_slot_count);

// The choices that are not sizes, which Python has checked already.
struct RouteOptions {
  Score score;
  Rank rank;
  bool ties_to_higher;
  bool group_ties_to_higher;
  int group_best_of;
  bool losers_score_zero;
};

Arrays route(Builder& builder, const mx::array& logits, int64_t top_k, const MaybeArray& bias,
             std::optional<int64_t> groups, std::optional<int64_t> top_groups, bool normalize,
             float scale, const MaybeArray& expert_scale, const RouteOptions& options);

// Rows of x, whose first axes are `sources`, in the order of `table`.
Arrays permute(Builder& builder, const mx::array& x, const mx::array& table,
               const std::vector<int>& sources);

Arrays unpermute(Builder& builder, const mx::array& rows, const mx::array& row_to_slot,
                 const mx::array& slot_to_row, const MaybeArray& weights);

// For arguments that unpermute has accepted.
Arrays unpermute_gradient(Builder& builder, const mx::array& rows, const mx::array& row_to_slot,
                          const mx::array& weights, const mx::array& cotangent);

// The architecture that plans for an engine on this machine.
const Architecture& architecture_for(EngineKind engine);

// A problem with its types filled in, and its sizes left at zero.
Problem problem_for(mx::Dtype x_type, bool has_float32_weights, bool transpose);

// Fills in the problem's slots, and sets the builder's plan.
void plan_matmuls(Builder& builder, const SlotArrays& slots, Problem problem);

// Sorts the slots, if the plan says so and the tile needs it, unless the table at hand will do.
MaybeTable table_for(Builder& builder, const SlotArrays& slots, const Tile& tile,
                     const MaybeTable& at_hand = {});

}  // namespace moe
