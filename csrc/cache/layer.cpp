#include "csrc/cache/layer.h"

#include "csrc/ops/checks.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace moe::cache {
namespace {

class OnDisk : public mx::UnaryPrimitive {
 public:
  OnDisk(std::shared_ptr<const Layer> layer, int field, uint32_t projection)
      : UnaryPrimitive(mx::default_stream(mx::Device::cpu)),
        layer(std::move(layer)),
        field(field),
        projection(projection) {}

  void eval_cpu(const std::vector<mx::array>&, mx::array&) override {
    throw std::invalid_argument(
        "this model's experts stay on disk, where only mlx_moe's kernels can use them. To read,"
        " train, change or save them, or to run them on stock MLX, load it with "
        "expert_memory=None");
  }

  void eval_gpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    eval_cpu(inputs, out);
  }

  const char* name() const override { return "MoeOnDisk"; }

  const std::shared_ptr<const Layer> layer;
  const int field;
  const uint32_t projection;
};

// The halves of a joined gate and up are made of these.
bool takes_a_half(const mx::array& array) {
  const std::string_view name = array.primitive().name();
  return name == "Split" || name == "Squeeze";
}

// On CUDA this is managed memory, which the host can write while kernels read other parts of it.
mx::array allocated(int64_t bytes) {
  mx::allocator::Data data = mx::allocator::malloc(bytes);
  if (data.buffer().ptr() == nullptr) throw std::bad_alloc();
  return mx::array(std::move(data), {1}, mx::uint8);
}

mx::array view_into(const mx::array& memory, int64_t offset, int places, const mx::array& like) {
  mx::Shape shape = like.shape();
  shape[0] = places;
  mx::array view(shape, like.dtype(), nullptr, {});
  const mx::array::Flags flags{true, true, view.size() == size_t(std::ranges::max(shape))};
  view.copy_shared_buffer(memory, view.strides(), flags, view.size(), offset / like.itemsize());
  view.set_status(mx::array::available);
  return view;
}

}  // namespace

Arena::Arena(std::shared_ptr<Store> store, int64_t bytes)
    : store(store),
      memory(allocated(bytes + Pool::kSlack)),
      pool(memory.data<char>(), bytes, store->counters) {
  cpu::prefer_huge_pages(memory.data<char>(), bytes);
}

std::vector<std::vector<mx::array>> add_layer(const std::shared_ptr<Arena>& arena,
                                              const std::vector<std::vector<Source>>& projections) {
  const auto layer = std::make_shared<Layer>(Layer{arena});
  layer->experts = projections.at(0).at(0).array.shape(0);
  std::vector<Field> fields;
  std::vector<std::vector<mx::array>> stand_ins;
  for (const std::vector<Source>& sources : projections) {
    const uint32_t projection = 1u << stand_ins.size();
    stand_ins.emplace_back();
    for (const auto& [array, extents] : sources) {
      if (array.shape(0) != layer->experts) refuse("add_layer", "the counts of experts differ");
      const auto primitive = std::make_shared<OnDisk>(layer, int(fields.size()), projection);
      stand_ins.back().push_back({array.shape(), array.dtype(), primitive, {}});
      Field& field =
          fields.emplace_back(Field{projection, int64_t(array.nbytes() / array.shape(0))});
      if (extents) {
        field.extents = *extents;
        continue;
      }
      mx::array& held = layer->held.emplace_back(mx::contiguous(array));
      held.eval();
      field.held = held.data<char>();
    }
  }
  layer->index = arena->pool.add(layer->experts, std::move(fields));
  for (const std::vector<mx::array>& arrays : stand_ins) {
    for (const mx::array& like : arrays) {
      const int64_t offset = arena->pool.offset(layer->index, int(layer->views.size()));
      layer->views.push_back(view_into(arena->memory, offset, layer->capacity(), like));
    }
  }
  return stand_ins;
}

bool is_on_disk(const mx::array& array) {
  if (!array.has_primitive()) return false;
  if (takes_a_half(array)) return is_on_disk(array.inputs()[0]);
  return dynamic_cast<const OnDisk*>(&array.primitive()) != nullptr;
}

mx::array Cached::view_of(const mx::array& array) {
  const mx::Primitive& primitive = array.primitive();
  if (const auto* own = dynamic_cast<const OnDisk*>(&primitive)) {
    if (layer && layer != own->layer) refuse(op_, "the weights on disk are of different layers");
    layer = own->layer;
    projections |= own->projection;
    return layer->views[own->field];
  }
  const mx::array whole = view_of(array.inputs()[0]);
  if (array.shape(0) != layer->experts) refuse(op_, "experts on disk cannot be split up");
  if (primitive.name() == std::string_view("Squeeze")) {
    mx::Shape shape = array.shape();
    shape[0] = whole.shape(0);
    return mx::reshape(whole, shape, stream_);
  }
  const auto [cuts, axis] = static_cast<const mx::Split&>(primitive).state();
  return mx::split(whole, cuts, axis, stream_)[array.sibling_position()];
}

Weights Cached::weights(const Weights& given) {
  const auto view = [&](const mx::array* array) -> const mx::array* {
    if (!array) return nullptr;
    if (!is_on_disk(*array)) {
      refuse(op_,
             "some of these weights stay on disk, and others have been changed or replaced."
             " Load the model with expert_memory=None to change its experts");
    }
    return &views_.emplace_back(view_of(*array));
  };
  return {.weight = *view(&given.weight),
          .scales = view(given.scales),
          .biases = view(given.biases),
          .group_size = given.group_size,
          .bits = given.bits,
          .mode = given.mode,
          .bias = view(given.bias),
          .global_scale = view(given.global_scale),
          .block = given.block,
          .preshuffled = given.preshuffled};
}

}  // namespace moe::cache
