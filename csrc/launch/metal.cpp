#include "csrc/launch/launch.h"
#include "mlx/backend/metal/device.h"

namespace moe {
namespace {

// MLX caches both by name, and compiles with safe math unless told otherwise.
MTL::ComputePipelineState* pipeline_of(const Kernel& kernel) {
  auto& device = mx::metal::device(mx::Device::gpu);
  auto* library = device.get_library(kernel.name, [&kernel] { return kernel.source; });
  auto* pipeline = device.get_kernel(kernel.name, library);
  const int limit = int(pipeline->maxTotalThreadsPerThreadgroup());
  if (limit < kernel.shader.most_threads) {
    throw std::runtime_error(
        kernel.shader.entry + " needs " + std::to_string(kernel.shader.most_threads) +
        " threads in a threadgroup, and this GPU gives it " + std::to_string(limit));
  }
  return pipeline;
}

// The encoder tracks hazards by buffer, and uses an array's size only to decide when to commit.
mx::array counting_as(const mx::array& array, size_t elements) {
  mx::array view(array.shape(), array.dtype(), nullptr, {});
  view.copy_shared_buffer(array, array.strides(), array.flags(), elements);
  return view;
}

}  // namespace

void prepare_for_gpu(Kernel& kernel) { pipeline_of(kernel); }

void keep_for_gpu(const mx::array& array, mx::Stream stream) {
  mx::metal::get_command_encoder(stream).add_temporary(array);
}

void read_from_gpu(const mx::array& array, void* to, mx::Stream stream) {
  mx::synchronize(stream);
  std::memcpy(to, array.data<char>(), array.nbytes());
}

mx::array table_for_gpu(const std::vector<int>& values, const mx::Shape& shape, mx::Stream) {
  return mx::array(values.begin(), shape, mx::int32);
}

// MLX keeps a primitive's inputs and outputs alive until its command buffer is done, and the
// encoder puts a barrier between launches that share an array.
void launch_on_gpu(const Launch& launch) {
  auto* pipeline = pipeline_of(launch.kernel);
  allocate(launch.outputs);

  auto& encoder = mx::metal::get_command_encoder(launch.stream);
  encoder.set_compute_pipeline_state(pipeline);
  int index = 0;
  for (; index < int(launch.operands.size()); index++) {
    const mx::array& operand = launch.bound(index);
    const size_t counted = launch.counted(index);
    encoder.set_input_array(counted < operand.data_size() ? counting_as(operand, counted) : operand,
                            index);
  }
  for (mx::array& output : launch.outputs) {
    // An empty output has no Metal buffer, so it borrows one like an empty operand.
    if (output.size() == 0) {
      encoder.set_input_array(launch.bound(0), index++);
    } else {
      encoder.set_output_array(output, index++);
    }
  }
  encoder.set_bytes(launch.dispatch.params.data(), int(launch.dispatch.param_bytes), index);

  const auto [width, height] = launch.dispatch.grid();
  encoder.dispatch_threadgroups(MTL::Size(width, height, 1),
                                MTL::Size(launch.dispatch.threads, 1, 1));
}

}  // namespace moe
