// MLX does not export its CUDA allocator. So a launch borrows the primitive of a precompiled
// kernel, which has it, and this file needs no CUDA header.
#include <map>
#include <mutex>

#include "csrc/launch/cuda_driver.h"
#include "csrc/launch/launch.h"
#include "mlx/fast.h"
#include "mlx/fast_primitives.h"

namespace moe {
namespace {

constexpr int kCarriers = 2;
constexpr int kCarrierAxes = 10;
static_assert(kCarriers * kCarrierAxes * sizeof(int64_t) == Dispatch::kMostParamBytes);

// Making a primitive copies and hashes the binary, and a model's layers launch the same few grids.
constexpr size_t kMostPrimitives = 16;

using Primitives = std::map<std::tuple<int64_t, int, int>, std::shared_ptr<mx::Primitive>>;

// Whether each input's shape, strides and rank are passed too. MLX lets only a kernel that it
// compiles ask for them, but an explicit instantiation may name a private member.
std::vector<std::tuple<bool, bool, bool>>& passed_layouts(mx::Primitive& primitive);

template <auto Member>
struct PassedLayouts {
  friend std::vector<std::tuple<bool, bool, bool>>& passed_layouts(mx::Primitive& primitive) {
    return static_cast<mx::fast::CustomKernel&>(primitive).*Member;
  }
};
template struct PassedLayouts<&mx::fast::CustomKernel::shape_infos_>;

std::shared_ptr<mx::Primitive> primitive_for(const Launch& launch, size_t input_count) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Kernel& kernel = launch.kernel;
  if (!kernel.launcher_state) kernel.launcher_state = std::make_shared<Primitives>();
  Primitives& primitives = *static_cast<Primitives*>(kernel.launcher_state.get());

  const int threads = launch.dispatch.threads;
  const std::tuple key{launch.dispatch.groups, threads, launch.stream.index};
  if (const auto found = primitives.find(key); found != primitives.end()) return found->second;
  const std::vector inputs(input_count, mx::array(mx::Shape{1}, mx::uint8, nullptr, {}));
  const auto [width, height] = launch.dispatch.grid();
  const mx::array made = mx::fast::precompiled_cuda_kernel(
      kernel.name, kernel.binary, inputs, {{1}}, {mx::uint8}, {}, {width * threads, height, 1},
      {threads, 1, 1}, kernel.shader.dynamic_bytes, std::nullopt, false, launch.stream)[0];
  std::fill_n(passed_layouts(made.primitive()).rbegin(), kCarriers, std::tuple(false, true, false));
  if (primitives.size() == kMostPrimitives) primitives.clear();
  return primitives[key] = made.primitive_ptr();
}

// A primitive's scalars are fixed, but it passes an array's strides by value. It copies them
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

// Python has compiled it, and MLX loads it at the first launch.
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
