// The launches of an expert layer that has been validated and planned.
#pragma once

#include "csrc/cache/layer.h"
#include "csrc/ops/ops.h"

namespace moe {

struct Mlp {
  Builder& builder;
  const Matrix* gate;
  const Matrix& up;
  const Matrix& down;
  Activation activation;
  ActivationParams activation_params;
  std::function<void(mx::array&)> make_input;
  mx::Dtype type;

  // The same slots with down's input as their x, and the table that down needs.
  std::pair<SlotArrays, MaybeArray> hidden(SlotArrays slots) const;

  // Of the rows that a later launch sums.
  mx::Dtype rows_type(const SlotArrays& slots) const;

  mx::array whole(const SlotArrays& slots, const MaybeArray& weights) const;
};

// The same bits as `mlp.whole`, for matrices that lie in a layer's pool. `first_projections` are
// the gate and the up projection.
mx::array streamed_mlp(const Mlp& mlp, const std::shared_ptr<const cache::Layer>& layer,
                       uint32_t first_projections, uint32_t projections, SlotArrays slots,
                       const MaybeArray& weights);

// The same for a `product` that has a part for each id, and slots that have no expert map.
mx::array streamed_rows(Builder& builder, const std::shared_ptr<const cache::Layer>& layer,
                        uint32_t projections, const SlotArrays& slots,
                        const std::function<mx::array(const SlotArrays&)>& product);

}  // namespace moe
