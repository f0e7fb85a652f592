// Experts that stay on disk.
#include "csrc/bindings/bindings.h"
#include "csrc/cache/layer.h"

namespace moe {

void bind_cache(nb::module_& module) {
  using namespace cache;
  // Graphs are freed on threads that do not hold Python's lock, so Python must not own these.
  struct StoreHandle {
    std::shared_ptr<Store> own = std::make_shared<Store>();
  };
  struct ArenaHandle {
    std::shared_ptr<Arena> own;
  };

  nb::class_<Source>(module, "Source").def_prop_ro("is_in_files", [](const Source& source) {
    return source.extents.has_value();
  });
  nb::class_<ArenaHandle>(module, "Arena")
      .def(
          "add_layer",
          [](ArenaHandle& arena, const std::vector<std::vector<Source>>& projections) {
            return add_layer(arena.own, projections);
          },
          "projections"_a);
  const auto counter = [](std::atomic<int64_t> Counters::* member) {
    return [member](const StoreHandle& store) { return (*store.own->counters.*member).load(); };
  };
  nb::class_<StoreHandle>(module, "Store")
      .def(nb::init<>())
      .def(
          "locate",
          [](StoreHandle& store, const mx::array& array) {
            if (array.ndim() == 0 || array.size() == 0) throw nb::value_error("it has no experts");
            return Source{array, locate(array, store.own->files)};
          },
          "array"_a)
      .def(
          "arena",
          [](StoreHandle& store, int64_t nbytes) {
            return ArenaHandle{std::make_shared<Arena>(store.own, nbytes)};
          },
          "nbytes"_a)
      .def_prop_ro("hits", counter(&Counters::hits))
      .def_prop_ro("misses", counter(&Counters::misses))
      .def_prop_ro("bytes_read", counter(&Counters::bytes_read))
      .def_prop_ro("resident_bytes", counter(&Counters::resident_bytes));
  module.def("is_on_disk", &is_on_disk, "array"_a);
}

}  // namespace moe
