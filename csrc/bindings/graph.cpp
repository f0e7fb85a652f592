// What Python needs to compose ops with MLX's own operations, and to differentiate them.
#include <unordered_set>

#include "csrc/bindings/bindings.h"
#include "csrc/primitives/dense.h"
#include "csrc/primitives/fixed_shapes.h"
#include "csrc/primitives/gradient.h"

namespace moe {
namespace {

// Moves the operations between `inputs` and `outputs`, which have just been built on the default
// stream and which nothing else refers to yet.
void move_to_stream(const Arrays& inputs, Arrays pending, mx::StreamOrDevice given) {
  const mx::Stream from = mx::to_stream({}), to = mx::to_stream(given);
  if (from == to) return;
  std::unordered_set<uintptr_t> seen;
  for (const mx::array& input : inputs) seen.insert(input.id());
  while (!pending.empty()) {
    const mx::array array = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(array.id()).second || !array.has_primitive()) continue;
    // A primitive cannot be copied, and has no setter for its stream.
    auto& stream = const_cast<mx::Stream&>(array.primitive().stream());
    if (stream == from) stream = to;
    pending.insert(pending.end(), array.inputs().begin(), array.inputs().end());
  }
}

Backward backward_of(const nb::callable& function) {
  // Whichever thread evaluates the graph may be the one to drop it.
  const std::shared_ptr<nb::callable> held(new nb::callable(function), [](nb::callable* own) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire lock;
    delete own;
  });
  return [held](const Arrays& inputs, const Arrays& cotangents, const Arrays& outputs,
                const std::vector<int>& wanted) {
    const nb::gil_scoped_acquire lock;
    return nb::cast<Arrays>((*held)(inputs, cotangents, outputs, wanted));
  };
}

}  // namespace

void bind_graph(nb::module_& module) {
  module.def("move_to_stream", &move_to_stream, "inputs"_a, "outputs"_a, "stream"_a.none());
  module.def(
      "with_gradient",
      [](const Arrays& inputs, const Arrays& outputs, const nb::callable& backward,
         mx::StreamOrDevice stream) {
        return with_gradient(inputs, outputs, backward_of(backward), mx::to_stream(stream));
      },
      "inputs"_a, "outputs"_a, "backward"_a, "stream"_a.none());
  module.def(
      "with_fixed_shapes",
      [](const std::string& op, const Arrays& results, const std::vector<const mx::array*>& given,
         mx::StreamOrDevice stream) {
        return each_with_fixed_shapes(op.c_str(), results, given, mx::to_stream(stream));
      },
      "op"_a, "results"_a, "given"_a, "stream"_a.none());
  module.def(
      "aligned",
      [](const mx::array& array, mx::StreamOrDevice stream) {
        return dense(array, Alignment::vector, mx::to_stream(stream));
      },
      "array"_a, "stream"_a.none());
  module.def("is_traced", [](const mx::array& array) { return array.is_tracer(); });
}

}  // namespace moe
