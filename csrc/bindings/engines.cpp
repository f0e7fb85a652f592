#include "csrc/bindings/bindings.h"
#include "csrc/cpu/matmul.h"
#include "csrc/cpu/parallel.h"
#include "csrc/primitives/strides.h"
#include "mlx/backend/metal/metal.h"

namespace moe {
namespace {

struct BufferRecord {
  uintptr_t address;
  size_t nbytes;
  int64_t offset;
  bool is_output;
  size_t counted;
};

struct LaunchRecord {
  const Kernel* kernel;
  std::vector<BufferRecord> buffers;
  Dispatch dispatch;
};

LaunchRecord record_of(const Launch& launch) {
  LaunchRecord record{&launch.kernel, {}, launch.dispatch};
  const auto add = [&](const mx::array& array, bool is_output, size_t counted) {
    record.buffers.push_back({reinterpret_cast<uintptr_t>(data_of<char>(&array)),
                              span_of(array) * array.itemsize(), array.offset(), is_output,
                              counted});
  };
  for (size_t index = 0; index < launch.operands.size(); index++)
    add(launch.bound(index), false, launch.counted(index));
  for (const mx::array& output : launch.outputs) add(output, true, output.size());
  return record;
}

// The callbacks are attributes of the module, so that Python frees them while it still can.
nb::object callback(const char* name) { return nb::module_::import_("mlx_moe._ext").attr(name); }

void bind_launches(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def_prop_ro("entry", [](const Kernel& kernel) { return kernel.shader.entry; })
      .def_prop_ro("most_threads", [](const Kernel& kernel) { return kernel.shader.most_threads; })
      .def_ro("name", &Kernel::name)
      .def_rw("passed_check", &Kernel::passed_check)
      .def("prepare", &prepare_for_gpu)
      .def_ro("source", &Kernel::source)
      .def("set_binary", [](Kernel& kernel, nb::bytes binary) {
        if (!kernel.passed_check) kernel.binary.assign(binary.c_str(), binary.size());
        kernel.passed_check = true;
      });
  nb::class_<Planned>(module, "Planned")
      .def_ro("plan", &Planned::plan)
      .def_ro("unchecked", &Planned::unchecked, nb::rv_policy::reference);
  nb::exception<Unchecked>(module, "Unchecked");
  nb::class_<BufferRecord>(module, "Buffer")
      .def_ro("address", &BufferRecord::address)
      .def_ro("nbytes", &BufferRecord::nbytes)
      .def_ro("offset", &BufferRecord::offset)
      .def_ro("is_output", &BufferRecord::is_output)
      .def_ro("counted", &BufferRecord::counted);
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
    set_source_reader([](const Shader& shader, bool for_cuda) {
      const nb::tuple files(nb::cast(shader.files)),
          optional_files(nb::cast(shader.optional_files));
      return nb::cast<std::string>(callback("_source_reader")(files, optional_files, for_cuda));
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
