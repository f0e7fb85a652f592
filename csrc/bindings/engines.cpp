#include "csrc/bindings/bindings.h"
#include "csrc/cpu/matmul.h"
#include "csrc/cpu/parallel.h"
#include "csrc/launch/cuda_source.h"
#include "mlx/backend/metal/metal.h"

namespace moe {
namespace {

struct BufferRecord {
  uintptr_t address;
  size_t nbytes;
  int64_t offset;
  bool is_output;
};

struct LaunchRecord {
  const Kernel* kernel;
  std::vector<BufferRecord> buffers;
  Dispatch dispatch;
};

LaunchRecord record_of(const Launch& launch) {
  LaunchRecord record{&launch.kernel, {}, launch.dispatch};
  const auto add = [&](const mx::array& array, bool is_output) {
    record.buffers.push_back({reinterpret_cast<uintptr_t>(data_of<char>(&array)), array.nbytes(),
                              array.offset(), is_output});
  };
  for (size_t index = 0; index < launch.operands.size(); index++) add(launch.bound(index), false);
  for (const mx::array& output : launch.outputs) add(output, true);
  return record;
}

// The callbacks are attributes of the module, so that Python frees them while it still can.
nb::object callback(const char* name) { return nb::module_::import_("mlx_moe._ext").attr(name); }

void bind_plans(nb::module_& module) {
  nb::enum_<Loop>(module, "Loop")
      .value("direct", Loop::direct)
      .value("vector", Loop::vector)
      .value("simdgroup", Loop::simdgroup)
      .value("nax", Loop::nax)
      .value("mma", Loop::mma)
      .value("wgmma", Loop::wgmma);
  nb::class_<Tile>(module, "Tile")
      .def(nb::init<Loop, int, int, int, int, int, int>(), "loop"_a = Loop::direct, "bm"_a = 0,
           "bn"_a = 0, "bk"_a = 0, "occupancy"_a = 0, "producers"_a = 0, "split_k"_a = 0)
      .def_ro("loop", &Tile::loop)
      .def_ro("bm", &Tile::bm)
      .def_ro("bn", &Tile::bn)
      .def_ro("bk", &Tile::bk)
      .def_ro("occupancy", &Tile::occupancy)
      .def_ro("producers", &Tile::producers)
      .def_ro("split_k", &Tile::split_k)
      .def("__repr__", [](const Tile& tile) {
        const std::string loop = nb::cast<std::string>(nb::cast(tile.loop).attr("name"));
        std::string sizes;
        for (const int size :
             {tile.bm, tile.bn, tile.bk, tile.occupancy, tile.producers, tile.split_k}) {
          if (size != 0) sizes += (sizes.empty() ? "-" : "x") + std::to_string(size);
        }
        return loop + sizes;
      });
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<Tile, bool, bool>(), "tile"_a, "counts_first"_a = false, "sorts"_a = true)
      .def_ro("tile", &Plan::tile)
      .def_ro("counts_first", &Plan::counts_first)
      .def_ro("sorts", &Plan::sorts);
  module.def(
      "candidate_tiles",
      [](EngineKind engine, mx::Dtype type, bool transpose, std::optional<bool> has_wgmma) {
        Problem problem = problem_for(engine, type, transpose);
        problem.has_wgmma = has_wgmma.value_or(problem.has_wgmma);
        return candidate_tiles(problem);
      },
      "engine"_a, "dtype"_a, "transpose"_a, "has_wgmma"_a = nb::none());
}

void bind_launches(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def_prop_ro("entry", [](const Kernel& kernel) { return kernel.shader.entry; })
      .def_ro("name", &Kernel::name)
      .def_rw("passed_check", &Kernel::passed_check)
      .def("prepare", &prepare_for_gpu)
      .def_ro("source", &Kernel::source)
      .def_ro("absent", &Kernel::absent)
      .def("cuda_source", [](const Kernel& kernel, int buffers) {
        const CudaSource source = cuda_source(kernel, buffers);
        return std::pair(source.header, source.body);
      });
  nb::class_<Planned>(module, "Planned")
      .def_ro("plan", &Planned::plan)
      .def_ro("unchecked", &Planned::unchecked, nb::rv_policy::reference);
  nb::exception<Unchecked>(module, "Unchecked");
  nb::class_<BufferRecord>(module, "Buffer")
      .def_ro("address", &BufferRecord::address)
      .def_ro("nbytes", &BufferRecord::nbytes)
      .def_ro("offset", &BufferRecord::offset)
      .def_ro("is_output", &BufferRecord::is_output);
  nb::class_<LaunchRecord>(module, "Launch")
      .def_prop_ro("name", [](const LaunchRecord& r) { return r.kernel->name; })
      .def_prop_ro("entry", [](const LaunchRecord& r) { return "moe::" + r.kernel->shader.entry; })
      .def_prop_ro("source", [](const LaunchRecord& r) { return r.kernel->source; })
      .def_ro("buffers", &LaunchRecord::buffers)
      .def_prop_ro("params",
                   [](const LaunchRecord& r) {
                     return nb::bytes(r.dispatch.params.data(), r.dispatch.param_bytes);
                   })
      .def_prop_ro("grid",
                   [](const LaunchRecord& r) {
                     return nb::make_tuple(r.dispatch.grid()[0], r.dispatch.grid()[1], 1);
                   })
      .def_prop_ro("threads", [](const LaunchRecord& r) { return r.dispatch.threads; });

  module.def("set_source_reader", [](nb::callable reader) {
    nb::module_::import_("mlx_moe._ext").attr("_source_reader") = reader;
    set_source_reader([](const char* file, const char* engine_file, bool for_cuda) {
      const nb::object engine = engine_file ? nb::cast(engine_file) : nb::none();
      return nb::cast<std::string>(callback("_source_reader")(file, engine, for_cuda));
    });
  });
  module.def(
      "set_launch_hook",
      [](std::optional<nb::callable> hook) {
        nb::module_::import_("mlx_moe._ext").attr("_launch_hook") = hook;
        if (!hook) return set_launch_hook(nullptr);
        set_launch_hook([](const Launch& launch) {
          const nb::gil_scoped_acquire lock;
          callback("_launch_hook")(record_of(launch));
        });
      },
      "hook"_a.none());
}

}  // namespace

void bind_engines(nb::module_& module) {
  nb::enum_<EngineKind>(module, "EngineKind")
      .value("stock", EngineKind::stock)
      .value("cpu", EngineKind::cpu)
      .value("cuda", EngineKind::cuda)
      .value("simdgroup", EngineKind::simdgroup)
      .value("nax", EngineKind::nax);
  bind_plans(module);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<EngineKind, int, bool, bool, std::optional<Plan>, bool>(), "kind"_a,
           "instruction_set"_a = 0, "simulated"_a = false, "self_checks"_a = false,
           "plan"_a = nb::none(), "int8_activations"_a = false);
  bind_launches(module);

  module.def("instruction_sets", &cpu::instruction_sets);
  // Every op asks, and os.environ takes a fifth of an op's time to find nothing.
  module.def("engine_in_environment", []() -> std::string {
    const char* name = std::getenv("MLX_MOE_ENGINE");
    return name ? name : "";
  });
  module.def("thread_count", &cpu::thread_count);
  module.def("is_nax_available", &mx::metal::is_nax_available);
  module.def(
      "is_on_gpu",
      [](mx::StreamOrDevice stream) { return mx::to_stream(stream).device == mx::Device::gpu; },
      "stream"_a.none());
}

}  // namespace moe
