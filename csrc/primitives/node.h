// The MLX primitive that every kernel is. What differs between kernels is an `Op`:
//
//   kName                        for graphs and messages
//   shapes(operands)             of the outputs
//   fits(operands)               whether shapes that no op has validated are safe to run
//   shader(operands, engine)     the specialisation, from the operands' types and not their shapes
//   dispatch(operands, outputs)  the GPU's parameters and grid
//   cpu_task(operands, outputs, engine)
//   strided(operands)            optional: a bit for each operand that is fine as it lies
//
// Sizes are read from the operands at each evaluation, so a graph stays right when mx.compile
// replays it with other shapes.
#pragma once

#include <optional>

#include "csrc/cpu/pages.h"
#include "csrc/launch/launch.h"
#include "csrc/primitives/layout.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace moe {

using MaybeArray = std::optional<mx::array>;

inline const mx::array* pointer_to(const MaybeArray& array) { return array ? &*array : nullptr; }

// What an op is being built for, and what that building found.
struct Builder {
  Engine engine;
  mx::Stream stream;
  Plan plan{};
  std::vector<Kernel*> unchecked{};

  // The CPU's kernels take any address.
  Alignment needed(Alignment alignment) const {
    return engine.runs_shaders() ? alignment : Alignment::element;
  }
};

// An operand, borrowed while its node is built. Given an alignment, the node checks the layout when
// it runs, and copies if it must. Without one the array must be dense already, or never be read.
struct Argument {
  Argument(std::nullopt_t = std::nullopt) {}
  Argument(const mx::array& array, std::optional<Alignment> alignment = {})
      : array(&array), alignment(alignment) {}
  Argument(const MaybeArray& array, std::optional<Alignment> alignment = {})
      : array(pointer_to(array)), alignment(alignment) {}

  const mx::array* array = nullptr;
  std::optional<Alignment> alignment;
};

using Arguments = mx::SmallVector<Argument, kMostOperands>;

// How a node's inputs become its operands. Each mask has a bit for each operand.
struct Binding {
  int count = 0;
  uint32_t present = 0;
  uint32_t checked = 0;
  uint32_t in_vectors = 0;

  bool operator==(const Binding&) const = default;
};

class NodeBase : public mx::Primitive {
 protected:
  NodeBase(mx::Stream stream, Binding binding) : Primitive(stream), binding_(binding) {}

  Operands operands_of(const std::vector<mx::array>& inputs) const;

  // Points those that a kernel cannot read into `copies`, which must then last until it is done.
  void make_readable(Operands& operands, uint32_t strided, std::vector<mx::array>& copies);

  Binding binding_;
};

template <typename Op>
class Node : public NodeBase {
 public:
  Node(const Builder& builder, const Op& op, Kernel* kernel, Binding binding, bool has_siblings)
      : NodeBase(builder.stream, binding),
        engine_(builder.engine),
        op_(op),
        kernel_(kernel),
        has_siblings_(has_siblings) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    if (has_nothing_to_write(outputs)) return allocate(outputs);
    std::vector<mx::array> copies;
    const Operands operands = readable_operands(inputs, copies);
    auto& encoder = mx::cpu::get_command_encoder(stream());
    encoder.add_temporaries(copies);
    if (engine_.simulated) {
      return launch_on_hook(
          {*kernel_, operands, outputs, op_.dispatch(operands, outputs), stream()});
    }
    allocate(outputs);
    for (mx::array& out : outputs) cpu::prefer_huge_pages(out.buffer().raw_ptr(), out.nbytes());
    encoder.dispatch(op_.cpu_task(operands, outputs, engine_));
  }

  void eval_gpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    if (has_nothing_to_write(outputs)) return allocate(outputs);
    std::vector<mx::array> copies;
    const Operands operands = readable_operands(inputs, copies);
    launch_on_gpu({*kernel_, operands, outputs, op_.dispatch(operands, outputs), stream()});
    for (const mx::array& copy : copies) keep_for_gpu(copy, stream());
  }

  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override {
    const Operands operands = operands_of(inputs);
    if (!op_.fits(operands)) {
      throw std::invalid_argument(std::string(Op::kName) +
                                  ": under mx.compile(shapeless=True), only the count of tokens"
                                  " may change between calls, and in every argument alike");
    }
    return op_.shapes(operands);
  }

  bool is_equivalent(const Primitive& other) const override {
    const auto& node = static_cast<const Node&>(other);
    // mx.compile loses track of an output when it merges two nodes that have several.
    return !has_siblings_ && engine_ == node.engine_ && op_ == node.op_ &&
           kernel_ == node.kernel_ && binding_ == node.binding_;
  }

  const char* name() const override { return Op::kName; }

 private:
  Operands readable_operands(const std::vector<mx::array>& inputs, std::vector<mx::array>& copies) {
    Operands operands = operands_of(inputs);
    uint32_t strided = 0;
    if constexpr (requires { op_.strided(operands); }) strided = op_.strided(operands);
    make_readable(operands, strided, copies);
    return operands;
  }

  static bool has_nothing_to_write(const std::vector<mx::array>& outputs) {
    return std::all_of(outputs.begin(), outputs.end(), [](auto& out) { return out.size() == 0; });
  }

  Engine engine_;
  Op op_;
  Kernel* kernel_;
  bool has_siblings_;
};

