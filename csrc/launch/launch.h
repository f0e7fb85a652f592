// A launch in terms that suit every back end, and the launchers that carry one out.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "csrc/launch/kernel.h"
#include "mlx/array.h"
#include "mlx/stream.h"
#include "portable/grid.h"

namespace moe {

namespace mx = mlx::core;

constexpr size_t kMostOperands = 24;

// A primitive's inputs by buffer index. An absent one is null.
using Operands = mx::SmallVector<const mx::array*, kMostOperands>;

// The work of one launch: its parameters, and a run of equal threadgroups.
struct Dispatch {
  static constexpr size_t kMostParamBytes = 160;

  template <typename Params>
  Dispatch(const Params& from, int64_t groups, int threads)
      : param_bytes(sizeof(Params)), groups(groups), threads(threads) {
    static_assert(sizeof(Params) <= kMostParamBytes);
    std::memcpy(params.data(), &from, sizeof(Params));
  }

  // Folded into rows, as flat_position in the shaders expects.
  std::array<int, 2> grid() const {
    return {int(std::min<int64_t>(groups, kGridWidth)),
            int((groups + kGridWidth - 1) / kGridWidth)};
  }

  std::array<char, kMostParamBytes> params{};
  size_t param_bytes;
  int64_t groups;
  int threads;
  // The operands that hold a share for each expert, and the most of those shares that are read.
  uint32_t by_expert = 0;
  double experts_read = 1;
};

// Buffers are bound in order: operands, outputs, parameters. The launcher allocates the outputs.
struct Launch {
  Kernel& kernel;
  const Operands& operands;
  std::vector<mx::array>& outputs;
  Dispatch dispatch;
  mx::Stream stream;

  // Metal wants a buffer at every index, so an absent or empty operand borrows one. The shader
  // never reads it.
  const mx::array& bound(size_t index) const {
    const auto has_data = [](const mx::array* array) { return array && array->size() != 0; };
    if (has_data(operands[index])) return *operands[index];
    for (const mx::array* operand : operands) {
      if (has_data(operand)) return *operand;
    }
    for (const mx::array& output : outputs) {
      if (has_data(&output)) return output;
    }
    throw std::logic_error("a launch has nothing to write");
  }

  // The elements of `bound(index)` that should count against a command buffer. MLX commits one once
  // its arrays pass some 40 Mi elements, and would count a whole stack for one token's experts.
  size_t counted(size_t index) const {
    const mx::array& array = bound(index);
    if (&array != operands[index] || !(dispatch.by_expert >> index & 1)) return array.data_size();
    return size_t(std::ceil(array.data_size() * dispatch.experts_read));
  }
};

inline void allocate(std::vector<mx::array>& outputs) {
  for (mx::array& output : outputs) {
    mx::allocator::Data data = mx::allocator::malloc(output.nbytes());
    // MLX's CPU allocator reports a failure only by a null pointer.
    if (data.buffer().ptr() == nullptr && output.nbytes() != 0) throw std::bad_alloc();
    output.set_data(std::move(data));
  }
}

// The build has one of the two: Metal's on macOS, CUDA's elsewhere.
void launch_on_gpu(const Launch& launch);

// Holds the memory of an array that is not in the graph until the work queued so far is done.
void keep_for_gpu(const mx::array& array, mx::Stream stream);

// Waits for the stream's work so far, and copies a dense array to the host.
void read_from_gpu(const mx::array& array, void* to, mx::Stream stream);

// An array that only later launches on this stream may read.
mx::array table_for_gpu(const std::vector<int>& values, const mx::Shape& shape, mx::Stream stream);

// Compiles the kernel, and throws if it fails or cannot have the threads that it needs.
void prepare_for_gpu(Kernel& kernel);

// The simulator's way in. The hook runs on the thread that evaluates, once the inputs are ready.
void set_launch_hook(std::function<void(const Launch&)> hook);
void launch_on_hook(const Launch& launch);

}  // namespace moe
