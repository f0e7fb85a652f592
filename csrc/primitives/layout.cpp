#include "csrc/primitives/layout.h"

#include "mlx/backend/cuda/cuda.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace moe {
namespace {

bool is_pooled(const mx::array& array, const mx::Stream& stream) {
  static const bool has_cuda = mx::cu::is_available();
  return has_cuda && stream.device == mx::Device::gpu && array.size() != 0 &&
         array.nbytes() <= kMostPooledBytes && array.buffer_size() <= kMostPooledBytes;
}

// MLX does not export its copies, so this runs a node that makes one. The node must be its own
// output, since the GPU's copies ask their output's primitive for the stream. The second hold on
// the input keeps MLX from reusing the input's own buffer.
mx::array copied_by(mx::array node, const mx::array& in) {
  std::vector<mx::array> outputs{node};
  if (node.primitive().device() == mx::Device::gpu) {
    node.primitive().eval_gpu({in}, outputs);
  } else {
    node.primitive().eval_cpu({in}, outputs);
  }
  node.detach();
  return node;
}

// Copies enough repeats of the input to need an ordinary allocation, and keeps the first.
mx::array out_of_pool(const mx::array& in, const mx::Stream& stream) {
  mx::Shape shape = in.shape();
  mx::Strides strides = in.strides();
  shape.insert(shape.begin(), 2 * kMostPooledBytes);
  strides.insert(strides.begin(), 0);
  mx::array repeats(shape, in.dtype(), nullptr, {});
  repeats.copy_shared_buffer(in, strides, {false, false, false}, in.data_size());
  mx::array first(in.shape(), in.dtype(), nullptr, {});
  first.copy_shared_buffer(copied_by(mx::contiguous(repeats, false, stream), repeats),
                           first.strides(), {true, true, false}, first.size());
  return first;
}

}  // namespace

// A GPU allocation starts aligned, so only a slice's offset can spoil that.
bool is_dense(const mx::array& array, Alignment alignment, const mx::Stream& stream) {
  return array.flags().row_contiguous && (array.offset() & (int(alignment) - 1)) == 0 &&
         !is_pooled(array, stream);
}

mx::array dense_copy(const mx::array& array, const mx::Stream& stream) {
  if (is_pooled(array, stream)) return out_of_pool(array, stream);
  // mx::contiguous would keep a misaligned array.
  return copied_by(array.flags().row_contiguous
                       ? mx::full(array.shape(), array, array.dtype(), stream)
                       : mx::contiguous(array, false, stream),
                   array);
}

}  // namespace moe
