// The little of CUDA and of MLX's back end that the launcher needs. The symbols are weak, since
// only MLX's CUDA builds have them.
#pragma once

#include <functional>

#include "mlx/stream.h"

extern "C" {
#pragma GCC visibility push(default)
[[gnu::weak]] int cuMemAlloc_v2(void** address, size_t bytes);
[[gnu::weak]] int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream);
[[gnu::weak]] int cuStreamSynchronize(void* stream);
[[gnu::weak]] int cuGetErrorString(int status, const char** text);
#pragma GCC visibility pop
}

// From mlx/backend/cuda/allocator.h and device.h.
namespace mlx::core::cu {

struct CudaBuffer {
  void* data;
  size_t size;
  int device;  // -1 for one that MLX need not move.
};

class MLX_API CommandEncoder {
 public:
  [[gnu::weak]] void add_completed_handler(std::function<void()> task);
  [[gnu::weak]] void commit();

  // Its first members.
  void* device;
  void* stream;
};

[[gnu::weak]] MLX_API CommandEncoder& get_command_encoder(Stream stream);

}  // namespace mlx::core::cu
