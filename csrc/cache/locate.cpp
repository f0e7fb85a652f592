#include "csrc/cache/locate.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "mlx/primitives.h"

namespace moe::cache {
namespace {

// A Load has no accessors, but an explicit instantiation may name a private member.
std::pair<const mx::io::Reader&, int64_t> source_of(const mx::Load& load);

template <auto Reader, auto Offset>
struct LoadMembers {
  friend std::pair<const mx::io::Reader&, int64_t> source_of(const mx::Load& load) {
    return {*(load.*Reader), load.*Offset};
  }
};
template struct LoadMembers<&mx::Load::reader_, &mx::Load::offset_>;

// These leave the bytes in their row-major order.
constexpr std::string_view kKeepingOrder[] = {"Contiguous", "Copy",    "ExpandDims", "Flatten",
                                              "Reshape",    "Squeeze", "Unflatten",  "View"};

// In bytes, were the array dense.
mx::Strides dense_strides(const mx::array& array) {
  mx::Strides strides(array.ndim(), array.itemsize());
  for (int axis = int(array.ndim()) - 1; axis > 0; axis--) {
    strides[axis - 1] = strides[axis] * array.shape(axis);
  }
  return strides;
}

class Locator {
 public:
  explicit Locator(Files& files) : files_(files) {}

  // Appends the extents of the array's bytes [begin, end), in row-major order.
  bool follow(const mx::array& array, int64_t begin, int64_t end) {
    if (!array.has_primitive() || array.status() != mx::array::unscheduled) return false;
    const mx::Primitive& primitive = array.primitive();
    // A View's name goes on to its type.
    const std::string_view name(primitive.name(), std::strcspn(primitive.name(), " "));
    if (name == "Load") return load(static_cast<const mx::Load&>(primitive), begin, end);
    if (name == "Concatenate") return concatenation(array, begin, end);
    if (name == "Gather") return one_index(array, begin, end);
    if (array.inputs().size() != 1) return false;
    const mx::array& in = array.inputs()[0];
    if (std::ranges::count(kKeepingOrder, name)) return follow(in, begin, end);

    const mx::Strides dense = dense_strides(in);
    mx::Strides strides = dense;
    int64_t start = 0;
    if (name == "Slice") {
      const auto [starts, _, steps] = static_cast<const mx::Slice&>(primitive).state();
      for (size_t axis = 0; axis < dense.size(); axis++) {
        if (starts[axis] < 0 || steps[axis] < 1) return false;
        start += starts[axis] * dense[axis];
        strides[axis] *= steps[axis];
      }
    } else if (name == "Split") {
      const auto [cuts, axis] = static_cast<const mx::Split&>(primitive).state();
      if (const int part = array.sibling_position()) start = cuts[part - 1] * dense[axis];
    } else if (name == "Transpose") {
      const std::vector<int> axes = static_cast<const mx::Transpose&>(primitive).state();
      for (size_t axis = 0; axis < dense.size(); axis++) strides[axis] = dense[axes[axis]];
    } else {
      return false;
    }
    return view(array, start, strides, begin, end);
  }

  std::vector<Extent> extents;

 private:
  bool load(const mx::Load& load, int64_t begin, int64_t end) {
    const auto [reader, offset] = source_of(load);
    if (&reader != reader_) {
      constexpr std::string_view kPrefix = "file ";
      const std::string label = reader.label();
      if (!label.starts_with(kPrefix) || !label.ends_with(".safetensors")) return false;
      const std::string path = std::filesystem::absolute(label.substr(kPrefix.size()));
      if (!files_.contains(path)) files_.emplace(path, std::make_unique<File>(path));
      reader_ = &reader;
      file_ = files_[path].get();
    }
    append(offset + begin, end - begin);
    return true;
  }

  void append(int64_t offset, int64_t length) {
    if (!extents.empty() && extents.back().file == file_) {
      Extent& last = extents.back();
      const int64_t step = offset - last.offset - (last.count - 1) * last.stride;
      if (last.count == 1 && step == last.length) {
        last.length += length;
        return;
      }
      const bool is_regular =
          last.count == 1 ? step > length && step <= kMostStride : step == last.stride;
      if (length == last.length && is_regular) {
        last.count++;
        last.stride = step;
        return;
      }
    }
    extents.push_back({file_, offset, length});
  }

  bool concatenation(const mx::array& array, int64_t begin, int64_t end) {
    const int axis = static_cast<const mx::Concatenate&>(array.primitive()).state();
    const int64_t inner = dense_strides(array)[axis], period = inner * array.shape(axis);
    for (int64_t outer = begin / period, at = outer * period; at < end; outer++) {
      for (const mx::array& part : array.inputs()) {
        const int64_t size = inner * part.shape(axis), shift = outer * size - at;
        const int64_t from = std::max(begin, at), to = std::min(end, at + size);
        if (from < to && !follow(part, from + shift, to + shift)) return false;
        at += size;
      }
    }
    return true;
  }

  // Python's array[3].
  bool one_index(const mx::array& array, int64_t begin, int64_t end) {
    const auto [axes, sizes] = static_cast<const mx::Gather&>(array.primitive()).state();
    if (axes != std::vector{0}) return false;
    const mx::array &in = array.inputs()[0], &index = array.inputs()[1];
    if (index.size() != 1 || index.itemsize() != 4 || !index.is_available()) return false;
    const int64_t at = *index.data<int32_t>(), bytes = array.nbytes();
    const bool is_whole = sizes[0] == 1 && bytes * in.shape(0) == int64_t(in.nbytes());
    return is_whole && at >= 0 && at < in.shape(0) &&
           follow(in, at * bytes + begin, at * bytes + end);
  }

  bool view(const mx::array& array, int64_t start, const mx::Strides& strides, int64_t begin,
            int64_t end) {
    // The last axes make one run.
    int axes = int(array.ndim());
    int64_t run = array.itemsize();
    for (; axes > 0 && (array.shape(axes - 1) == 1 || strides[axes - 1] == run); axes--) {
      run *= array.shape(axes - 1);
    }
    if (axes == int(array.ndim()) && axes > 0) return false;
    while (begin < end) {
      int64_t from = start + begin % run, index = begin / run;
      for (int axis = axes - 1; axis >= 0; index /= array.shape(axis--)) {
        from += index % array.shape(axis) * strides[axis];
      }
      const int64_t length = std::min(run - begin % run, end - begin);
      if (!follow(array.inputs()[0], from, from + length)) return false;
      begin += length;
    }
    return true;
  }

  Files& files_;
  const mx::io::Reader* reader_ = nullptr;
  File* file_ = nullptr;
};

}  // namespace

std::optional<std::vector<std::vector<Extent>>> locate(const mx::array& array, Files& files) {
  Locator locator(files);
  std::vector<std::vector<Extent>> found;
  const int64_t bytes = array.nbytes() / array.shape(0);
  for (int index = 0; index < array.shape(0); index++) {
    if (!locator.follow(array, index * bytes, (index + 1) * bytes)) return std::nullopt;
    found.push_back(std::exchange(locator.extents, {}));
  }
  return found;
}

}  // namespace moe::cache