// A model's layers ask for the same few kernels in turn, and naming one takes longer than building
// its node. Python's lock serialises this.
template <typename Op>
Kernel& recent_kernel(const Op& op, const Operands& operands, Binding binding, int outputs,
                      const Engine& engine) {
  using Key = std::tuple<std::array<uint8_t, kMostOperands>, int, Engine, Op>;
  static std::array<std::optional<std::pair<Key, Kernel*>>, 8> recent;
  static size_t oldest = 0;

  Key key{{}, sources_version(), engine, op};
  for (size_t index = 0; index < operands.size(); index++) {
    std::get<0>(key)[index] = operands[index] ? 1 + uint8_t(operands[index]->dtype().val()) : 0;
  }
  for (const auto& entry : recent) {
    if (entry && entry->first == key) return *entry->second;
  }
  const uint32_t absent = ~binding.present & ((1u << binding.count) - 1);
  Kernel& kernel =
      kernel_for(op.shader(operands, engine), {binding.count, outputs, absent}, engine);
  recent[oldest++ % recent.size()].emplace(key, &kernel);
  return kernel;
}

// Adds one launch to the graph.
template <typename Op>
std::vector<mx::array> apply(Builder& builder, const Op& op, const Arguments& arguments,
                             const std::vector<mx::Dtype>& output_types) {
  Operands operands;
  std::vector<mx::array> inputs;
  inputs.reserve(arguments.size());
  Binding binding;
  for (const auto& [array, alignment] : arguments) {
    const uint32_t bit = 1u << binding.count++;
    operands.push_back(array);
    if (!array) continue;
    inputs.push_back(*array);
    binding.present |= bit;
    if (alignment) binding.checked |= bit;
    if (alignment && builder.needed(*alignment) == Alignment::vector) binding.in_vectors |= bit;
  }

  Kernel* kernel = nullptr;
  if (builder.engine.runs_shaders()) {
    kernel = &recent_kernel(op, operands, binding, int(output_types.size()), builder.engine);
    if (builder.engine.self_checks && !kernel->passed_check) builder.unchecked.push_back(kernel);
  }
  std::vector<mx::Shape> shapes = op.shapes(operands);
  std::vector<mx::array> outputs;
  if (!builder.unchecked.empty()) {
    // This graph will be dropped, on every call if the check has failed, so shapes are enough.
    for (mx::Shape& shape : shapes) {
      outputs.push_back({std::move(shape), output_types[outputs.size()], nullptr, {}});
    }
    return outputs;
  }
  auto node = std::make_shared<Node<Op>>(builder, op, kernel, binding, shapes.size() > 1);
  if (shapes.size() > 1)
    return mx::array::make_arrays(std::move(shapes), output_types, node, inputs);
  outputs.emplace_back(std::move(shapes[0]), output_types[0], std::move(node), std::move(inputs));
  return outputs;
}

}  // namespace moe
