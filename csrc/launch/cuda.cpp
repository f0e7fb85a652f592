// MLX exports neither its CUDA allocator nor its compiler. So a launch borrows the primitive of a
// custom kernel, which has both, and this file needs no CUDA header.
#include <mutex>

#include "csrc/launch/cuda_source.h"
#include "csrc/launch/launch.h"
#include "mlx/fast.h"
#include "mlx/primitives.h"

// From mlx/backend/cuda/device.h. The symbols are weak, since only MLX's CUDA builds have them.
namespace mlx::core::cu {
class MLX_API CommandEncoder {
 public:
  [[gnu::weak]] void add_completed_handler(std::function<void()> task);
};
[[gnu::weak]] MLX_API CommandEncoder& get_command_encoder(Stream stream);
}  // namespace mlx::core::cu

namespace moe {
namespace {

constexpr int kCarriers = 2;
constexpr int kCarrierAxes = 10;
static_assert(kCarriers * kCarrierAxes * sizeof(int64_t) == Dispatch::kMostParamBytes);

struct State {
  mx::fast::CustomKernelFunction make_node;
  // Making a primitive copies the source, and successive layers launch the same grid.
  std::tuple<int64_t, int, int> last_dispatch;
  std::shared_ptr<mx::Primitive> last_primitive;
};

std::shared_ptr<State> new_state(const Launch& launch) {
  std::vector<std::string> inputs, outputs;
  const int buffers = int(launch.operands.size() + launch.outputs.size());
  for (int index = 0; index < buffers; index++) {
    (index < int(launch.operands.size()) ? inputs : outputs).push_back("b" + std::to_string(index));
  }
  inputs.insert(inputs.end(), {"p0", "p1"});
  const CudaSource source = cuda_source(launch.kernel, buffers);
  return std::make_shared<State>(
      State{mx::fast::cuda_kernel(launch.kernel.name, inputs, outputs, source.body, source.header,
                                  false, launch.kernel.shader.dynamic_bytes)});
}

std::shared_ptr<mx::Primitive> primitive_for(const Launch& launch) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!launch.kernel.launcher_state) launch.kernel.launcher_state = new_state(launch);
  State& state = *static_cast<State*>(launch.kernel.launcher_state.get());

  const int threads = launch.dispatch.threads;
  const std::tuple dispatch{launch.dispatch.groups, threads, launch.stream.index};
  if (!state.last_primitive || state.last_dispatch != dispatch) {
    // Declaring every buffer as bytes gives one compiled function for all types of side input.
    const std::vector inputs(launch.operands.size() + kCarriers,
                             mx::array(mx::Shape{1}, mx::uint8, nullptr, {}));
    const size_t outputs = launch.outputs.size();
    const auto [width, height] = launch.dispatch.grid();
    state.last_primitive =
        state
            .make_node(inputs, std::vector(outputs, mx::Shape{1}), std::vector(outputs, mx::uint8),
                       {width * threads, height, 1}, {threads, 1, 1}, {}, std::nullopt, false,
                       launch.stream)[0]
            .primitive_ptr();
    state.last_dispatch = dispatch;
  }
  return state.last_primitive;
}

// A custom kernel takes no scalars, but it passes an array's strides by value.
mx::array carrier_of(const Launch& launch, int index) {
  mx::Strides strides(kCarrierAxes);
  constexpr size_t kBytes = kCarrierAxes * sizeof(int64_t);
  std::memcpy(strides.data(), launch.dispatch.params.data() + index * kBytes, kBytes);
  mx::array carrier(mx::Shape(kCarrierAxes, 1), mx::uint8, nullptr, {});
  const auto first = std::find_if(launch.operands.begin(), launch.operands.end(),
                                  [](const mx::array* operand) { return operand != nullptr; });
  carrier.copy_shared_buffer(**first, strides, {true, true, true}, 1);
  return carrier;
}

}  // namespace

// NVRTC compiles at the first launch.
void prepare_for_gpu(Kernel&) {}

void keep_for_gpu(const mx::array& array, mx::Stream stream) {
  mx::cu::get_command_encoder(stream).add_completed_handler([data = array.data_shared_ptr()] {});
}

void launch_on_gpu(const Launch& launch) {
  const mx::array carrier = carrier_of(launch, 0);
  std::vector<mx::array> inputs;
  inputs.reserve(launch.operands.size() + kCarriers);
  for (const mx::array* operand : launch.operands) inputs.push_back(operand ? *operand : carrier);
  inputs.push_back(carrier);
  inputs.push_back(carrier_of(launch, 1));
  primitive_for(launch)->eval_gpu(inputs, launch.outputs);
}

}  // namespace moe
