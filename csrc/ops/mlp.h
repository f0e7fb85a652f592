// The launches of an expert layer that has been validated and planned.
#pragma once

#include "csrc/cache/layer.h"
#include "csrc/ops/ops.h"

namespace moe {

struct Projections {
  std::optional<Matrix> gate;
  Matrix up;
  Matrix down;
};

// Validates a layer's arguments. `first_projections` gets `cached`'s bits for the gate and up.
Projections checked_layer(const char* op, const Builder& builder, const LayerArguments& arguments,
                          cache::Cached* cached = nullptr, uint32_t* first_projections = nullptr);

// For a layer with so many experts. Adapters are indexed by the ids, so those are then mapped
// first.
SlotArrays layer_slots(const Builder& builder, const LayerArguments& arguments,
                       const Projections& projections, int experts);

mx::Shape result_shape(const LayerArguments& arguments, const Matrix& down);

// All but the slots, which `plan_matmuls` fills in.
Problem layer_problem(const LayerArguments& arguments, const Projections& projections);

// A x in float32 for each slot, the gate's first, if either has an adapter. `tile` is the one that
// their weights have, and `table` its own.
MaybeArray adapter_rows(Builder& builder, const SlotArrays& slots, const MaybeTable& table,
                        const Tile& tile, const Matrix& up, const Matrix* gate);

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
  std::pair<SlotArrays, MaybeTable> hidden(SlotArrays slots) const;

  // Of the rows that a later launch sums.
  mx::Dtype rows_type(const SlotArrays& slots) const;

  // In one launch, apart from an adapter's A.
  mx::array projected_down(const SlotArrays& slots, const MaybeTable& table,
                           const MaybeArray& weights, mx::Dtype out_type) const;

  // Leaves down's table in `sorted`, if that is given.
  mx::array whole(const SlotArrays& slots, const MaybeArray& weights,
                  MaybeTable* sorted = nullptr) const;

  // Every A and B.
  Arrays adapters() const;
};

// Nothing for the stock engine, which only validates, for which the stand-ins will do.
std::optional<cache::Cached> cached_if_on_disk(const char* op, const Weights& weights,
                                               const Builder& builder);

// The same bits as `mlp.whole`, for matrices that lie in a layer's pool. `first_projections` are
// the gate and the up projection.
mx::array streamed_mlp(const Mlp& mlp, const std::shared_ptr<const cache::Layer>& layer,
                       uint32_t first_projections, uint32_t projections, SlotArrays slots,
                       const MaybeArray& weights);

// The same for a `product` that has a part for each id, and slots that have no expert map.
// `inputs` are the other arrays that it reads, apart from the weights.
mx::array streamed_rows(Builder& builder, const std::shared_ptr<const cache::Layer>& layer,
                        uint32_t projections, const SlotArrays& slots,
                        const std::function<mx::array(const SlotArrays&)>& product,
                        Arrays inputs = {});

}  // namespace moe
