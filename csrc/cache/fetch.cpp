#include "csrc/cache/fetch.h"

#include <numeric>
#include <set>

#include "csrc/cache/recording.h"
#include "csrc/ops/checks.h"
#include "mlx/backend/metal/metal.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace moe::cache {
namespace {

// The work of each launch.
struct Passes {
  std::vector<Group> groups;
  std::vector<int> by_part;  // The launch that makes each part of the result.
};

Group distinct(std::span<const int> ids, Group known = {}) {
  std::copy_if(ids.begin(), ids.end(), std::back_inserter(known), [](int id) { return id >= 0; });
  std::sort(known.begin(), known.end());
  known.erase(std::unique(known.begin(), known.end()), known.end());
  return known;
}

Passes by_experts(const Layer& layer, const std::vector<int>& ids) {
  Passes passes{layer.pool().divide(layer.index, distinct(ids))};
  std::vector<int> by_expert(layer.experts);
  for (size_t pass = 0; pass < passes.groups.size(); pass++) {
    for (const int expert : passes.groups[pass]) by_expert[expert] = int(pass);
  }
  for (const int id : ids) passes.by_part.push_back(id < 0 ? 0 : by_expert[id]);
  return passes;
}

Passes by_tokens(const Layer& layer, const std::vector<int>& ids, size_t top_k) {
  Passes passes{{distinct(ids)}, std::vector(ids.size() / top_k, 0)};
  if (int(passes.groups[0].size()) <= layer.capacity()) return passes;
  passes.groups[0].clear();
  for (size_t token = 0; token < passes.by_part.size(); token++) {
    const std::span own(&ids[token * top_k], top_k);
    Group joined = distinct(own, passes.groups.back());
    if (token == 0 || 2 * int(joined.size()) <= layer.capacity()) {
      passes.groups.back() = std::move(joined);
    } else {
      passes.groups.push_back(distinct(own));
    }
    passes.by_part[token] = int(passes.groups.size()) - 1;
  }
  return passes;
}

// The same data, without the event that the evaluation around us will signal only at its end.
mx::array detached(const mx::array& array) {
  mx::array alias(array.shape(), array.dtype(), nullptr, {});
  alias.copy_shared_buffer(array);
  alias.set_status(mx::array::available);
  return alias;
}

// It keeps the event, and not the array's memory.
Wait wait_for(const mx::array& launched) {
  mx::array marker({}, mx::bool_, nullptr, {});
  marker.attach_event(launched.event());
  marker.set_status(mx::array::evaluated);
  return [marker]() mutable { marker.wait(); };
}

// Our stream may be waiting for another's work, which MLX would give to Metal only after this node.
void commit_other_metal_streams(mx::Stream own) {
  thread_local std::set<int> of_other_threads;
  for (const mx::Stream stream : mx::get_streams()) {
    if (stream.device != mx::Device::gpu || stream == own) continue;
    if (of_other_threads.contains(stream.index)) continue;
    try {
      mx::async_eval({mx::copy(mx::array(false), stream)});
    } catch (const std::runtime_error& error) {
      if (!std::strstr(error.what(), "in current thread")) throw;
      of_other_threads.insert(stream.index);
    }
  }
}

// A launch leaves the parts of the others as zeros. Picking its own out would take arrays of ever
// new sizes, which MLX's allocator keeps.
mx::array merged(const mx::array& result, const mx::array& made, mx::Stream s) {
  const mx::Dtype bits = made.itemsize() == 2 ? mx::uint16 : mx::uint32;
  const mx::array both = mx::bitwise_or(mx::view(result, bits, s), mx::view(made, bits, s), s);
  return mx::view(both, made.dtype(), s);
}

// The recording takes the node's own inputs, of which the last is the ids, and then the Places.
class Fetch : public mx::UnaryPrimitive {
 public:
  Fetch(mx::Stream own, mx::Stream of_kernels, std::shared_ptr<const Layer> layer,
        uint32_t projections, Unit unit, Recording recording)
      : UnaryPrimitive(own),
        of_kernels_(of_kernels),
        layer_(std::move(layer)),
        projections_(projections),
        unit_(unit),
        recording_(std::move(recording)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    const std::vector<int> ids = awaited(inputs.back());
    Pool& pool = layer_->pool();
    const std::lock_guard lock(pool.mutex);
    const Passes passes = unit_ == Unit::token ? by_tokens(*layer_, ids, inputs.back().shape(-1))
                                               : by_experts(*layer_, ids);
    MaybeArray result;
    const auto launch = [&](size_t pass, const std::vector<int>& places) {
      {
        const mx::array made = replayed(inputs, ids, passes, int(pass), places);
        result = result ? merged(*result, made, of_kernels_) : made;
      }
      mx::async_eval({*result});
      return wait_for(*result);
    };
    pool.run(layer_->index, projections_, passes.groups, launch);
    out.copy_shared_buffer(*result);
  }

