// Reads from a checkpoint's files: in parallel, and past the system's page cache.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

namespace moe::cache {

class File;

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

// A file that has to hold what it held when it was first opened. Every failure throws a
// std::runtime_error that names it.
class File {
 public:
  struct Version {
    int64_t size, written, device, inode, changed;

    // Moving a file, or setting its permissions, changes neither.
    bool has_the_bytes_of(const Version& other) const {
      return size == other.size && written == other.written;
    }
    bool operator==(const Version&) const = default;
  };

  struct Handle {
    explicit Handle(const std::string& path);
    Handle(const Handle&) = delete;
    ~Handle();

    // The bytes lie in the calling thread's own buffer, until its next read.
    const char* read(int64_t offset, int64_t length) const;

    bool is_intact() const;

    const std::string& path;
    int descriptor;
    bool is_direct = false;
    Version version;  // When it was opened.
  };

  explicit File(std::string path);

  // A handle on the bytes that the file had at first.
  std::shared_ptr<const Handle> open();

 private:
  // Offset and length.
  using Range = std::pair<int64_t, int64_t>;
  using Checksums = std::map<Range, uint64_t>;

  friend void read_all(std::span<const Read> reads);

  static bool agrees(const Handle& handle, const Checksums& known);
  void check_rewritten(const Handle& handle);

  std::string path_;
  std::mutex mutex_;
  std::shared_ptr<const Handle> handle_;
  Version first_;
  Version at_path_;                 // The last that was accepted.
  std::optional<Version> refused_;  // The first since then that was not.
  Checksums samples_;
  Checksums read_so_far_;
};

}  // namespace moe::cache
