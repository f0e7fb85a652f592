#include "csrc/primitives/dense.h"

namespace moe {
namespace {

// mx::contiguous would copy a small slice of a large array, and keep a misaligned one.
class Dense : public mx::UnaryPrimitive {
 public:
  Dense(mx::Stream stream, Alignment alignment) : UnaryPrimitive(stream), alignment_(alignment) {}

  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    const mx::array& in = inputs[0];
    out.copy_shared_buffer(is_dense(in, alignment_, stream()) ? in : dense_copy(in, stream()));
  }

  void eval_gpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    eval_cpu(inputs, out);
  }

  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override {
    return {inputs[0].shape()};
  }

  bool is_equivalent(const Primitive& other) const override {
    return alignment_ == static_cast<const Dense&>(other).alignment_;
  }

  const char* name() const override { return "MoeDense"; }

 private:
  Alignment alignment_;
};

bool is_known_dense(const mx::array& array, Alignment alignment, const mx::Stream& stream) {
  if (array.status() != mx::array::unscheduled && !array.is_tracer()) {
    return is_dense(array, alignment, stream);
  }
  // Our kernels write to new allocations.
  return array.nbytes() > kMostPooledBytes && dynamic_cast<NodeBase*>(array.primitive_ptr().get());
}

}  // namespace

mx::array dense(const mx::array& array, Alignment alignment, mx::Stream stream) {
  if (is_known_dense(array, alignment, stream)) return array;
  return mx::array(array.shape(), array.dtype(), std::make_shared<Dense>(stream, alignment),
                   {array});
}

}  // namespace moe
