#include "csrc/primitives/gradient.h"

#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace moe {
namespace {

using Arrays = std::vector<mx::array>;

// Passes on the op's outputs, which come after its inputs and packed arrays. MLX's own custom
// function would do, if it could be compiled without shapes.
class Gradient : public mx::Primitive {
 public:
  Gradient(mx::Stream stream, int input_count, int first_output, Backward backward)
      : Primitive(stream),
        input_count_(input_count),
        first_output_(first_output),
        backward_(std::move(backward)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (size_t i = 0; i < outputs.size(); i++)
      outputs[i].copy_shared_buffer(inputs[first_output_ + i]);
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    const Arrays all =
        backward_({primals.begin(), primals.begin() + input_count_}, cotangents, outputs);
    Arrays wanted;
    for (const int index : argnums) {
      if (index >= input_count_) {
        throw std::invalid_argument("quantized codes and one-byte scales have no gradient");
      }
      wanted.push_back(all.at(index));
    }
    return wanted;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    std::vector<mx::Shape> shapes;
    for (size_t i = first_output_; i < inputs.size(); i++) shapes.push_back(inputs[i].shape());
    return shapes;
  }

  const char* name() const override { return "MoeGradient"; }

 private:
  int input_count_;
  int first_output_;
  Backward backward_;
};

}  // namespace

Arrays with_gradient(const Arrays& inputs, const Arrays& packed, const Arrays& outputs,
                     Backward backward, mx::Stream stream) {
  Arrays all;
  // Ids are often computed from something that has a gradient, and must not pass one back.
  for (const mx::array& input : inputs) {
    const bool is_float = mx::issubdtype(input.dtype(), mx::floating);
    all.push_back(is_float ? input : mx::stop_gradient(input, stream));
  }
  all.insert(all.end(), packed.begin(), packed.end());
  const int first_output = int(all.size());
  std::vector<mx::Dtype> types;
  for (const mx::array& output : outputs) {
    all.push_back(mx::stop_gradient(output, stream));
    types.push_back(output.dtype());
  }
  const auto node =
      std::make_shared<Gradient>(stream, int(inputs.size()), first_output, std::move(backward));
  return mx::array::make_arrays(node->output_shapes(all), types, node, all);
}

}  // namespace moe
