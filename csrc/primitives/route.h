#pragma once

#include "csrc/primitives/node.h"
#include "portable/route_params.h"

namespace moe {

// Ids and weights. `p.tokens` is left to the logits' shape.
std::vector<mx::array> pick_experts(Builder& builder, const RouteParams& p, const mx::array& logits,
                                    const MaybeArray& bias, const MaybeArray& expert_scale);

}  // namespace moe
