#include "csrc/primitives/dense.h"

#include "mlx/backend/cuda/cuda.h"
#include "mlx/ops.h"

namespace moe {
namespace {

// MLX's CUDA back end keeps allocations up to this size in the host's memory. One token's two ids
// fit there, and every warp of a product would then fetch them over the bus.
constexpr size_t kMostPooledBytes = 8;

bool is_pooled(const mx::array& array, const mx::Stream& stream) {
  static const bool has_cuda = mx::cu::is_available();
  return has_cuda && stream.device == mx::Device::gpu && array.size() != 0 &&
         array.nbytes() <= kMostPooledBytes && array.buffer_size() <= kMostPooledBytes;
}

// A GPU allocation starts aligned, so only a slice's offset can spoil that.
bool is_dense(const mx::array& array, int alignment, const mx::Stream& stream) {
  return array.flags().row_contiguous && array.offset() % alignment == 0 &&
         !is_pooled(array, stream);
}

// mx::contiguous would copy a small slice of a large array, and keep a misaligned one.
class Dense : public mx::UnaryPrimitive {
 public:
  Dense(mx::Stream stream, int alignment) : UnaryPrimitive(stream), alignment_(alignment) {}

  void eval_cpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    evaluate(inputs, out, &Primitive::eval_cpu);
  }

  void eval_gpu(const std::vector<mx::array>& inputs, mx::array& out) override {
    evaluate(inputs, out, &Primitive::eval_gpu);
  }

  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override {
    return {inputs[0].shape()};
  }

  bool is_equivalent(const Primitive& other) const override {
    return alignment_ == static_cast<const Dense&>(other).alignment_;
  }

  const char* name() const override { return "MoeDense"; }

 private:
  using Evaluate = void (Primitive::*)(const std::vector<mx::array>&, std::vector<mx::array>&);

  void evaluate(const std::vector<mx::array>& inputs, mx::array& out, Evaluate on_device) {
    const mx::array& in = inputs[0];
    if (is_dense(in, alignment_, stream())) return out.copy_shared_buffer(in);
    if (is_pooled(in, stream())) return leave_pool(in, out);
    // MLX does not export its copies, so borrow a primitive that makes one. The node's hold on the
    // input also keeps MLX from reusing the input's own buffer for the copy.
    const mx::array node = in.flags().row_contiguous
                               ? mx::full(in.shape(), in, in.dtype(), stream())
                               : mx::contiguous(in, false, stream());
    std::vector<mx::array> outputs{out};
    (node.primitive().*on_device)(inputs, outputs);
  }

  // Copies enough repeats of the input to need an ordinary allocation, and keeps the first.
  void leave_pool(const mx::array& in, mx::array& out) {
    mx::Shape shape = in.shape();
    mx::Strides strides = in.strides();
    shape.insert(shape.begin(), 2 * kMostPooledBytes);
    strides.insert(strides.begin(), 0);
    mx::array repeats(shape, in.dtype(), nullptr, {});
    repeats.copy_shared_buffer(in, strides, {false, false, false}, in.data_size());
    std::vector<mx::array> copies{mx::contiguous(repeats, false, stream())};
    copies[0].primitive().eval_gpu({repeats}, copies);
    out.copy_shared_buffer(copies[0], out.strides(), {true, true, false}, out.size());
  }

  int alignment_;
};

}  // namespace

mx::array dense(const mx::array& array, int alignment, mx::Stream stream) {
  const bool has_layout = array.status() != mx::array::unscheduled && !array.is_tracer();
  if (has_layout && is_dense(array, alignment, stream)) return array;
  return mx::array(array.shape(), array.dtype(), std::make_shared<Dense>(stream, alignment),
                   {array});
}

}  // namespace moe
