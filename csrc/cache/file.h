// Reads from a checkpoint's files: in parallel, and past the system's page cache.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

namespace moe::cache {

// A file that has to stay as it was when it was first opened. Every failure throws a
// std::runtime_error that names it.
class File {
 public:
  // What changes when a file is written to or replaced.
  using Version = std::array<int64_t, 5>;

  struct Handle {
    explicit Handle(const std::string& path);
    Handle(const Handle&) = delete;
    ~Handle();

    // The bytes lie in the calling thread's own buffer, until its next read.
    const char* read(int64_t offset, int64_t length) const;

    const std::string& path;
    int descriptor;
    bool is_direct = false;
    Version version;
  };

  explicit File(std::string path);

  // Opens the file again if it has changed, and takes it only if it holds what it held at first.
  std::shared_ptr<const Handle> open();

 private:
  std::string path_;
  std::mutex mutex_;
  std::shared_ptr<const Handle> handle_;
  int64_t size_;
  size_t fingerprint_;
};

// `count` runs of `length` bytes, which start `stride` apart.
struct Extent {
  File* file;
  int64_t offset;
  int64_t length;
  int64_t count = 1;
  int64_t stride = 0;
};

// The longest stride that an extent may have. The gaps between its runs are read too.
constexpr int64_t kMostStride = 64 << 10;

// An extent's runs, and where to put them end to end.
struct Read {
  Extent from;
  char* to;
};

// Returns, or throws, only when nothing is being written any more.
void read_all(std::span<const Read> reads);

}  // namespace moe::cache
