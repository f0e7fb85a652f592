#include "csrc/cache/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <string_view>
#include <system_error>

#include "mlx/threadpool.h"

namespace moe::cache {
namespace {

// A direct read starts and ends on a block, and safetensors aligns its tensors to none.
constexpr int64_t kBlock = 4096;
// A disk needs several large reads under way to reach its speed.
constexpr int64_t kReadBytes = 512 << 10;
constexpr size_t kReaders = 8;
constexpr int64_t kSamples = 256;

[[noreturn]] void fail(const std::string& path, const std::string& what) {
  throw std::runtime_error("cannot read experts from " + path + ": " + what);
}

[[noreturn]] void fail_with_errno(const std::string& path) {
  fail(path, std::generic_category().message(errno));
}

File::Version version_of(const struct stat& status) {
#if defined(__APPLE__)
  const timespec written = status.st_mtimespec, changed = status.st_ctimespec;
#else
  const timespec written = status.st_mtim, changed = status.st_ctim;
#endif
  const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  return {status.st_size, int64_t(status.st_dev), int64_t(status.st_ino), nanoseconds(written),
          nanoseconds(changed)};
}

File::Version version_at(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) fail_with_errno(path);
  return version_of(status);
}

// The kernels' threads would spin while they wait for a disk, so reading has its own.
void on_readers(size_t tasks, const std::function<void(size_t)>& task) {
  // Never destroyed: a stream may still be reading while the process exits.
  static auto* const readers = new ThreadPool(kReaders - 1);
  std::atomic<size_t> next = 0;
  std::once_flag has_failed;
  std::exception_ptr error;
  const auto work = [&] {
    try {
      for (size_t index; (index = next++) < tasks;) task(index);
    } catch (...) {
      next = tasks;
      std::call_once(has_failed, [&] { error = std::current_exception(); });
    }
  };
  std::vector<std::future<void>> others;
  for (size_t i = 1; i < std::min(tasks, kReaders); i++) others.push_back(readers->enqueue(work));
  work();
  for (const auto& other : others) other.wait();
  if (error) std::rethrow_exception(error);
}

// Of evenly spaced blocks, the first and the last among them. Hashing it all would read it all.
size_t fingerprint_of(const File::Handle& handle) {
  const int64_t size = handle.version[0], blocks = (size + kBlock - 1) / kBlock;
  std::vector<size_t> hashes(std::min(blocks, kSamples));
  on_readers(hashes.size(), [&](size_t index) {
    const int64_t offset = (blocks - 1) * index / std::max<size_t>(hashes.size() - 1, 1) * kBlock;
    const size_t length = std::min(kBlock, size - offset);
    hashes[index] = std::hash<std::string_view>()({handle.read(offset, length), length});
  });
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(size_t)});
}

// Cuts a read into those that fit a reader's buffer.
void append_pieces(std::vector<Read>& pieces, const Read& read) {
  const auto [file, offset, length, count, stride] = read.from;
  if (count == 1) {
    for (int64_t at = 0; at < length; at += kReadBytes) {
      pieces.push_back({{file, offset + at, std::min(kReadBytes, length - at)}, read.to + at});
    }
    return;
  }
  for (int64_t run = 0, most = kReadBytes / stride; run < count; run += most) {
    pieces.push_back({{file, offset + run * stride, length, std::min(most, count - run), stride},
                      read.to + run * length});
  }
}

}  // namespace

File::Handle::Handle(const std::string& path) : path(path) {
  // Opening a pipe that has taken the file's place would otherwise wait for a writer.
  descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_with_errno(path);
  struct stat status;
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor);
    fail(path, "it is not a regular file");
  }
  version = version_of(status);
#if defined(__APPLE__)
  is_direct = fcntl(descriptor, F_NOCACHE, 1) == 0;
  fcntl(descriptor, F_RDAHEAD, 0);
#else
  // Not every file system has direct reads.
  is_direct = fcntl(descriptor, F_SETFL, O_DIRECT) == 0;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
#endif
}

File::Handle::~Handle() { close(descriptor); }

const char* File::Handle::read(int64_t offset, int64_t length) const {
  struct alignas(16 << 10) Buffer {
    char bytes[kReadBytes + 2 * kBlock];
  };
  thread_local const auto buffer = std::make_unique<Buffer>();
  const int64_t start = offset / kBlock * kBlock, needed = offset + length - start;
  const int64_t whole = (needed + kBlock - 1) / kBlock * kBlock;
  for (int64_t done = 0; done < needed;) {
    const ssize_t count = pread(descriptor, buffer->bytes + done, whole - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno(path);
    if (count == 0) fail(path, "it has been cut short");
    done += count;
  }
#if !defined(__APPLE__)
  if (!is_direct) posix_fadvise(descriptor, start, whole, POSIX_FADV_DONTNEED);
#endif
  return buffer->bytes + (offset - start);
}

File::File(std::string path)
    : path_(std::move(path)),
      handle_(std::make_shared<Handle>(path_)),
      size_(handle_->version[0]),
      fingerprint_(fingerprint_of(*handle_)) {}

std::shared_ptr<const File::Handle> File::open() {
  const std::lock_guard lock(mutex_);
  if (version_at(path_) == handle_->version) return handle_;
  const auto handle = std::make_shared<Handle>(path_);
  if (handle->version[0] < size_) fail(path_, "it has been cut short since the model was loaded");
  if (handle->version[0] != size_ || fingerprint_of(*handle) != fingerprint_) {
    fail(path_, "it has changed since the model was loaded. Put it back, or load the model again");
  }
  return handle_ = handle;
}

void read_all(std::span<const Read> reads) {
  std::map<File*, std::shared_ptr<const File::Handle>> handles;
  std::vector<Read> pieces;
  for (const Read& read : reads) {
    if (auto& handle = handles[read.from.file]; !handle) handle = read.from.file->open();
    append_pieces(pieces, read);
  }
  on_readers(pieces.size(), [&](size_t index) {
    const auto [file, offset, length, count, stride] = pieces[index].from;
    const char* bytes = handles.at(file)->read(offset, (count - 1) * stride + length);
    for (int64_t run = 0; run < count; run++) {
      std::memcpy(pieces[index].to + run * length, bytes + run * stride, length);
    }
  });
  for (const auto& [_, handle] : handles) {
    if (version_at(handle->path) != handle->version) fail(handle->path, "it is being changed");
  }
}

}  // namespace moe::cache
