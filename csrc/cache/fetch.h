// The primitive that brings a call's experts into the pool, and launches the kernels on them.
//
// The thread that evaluates waits for the ids and reads what is missing, and only then queues the
// launches. So no GPU ever waits for a disk, and a failed read is an ordinary exception.
#pragma once

#include "csrc/cache/layer.h"

namespace moe::cache {

// What stays in one launch when the experts do not all fit, and what the result has a part for.
enum class Unit {
  expert,  // All of an expert's slots. There is a part for each id.
  token,   // All of a token's slots. There is a part for each row of ids.
};

// Two ways to send the kernels to the right places. Slots that are not in a launch are dropped.
struct Places {
  mx::array by_slot;    // In place of the ids.
  mx::array by_expert;  // As an expert map. Only for Unit::expert, or where everything fits.
};

// What `build` makes, once the `projections` of the experts `ids` are in the pool. `ids` are dense.
// `build` may use them and `inputs`, but no other array that has yet to be evaluated.
mx::array with_experts(const Builder& builder, const std::shared_ptr<const Layer>& layer,
                       uint32_t projections, Unit unit, const mx::array& ids,
                       std::vector<mx::array> inputs,
                       const std::function<mx::array(const Places&)>& build);

// Whether all of the layer's experts lie in order in the pool for good, so that a call needs no
// fetch. It then counts as many hits as the call could have.
bool skips_fetch(const Layer& layer, int64_t ids);

}  // namespace moe::cache
