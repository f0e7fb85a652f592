// MLX shares memory with the host by making it managed, and then each page faults on every
// crossing. A few ids cross sooner as plain copies.
#include <mutex>

#include "csrc/launch/cuda_driver.h"
#include "csrc/launch/launch.h"

namespace moe {
namespace {

// Beside the work that a longer table stands for, its faults cost little.
constexpr size_t kTableBytes = 4096;

void check(int status) {
  if (status == 0) return;
  const char* text = "an unknown error";
  cuGetErrorString(status, &text);
  throw std::runtime_error(std::string("mlx_moe: a copy to or from the GPU failed: ") + text);
}

// The buffers of tables that no launch reads any more.
struct SpareTables {
  std::mutex mutex;
  std::vector<mx::cu::CudaBuffer*> buffers;

  mx::cu::CudaBuffer* take() {
    const std::lock_guard lock(mutex);
    if (buffers.empty()) {
      void* address;
      check(cuMemAlloc_v2(&address, kTableBytes));
      return new mx::cu::CudaBuffer{address, kTableBytes, -1};
    }
    mx::cu::CudaBuffer* last = buffers.back();
    buffers.pop_back();
    return last;
  }

  void put(mx::allocator::Buffer buffer) {
    const std::lock_guard lock(mutex);
    buffers.push_back(static_cast<mx::cu::CudaBuffer*>(buffer.ptr()));
  }
};

SpareTables& spare_tables(mx::Device device) {
  // Never freed, since CUDA may be gone by the time that static objects are.
  static auto* all = new std::vector<SpareTables>(mx::device_count(mx::Device::gpu));
  return (*all)[device.index];
}

}  // namespace

void read_from_gpu(const mx::array& array, void* to, mx::Stream stream) {
  mx::cu::CommandEncoder& encoder = mx::cu::get_command_encoder(stream);
  encoder.commit();
  const void* from = static_cast<const mx::cu::CudaBuffer*>(array.buffer().ptr())->data;
  check(cuMemcpyAsync(to, static_cast<const char*>(from) + array.offset(), array.nbytes(),
                      encoder.stream));
  check(cuStreamSynchronize(encoder.stream));
}

mx::array table_for_gpu(const std::vector<int>& values, const mx::Shape& shape, mx::Stream stream) {
  const size_t bytes = values.size() * sizeof(int);
  if (bytes > kTableBytes) return mx::array(values.begin(), shape, mx::int32);
  SpareTables& spare = spare_tables(stream.device);
  mx::cu::CudaBuffer* buffer = spare.take();
  mx::array table({mx::allocator::Buffer(buffer), [&spare](auto done) { spare.put(done); }}, shape,
                  mx::int32);
  // The driver has read `values` by the time that this returns.
  check(cuMemcpyAsync(buffer->data, values.data(), bytes,
                      mx::cu::get_command_encoder(stream).stream));
  return table;
}

}  // namespace moe
