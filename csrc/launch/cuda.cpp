// MLX exports neither its CUDA allocator nor its compiler. So a launch borrows the primitive of a
// custom kernel, which has both, and this file needs no CUDA header.
#include <map>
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

// Making a primitive copies and hashes the source, and a model's layers launch the same few grids.
constexpr size_t kMostPrimitives = 16;

struct State {
  mx::fast::CustomKernelFunction make_node;
  std::map<std::tuple<int64_t, int, int>, std::shared_ptr<mx::Primitive>> primitives;
};

std::shared_ptr<State> new_state(const Launch& launch) {
  std::vector<std::string> inputs, outputs;
  const int buffers = int(launch.operands.size() + launch.outputs.size());
  for (int index = 0; index < buffers; index++) {
    if (launch.kernel.absent >> index & 1) continue;
    (index < int(launch.operands.size()) ? inputs : outputs).push_back("b" + std::to_string(index));
  }
  inputs.insert(inputs.end(), {"p0", "p1"});
  const CudaSource source = cuda_source(launch.kernel, buffers);
  return std::make_shared<State>(
      State{mx::fast::cuda_kernel(launch.kernel.name, inputs, outputs, source.body, source.header,
                                  false, launch.kernel.shader.dynamic_bytes)});
}

std::shared_ptr<mx::Primitive> primitive_for(const Launch& launch, size_t input_count) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!launch.kernel.launcher_state) launch.kernel.launcher_state = new_state(launch);
  State& state = *static_cast<State*>(launch.kernel.launcher_state.get());

  const int threads = launch.dispatch.threads;
  const std::tuple key{launch.dispatch.groups, threads, launch.stream.index};
  if (const auto found = state.primitives.find(key); found != state.primitives.end()) {
    return found->second;
  }
  // Declaring every buffer as bytes gives one compiled function for all types of side input.
  const std::vector inputs(input_count, mx::array(mx::Shape{1}, mx::uint8, nullptr, {}));
  const size_t outputs = launch.outputs.size();
  const auto [width, height] = launch.dispatch.grid();
  const std::vector<mx::array> made = state.make_node(
      inputs, std::vector(outputs, mx::Shape{1}), std::vector(outputs, mx::uint8),
      {width * threads, height, 1}, {threads, 1, 1}, {}, std::nullopt, false, launch.stream);
  if (state.primitives.size() == kMostPrimitives) state.primitives.clear();
  return state.primitives[key] = made[0].primitive_ptr();
}

// A custom kernel takes no scalars, but it passes an array's strides by value. It copies them
// during the launch, so the next launch can use the same array.
const mx::array& carrier_of(const Launch& launch, int index) {
  // Never freed, since CUDA may be gone by the time that static objects are.
  static const auto* unread = new mx::array(uint8_t(0));
  const auto blank = [] { return mx::array(mx::Shape(kCarrierAxes, 1), mx::uint8, nullptr, {}); };
  thread_local std::array<mx::array, kCarriers> carriers{blank(), blank()};

  mx::Strides strides(kCarrierAxes);
  constexpr size_t kBytes = kCarrierAxes * sizeof(int64_t);
  std::memcpy(strides.data(), launch.dispatch.params.data() + index * kBytes, kBytes);
  carriers[index].copy_shared_buffer(*unread, strides, {true, true, true}, 1);
  return carriers[index];
}

}  // namespace

// NVRTC compiles at the first launch.
void prepare_for_gpu(Kernel&) {}

void keep_for_gpu(const mx::array& array, mx::Stream stream) {
  mx::cu::get_command_encoder(stream).add_completed_handler([data = array.data_shared_ptr()] {});
}

void launch_on_gpu(const Launch& launch) {
  std::vector<mx::array> inputs;
  inputs.reserve(launch.operands.size() + kCarriers);
  for (const mx::array* operand : launch.operands) {
    if (operand) inputs.push_back(*operand);
  }
  for (int index = 0; index < kCarriers; index++) inputs.push_back(carrier_of(launch, index));
  primitive_for(launch, inputs.size())->eval_gpu(inputs, launch.outputs);
}

}  // namespace moe
