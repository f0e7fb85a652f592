#include "csrc/primitives/fixed_shapes.h"

#include "mlx/ops.h"

namespace moe {
namespace {

// Passes on its first input. The others are there only for their shapes.
class FixedShapes : public mx::UnaryPrimitive {
 public:
  FixedShapes(mx::Stream stream, std::string op, std::vector<mx::Shape> shapes)
      : UnaryPrimitive(stream), op_(std::move(op)), shapes_(std::move(shapes)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    out.copy_shared_buffer(inputs[0]);
  }

  void eval_gpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    eval_cpu(inputs, out);
  }

  std::vector<mx::array> vjp(const std::vector<mx::array>&,
                             const std::vector<mx::array>& cotangents, const std::vector<int>&,
                             const std::vector<mx::array>&) override {
    return cotangents;
  }

  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override {
    for (size_t index = 0; index < inputs.size(); index++) {
      if (inputs[index].shape() == shapes_[index]) continue;
      throw std::invalid_argument(op_ +
                                  ": under mx.compile(shapeless=True), this call was traced with"
                                  " shapes that cannot change. Trace it with some tokens and with"
                                  " ids for each, or leave out shapeless");
    }
    return {shapes_[0]};
  }

  const char* name() const override { return "MoeFixedShapes"; }

 private:
  std::string op_;
  std::vector<mx::Shape> shapes_;
};

}  // namespace

mx::array with_fixed_shapes(const char* op, mx::array result,
                            const std::vector<const mx::array*>& given, mx::Stream stream) {
  return each_with_fixed_shapes(op, {std::move(result)}, given, stream)[0];
}

std::vector<mx::array> each_with_fixed_shapes(const char* op, std::vector<mx::array> results,
                                              const std::vector<const mx::array*>& given,
                                              mx::Stream stream) {
  std::vector<mx::array> traced;
  for (const mx::array* array : given) {
    if (array && array->is_tracer()) traced.push_back(mx::stop_gradient(*array, stream));
  }
  if (traced.empty()) return results;
  for (mx::array& result : results) {
    std::vector<mx::array> inputs{result};
    inputs.insert(inputs.end(), traced.begin(), traced.end());
    std::vector<mx::Shape> shapes;
    for (const mx::array& input : inputs) shapes.push_back(input.shape());
    result =
        mx::array(result.shape(), result.dtype(),
                  std::make_shared<FixedShapes>(stream, op, std::move(shapes)), std::move(inputs));
  }
  return results;
}

}  // namespace moe
