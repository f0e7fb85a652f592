#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "csrc/ops/ops.h"
#include "mlx/utils.h"

namespace moe {

namespace nb = nanobind;
using namespace nb::literals;

// How an op would run.
struct Planned {
  Plan plan;
  std::vector<Kernel*> unchecked;  // On an engine that checks its kernels, those yet to pass.
};

// What building an op throws if it has such kernels.
struct Unchecked : std::exception {};

inline Builder builder_for(const Engine& engine, mx::StreamOrDevice stream) {
  Builder builder{engine, mx::to_stream(stream)};
  const bool wants_gpu = engine.runs_shaders() && !engine.simulated;
  if (wants_gpu != (builder.stream.device == mx::Device::gpu)) {
    throw std::logic_error("the engine and the stream are on different devices");
  }
  return builder;
}

// Binds the steps of `op(builder, arguments...)` as `validate_name`, `plan_name` and `name`. Each
// takes `(engine, stream, arguments...)`, and includes the steps before it.
template <typename... Given, typename... Names>
void def_op(nb::module_& module, const std::string& name, Arrays (*op)(Builder&, Given...),
            Names... names) {
  const auto def = [&](const std::string& step, auto function) {
    module.def(step.c_str(), std::move(function), "engine"_a, "stream"_a.none(), names...);
  };
  def("validate_" + name, [op](const Engine&, mx::StreamOrDevice stream, Given... arguments) {
    Builder builder{{EngineKind::stock}, mx::to_stream(stream)};
    op(builder, std::forward<Given>(arguments)...);
  });
  def("plan_" + name, [op](const Engine& engine, mx::StreamOrDevice stream, Given... arguments) {
    Builder builder = builder_for(engine, stream);
    op(builder, std::forward<Given>(arguments)...);
    return Planned{builder.plan, builder.unchecked};
  });
  def(name, [op](const Engine& engine, mx::StreamOrDevice stream, Given... arguments) {
    Builder builder = builder_for(engine, stream);
    Arrays arrays = op(builder, std::forward<Given>(arguments)...);
    if (!builder.unchecked.empty()) throw Unchecked();
    return arrays;
  });
}

void bind_cache(nb::module_& module);
void bind_engines(nb::module_& module);
void bind_fp8(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_matmuls(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_routing(nb::module_& module);

}  // namespace moe