  void eval_gpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    eval_cpu(inputs, out);
  }

  const char* name() const override { return "MoeFetch"; }

 private:
  bool is_on_gpu() const { return of_kernels_.device == mx::Device::gpu; }

  // With -1 for a dropped slot.
  std::vector<int> awaited(const mx::array& ids) const {
    if (mx::metal::is_available()) commit_other_metal_streams(of_kernels_);
    std::vector<uint32_t> words(ids.nbytes() / 4);
    if (is_on_gpu()) {
      read_from_gpu(ids, words.data(), of_kernels_);
    } else {
      mx::synchronize(of_kernels_);
      std::copy_n(ids.data<uint32_t>(), words.size(), words.begin());
    }
    std::vector<int> checked(ids.size());
    for (int slot = 0; slot < int(ids.size()); slot++) {
      checked[slot] = checked_id(words.data(), int(ids.itemsize() / 4), slot, layer_->experts);
    }
    return checked;
  }

  mx::array replayed(const std::vector<mx::array>& inputs, const std::vector<int>& ids,
                     const Passes& passes, int pass, const std::vector<int>& places) const {
    std::vector<mx::array> arrays;
    for (const mx::array& input : inputs) arrays.push_back(detached(input));
    const auto append = [&](const mx::Shape& shape, auto fill) {
      if (!recording_.uses(arrays.size())) return arrays.push_back(arrays[0]);
      std::vector<int> table(std::reduce(shape.begin(), shape.end(), 1, std::multiplies()), -1);
      fill(table);
      arrays.push_back(is_on_gpu() ? table_for_gpu(table, shape, of_kernels_)
                                   : mx::array(table.begin(), shape, mx::int32));
    };
    append(inputs.back().shape(), [&](std::vector<int>& by_slot) {
      const size_t per_part = ids.size() / passes.by_part.size();
      for (size_t slot = 0; slot < ids.size(); slot++) {
        if (ids[slot] < 0 || passes.by_part[slot / per_part] != pass) continue;
        by_slot[slot] = places[ids[slot]];
      }
    });
    append({layer_->experts}, [&](std::vector<int>& by_expert) {
      for (const int expert : passes.groups[pass]) by_expert[expert] = places[expert];
    });
    return recording_.replay(std::move(arrays));
  }

  mx::Stream of_kernels_;
  std::shared_ptr<const Layer> layer_;
  uint32_t projections_;
  Unit unit_;
  Recording recording_;
};

}  // namespace

mx::array with_experts(const Builder& builder, const std::shared_ptr<const Layer>& layer,
                       uint32_t projections, Unit unit, const mx::array& ids,
                       std::vector<mx::array> inputs,
                       const std::function<mx::array(const Places&)>& build) {
  if (unit == Unit::token && std::min(ids.shape(-1), layer->experts) > layer->capacity()) {
    refuse("expert_mlp", "a token has ", ids.shape(-1), " experts, but expert_memory holds only ",
           layer->capacity(), " of this layer's");
  }
  const Places places{mx::array(ids.shape(), mx::int32, nullptr, {}),
                      mx::array({layer->experts}, mx::int32, nullptr, {})};
  const mx::array made = build(places);
  if (!builder.unchecked.empty()) return made;
  inputs.push_back(ids);
  std::vector<mx::array> recorded = inputs;
  recorded.insert(recorded.end(), {places.by_slot, places.by_expert});

  // On Metal, MLX goes on using a node's command buffer after the node, so no GPU node may commit
  // it. There this is a CPU node, between copies that move no data but keep the GPU stream's order.
  const mx::Stream s = builder.stream;
  const bool is_on_metal = s.device == mx::Device::gpu && mx::metal::is_available();
  const auto in_order = [&](const mx::array& a) { return is_on_metal ? mx::copy(a, s) : a; };
  std::transform(inputs.begin(), inputs.end(), inputs.begin(), in_order);
  auto fetch = std::make_shared<Fetch>(is_on_metal ? mx::default_stream(mx::Device::cpu) : s, s,
                                       layer, projections, unit, Recording(recorded, made));
  return in_order(mx::array(made.shape(), made.dtype(), std::move(fetch), std::move(inputs)));
}

bool skips_fetch(const Layer& layer, int64_t ids) {
  if (!layer.pool().is_complete()) return false;
  layer.pool().counters().hits += std::min<int64_t>(ids, layer.experts);
  return true;
}

}  // namespace moe::cache
