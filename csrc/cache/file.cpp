#include "csrc/cache/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>
#include <system_error>

#include "csrc/cpu/pages.h"
#include "mlx/threadpool.h"

namespace moe::cache {
namespace {

// A direct read starts and ends on a block, and safetensors aligns its tensors to none.
constexpr int64_t kBlock = 4096;
// A disk needs several large reads under way to reach its speed.
constexpr int64_t kReadBytes = 512 << 10;
constexpr size_t kReaders = 8;
constexpr int64_t kSamples = 256;

constexpr char kSinceLoading[] =
    " since the model was loaded. Put the original back, or load the model again";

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
  return {status.st_size, nanoseconds(written), int64_t(status.st_dev), int64_t(status.st_ino),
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

// Fletcher's sums, in lanes. It has to keep up with the disk on a fraction of a core, which
// std::hash does not.
uint64_t checksum_of(const char* bytes, int64_t length) {
  using Lanes = uint64_t __attribute__((vector_size(64)));
  Lanes sums{}, sums_of_sums{}, words{};
  const int64_t whole = length - length % sizeof(Lanes);
  for (int64_t at = 0; at < whole; at += sizeof(Lanes)) {
    std::memcpy(&words, bytes + at, sizeof(Lanes));
    // Without the shift, two changes to the top bit of a lane could cancel.
    sums += words ^ words >> 32;
    sums_of_sums += sums;
  }
  const auto hash = [](const void* start, size_t size) {
    return std::hash<std::string_view>()({static_cast<const char*>(start), size});
  };
  const Lanes both[2] = {sums, sums_of_sums};
  return hash(both, sizeof(both)) ^ hash(bytes + whole, length - whole);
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
  // A direct read pins its pages and hands each to the disk, so one huge page is much faster. The
  // rest is never touched.
  struct alignas(2 << 20) Buffer {
    Buffer() { cpu::prefer_huge_pages(bytes, sizeof(bytes)); }
    char bytes[4 << 20];
  };
  static_assert(kReadBytes + 2 * kBlock <= alignof(Buffer));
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

bool File::Handle::is_intact() const {
  struct stat status;
  return fstat(descriptor, &status) == 0 && version_of(status).has_the_bytes_of(version);
}

// The samples are evenly spaced blocks, the first and the last among them.
File::File(std::string path)
    : path_(std::move(path)),
      handle_(std::make_shared<Handle>(path_)),
      first_(handle_->version),
      at_path_(first_) {
  const int64_t blocks = (first_.size + kBlock - 1) / kBlock;
  std::vector<std::pair<Range, uint64_t>> samples(std::min(blocks, kSamples));
  on_readers(samples.size(), [&](size_t index) {
    const int64_t offset = (blocks - 1) * index / std::max<size_t>(samples.size() - 1, 1) * kBlock;
    const int64_t length = std::min(kBlock, first_.size - offset);
    samples[index] = {{offset, length}, checksum_of(handle_->read(offset, length), length)};
  });
  samples_.insert(samples.begin(), samples.end());
}

bool File::agrees(const Handle& handle, const Checksums& known) {
  const std::vector<std::pair<Range, uint64_t>> ranges(known.begin(), known.end());
  std::atomic<bool> is_same = true;
  on_readers(ranges.size(), [&](size_t index) {
    const auto [offset, length] = ranges[index].first;
    if (is_same && checksum_of(handle.read(offset, length), length) != ranges[index].second) {
      is_same = false;
    }
  });
  return is_same;
}

// The old bytes are gone, and nothing can vouch for those that were never read. So a write is taken
// for a repair only once the user has been told of damage, and if all that is known still holds.
void File::check_rewritten(const Handle& handle) {
  const bool is_a_repair = refused_ && !handle.version.has_the_bytes_of(*refused_);
  if (!is_a_repair && !handle.version.has_the_bytes_of(first_)) {
    fail(path_, std::string("it has been written to") + kSinceLoading);
  }
  if (!agrees(handle, read_so_far_)) fail(path_, std::string("it has changed") + kSinceLoading);
}

std::shared_ptr<const File::Handle> File::open() {
  const std::lock_guard lock(mutex_);
  Version now{};
  try {
    now = version_at(path_);
    if (now == at_path_ && handle_->is_intact()) return handle_;
    const auto handle = std::make_shared<Handle>(path_);
    now = handle->version;
    if (now.size < first_.size) fail(path_, std::string("it has been cut short") + kSinceLoading);
    if (now.size != first_.size || !agrees(*handle, samples_)) {
      fail(path_, std::string("it has changed") + kSinceLoading);
    }
    // Where another file has taken its name, the old one is still open.
    if (!handle_->is_intact()) {
      check_rewritten(*handle);
      handle_ = handle;
    }
  } catch (const std::runtime_error&) {
    if (!refused_) refused_ = now;
    throw;
  }
  at_path_ = now;
  refused_.reset();
  return handle_;
}

void read_all(std::span<const Read> reads) {
  std::map<File*, std::shared_ptr<const File::Handle>> handles;
  std::vector<Read> pieces;
  for (const Read& read : reads) {
    if (auto& handle = handles[read.from.file]; !handle) handle = read.from.file->open();
    append_pieces(pieces, read);
  }
  std::vector<std::pair<File::Range, std::optional<uint64_t>>> news(pieces.size());
  const auto read_piece = [&](size_t index) {
    const auto [file, offset, length, count, stride] = pieces[index].from;
    const File::Range range{offset, (count - 1) * stride + length};
    const char* bytes = handles.at(file)->read(offset, range.second);
    for (int64_t run = 0; run < count; run++) {
      std::memcpy(pieces[index].to + run * length, bytes + run * stride, length);
    }
    if (std::lock_guard lock(file->mutex_); file->read_so_far_.contains(range)) return;
    news[index] = {range, checksum_of(bytes, range.second)};
  };
  try {
    on_readers(pieces.size(), read_piece);
    for (const auto& [_, handle] : handles) {
      if (!handle->is_intact()) fail(handle->path, "it is being changed");
    }
  } catch (const std::runtime_error&) {
    // A file has to learn of its damage, or it would refuse the repair.
    for (const auto& [file, _] : handles) file->open();
    throw;
  }
  for (size_t index = 0; index < pieces.size(); index++) {
    const auto& [range, checksum] = news[index];
    File& file = *pieces[index].from.file;
    if (std::lock_guard lock(file.mutex_); checksum) file.read_so_far_.emplace(range, *checksum);
  }
}

}  // namespace moe::cache
