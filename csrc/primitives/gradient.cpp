#include "csrc/primitives/gradient.h"

#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace moe {
namespace {

using Arrays = std::vector<mx::array>;

// Passes on the op's outputs, which come after its inputs. MLX's own custom
// function would do, if it could be compiled without shapes.
class Gradient : public mx::Primitive {
 public:
  Gradient(mx::Stream stream, int first_output, Backward backward)
      : Primitive(stream), first_output_(first_output), backward_(std::move(backward)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (size_t i = 0; i < outputs.size(); i++)
      outputs[i].copy_shared_buffer(inputs[first_output_ + i]);
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    const Arrays inputs(primals.begin(), primals.begin() + first_output_);
    return backward_(inputs, cotangents, outputs, argnums);
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    std::vector<mx::Shape> shapes;
    for (size_t i = first_output_; i < inputs.size(); i++) shapes.push_back(inputs[i].shape());
    return shapes;
  }

  const char* name() const override { return "MoeGradient"; }

 private:
  int first_output_;
  Backward backward_;
};

}  // namespace

Arrays with_gradient(Arrays inputs, const Arrays& outputs, Backward backward, mx::Stream stream) {
  const auto node = std::make_shared<Gradient>(stream, int(inputs.size()), std::move(backward));
  std::vector<mx::Dtype> types;
  for (const mx::array& output : outputs) {
    inputs.push_back(mx::stop_gradient(output, stream));
    types.push_back(output.dtype());
  }
  return mx::array::make_arrays(node->output_shapes(inputs), types, node, inputs);
}

}  // namespace moe
