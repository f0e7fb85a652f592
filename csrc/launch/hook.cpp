#include "csrc/launch/launch.h"

namespace moe {
namespace {

std::function<void(const Launch&)>& launch_hook() {
  static auto* hook = new std::function<void(const Launch&)>;
  return *hook;
}

}  // namespace

void set_launch_hook(std::function<void(const Launch&)> hook) { launch_hook() = std::move(hook); }

void launch_on_hook(const Launch& launch) {
  if (!launch_hook()) {
    throw std::runtime_error("an op that was built in the simulator must be evaluated there too");
  }
  // An input may come from GPU work that MLX would submit only after this launch.
  if (mx::is_available(mx::Device::gpu)) mx::synchronize(mx::default_stream(mx::Device::gpu));
  mx::synchronize(launch.stream);
  allocate(launch.outputs);
  launch_hook()(launch);
}

}  // namespace moe
