// The MLX primitive that every kernel is. What differs between kernels is an `Op`:
//
//   kName                        for graphs and messages
//   shapes(operands)             of the outputs
//   fits(operands)               whether shapes that no op has validated are safe to run
//   shader(operands, engine)     the specialisation, from the operands' types and not their shapes
//   dispatch(operands, outputs)  the GPU's parameters and grid
//   cpu_task(operands, outputs, engine)
//
// Sizes are read from the operands at each evaluation, so a graph stays right when mx.compile
// replays it with other shapes.
#pragma once

#include <optional>

#include "csrc/cpu/pages.h"
#include "csrc/launch/launch.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace moe {

using MaybeArray = std::optional<mx::array>;

// What an op is being built for, and what that building found.
struct Builder {
  Engine engine;
  mx::Stream stream;
  Plan plan{};
  std::vector<Kernel*> unchecked{};
};

template <typename Op>
class Node : public mx::Primitive {
 public:
  Node(const Builder& builder, Op op, Kernel* kernel, uint32_t present, int operand_count)
      : Primitive(builder.stream),
        engine_(builder.engine),
        op_(std::move(op)),
        kernel_(kernel),
        present_(present),
        operand_count_(operand_count) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    if (has_nothing_to_write(outputs)) return allocate(outputs);
    const Operands operands = operands_of(inputs);
    if (engine_.simulated) {
      return launch_on_hook(
          {*kernel_, operands, outputs, op_.dispatch(operands, outputs), stream()});
    }
    allocate(outputs);
    for (mx::array& out : outputs) cpu::prefer_huge_pages(out.buffer().raw_ptr(), out.nbytes());
    mx::cpu::get_command_encoder(stream()).dispatch(op_.cpu_task(operands, outputs, engine_));
  }

  void eval_gpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    if (has_nothing_to_write(outputs)) return allocate(outputs);
    const Operands operands = operands_of(inputs);
    launch_on_gpu({*kernel_, operands, outputs, op_.dispatch(operands, outputs), stream()});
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
    return engine_ == node.engine_ && op_ == node.op_ && kernel_ == node.kernel_ &&
           present_ == node.present_;
  }

  const char* name() const override { return Op::kName; }

 private:
  static bool has_nothing_to_write(const std::vector<mx::array>& outputs) {
    return std::all_of(outputs.begin(), outputs.end(), [](auto& out) { return out.size() == 0; });
  }

  Operands operands_of(const std::vector<mx::array>& inputs) const {
    Operands operands(operand_count_, nullptr);
    for (int index = 0, next = 0; index < operand_count_; index++) {
      if (present_ >> index & 1) operands[index] = &inputs[next++];
    }
    return operands;
  }

  Engine engine_;
  Op op_;
  Kernel* kernel_;
  uint32_t present_;
  int operand_count_;
};

// A model's layers ask for the same few kernels in turn, and naming one takes longer than building
// its node. Python's lock serialises this.
template <typename Op>
Kernel& recent_kernel(const Op& op, const Operands& operands, const Engine& engine) {
  using Key = std::tuple<std::array<uint8_t, 32>, int, Engine, Op>;
  static std::array<std::optional<std::pair<Key, Kernel*>>, 8> recent;
  static size_t oldest = 0;

  Key key{{}, sources_version(), engine, op};
  for (size_t index = 0; index < operands.size(); index++) {
    std::get<0>(key)[index] = operands[index] ? 1 + uint8_t(operands[index]->dtype().val()) : 0;
  }
  for (const auto& entry : recent) {
    if (entry && entry->first == key) return *entry->second;
  }
  Kernel& kernel = kernel_for(op.shader(operands, engine), engine);
  recent[oldest++ % recent.size()].emplace(key, &kernel);
  return kernel;
}

// Adds one launch to the graph. The operands must be dense already.
template <typename Op>
std::vector<mx::array> apply(Builder& builder, Op op, const std::vector<MaybeArray>& arguments,
                             const std::vector<mx::Dtype>& output_types) {
  Operands operands;
  std::vector<mx::array> inputs;
  operands.reserve(arguments.size());
  inputs.reserve(arguments.size());
  uint32_t present = 0;
  for (const MaybeArray& argument : arguments) {
    if (argument) {
      present |= 1u << operands.size();
      inputs.push_back(*argument);
    }
    operands.push_back(argument ? &*argument : nullptr);
  }

  Kernel* kernel = nullptr;
  if (builder.engine.runs_shaders()) {
    kernel = &recent_kernel(op, operands, builder.engine);
    if (builder.engine.self_checks && !kernel->passed_check) builder.unchecked.push_back(kernel);
  }
  std::vector<mx::Shape> shapes = op.shapes(operands);
  auto node = std::make_shared<Node<Op>>(builder, std::move(op), kernel, present, operands.size());
  if (shapes.size() > 1)
    return mx::array::make_arrays(std::move(shapes), output_types, node, inputs);
  return {mx::array(std::move(shapes[0]), output_types[0], std::move(node), std::move(inputs))};
}

}  // namespace moe
