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

// What an op returns in place of arrays when some of its kernels have yet to pass their check.
struct Unchecked {
  Plan plan;
  std::vector<Kernel*> kernels;
};

using Built = std::variant<Arrays, Unchecked>;

// Binds `op(builder, arguments...)` as `name(engine, stream, arguments...)`.
template <typename... Given, typename... Names>
void def_op(nb::module_& module, const char* name, Arrays (*op)(Builder&, Given...),
            Names... names) {
  module.def(
      name,
      [op](const Engine& engine, mx::StreamOrDevice stream, Given... arguments) -> Built {
        Builder builder{engine, mx::to_stream(stream)};
        const bool wants_gpu = engine.runs_shaders() && !engine.simulated;
        if (engine.kind != EngineKind::stock &&
            wants_gpu != (builder.stream.device == mx::Device::gpu)) {
          throw std::logic_error("the engine and the stream are on different devices");
        }
        Arrays arrays = op(builder, std::forward<Given>(arguments)...);
        if (builder.unchecked.empty()) return arrays;
        return Unchecked{builder.plan, builder.unchecked};
      },
      "engine"_a, "stream"_a.none(), names...);
}

void bind_engines(nb::module_& module);
void bind_fp8(nb::module_& module);
void bind_matmuls(nb::module_& module);
void bind_routing(nb::module_& module);

}  // namespace moe
