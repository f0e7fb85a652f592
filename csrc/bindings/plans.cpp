// Plans, and the tables that Python takes its cases from.
#include "csrc/bindings/bindings.h"

namespace moe {
namespace {

const Architecture& architecture_of(EngineKind engine, std::optional<std::string_view> name) {
  return name ? architecture_named(*name) : architecture_for(engine);
}

Plan layer_plan(std::string_view architecture, int tokens, int top_k, int experts, int hidden,
                int intermediate, mx::Dtype type) {
  Problem problem = problem_for(type, false, true);
  problem.tokens = tokens;
  problem.slots = int64_t(tokens) * top_k;
  problem.slots_per_token = top_k;
  problem.experts = experts;
  problem.first = {problem.slots, 2 * intermediate, hidden};
  problem.down = {tokens, hidden, intermediate};
  if (std::min({tokens, top_k, experts, hidden, intermediate}) < 1) {
    throw std::invalid_argument("layer_plan: every size needs to be 1 or more");
  }
  return plan_for(architecture_named(architecture), problem);
}

template <size_t Count>
std::vector<int> allowed(int own, const int (&others)[Count]) {
  if (others[0] == 0) return {own};
  return {others, std::find(others, others + Count, 0)};
}

}  // namespace

void bind_plans(nb::module_& module) {
  nb::class_<Tile>(module, "Tile")
      .def(nb::init<>())
      .def_prop_ro("loop", [](const Tile& tile) { return tile.loop ? tile.loop->name : "gemv"; })
      .def_ro("bm", &Tile::bm)
      .def_ro("bn", &Tile::bn)
      .def_ro("bk", &Tile::bk)
      .def_ro("split_k", &Tile::split_k)
      .def_ro("band", &Tile::band)
      .def("__repr__", [](const Tile& tile) { return name_of(tile); });
  nb::class_<Plan>(module, "Plan")
      .def(
          "__init__",
          [](Plan* plan, Tile tile, bool counts_first, bool sorts, std::optional<Tile> down) {
            new (plan) Plan{tile, down.value_or(tile), counts_first, sorts};
          },
          "tile"_a, "counts_first"_a = false, "sorts"_a = true, "down"_a = nb::none())
      .def_ro("tile", &Plan::tile)
      .def_ro("down", &Plan::down)
      .def_ro("counts_first", &Plan::counts_first)
      .def_ro("sorts", &Plan::sorts)
      .def("__repr__", [](const Plan& plan) { return name_of(plan); });
  module.def(
      "candidate_tiles",
      [](EngineKind engine, mx::Dtype type, bool transpose,
         std::optional<std::string_view> architecture, bool defaults_only) {
        Problem problem = problem_for(type, false, transpose);
        if (type == mx::uint8) problem.fp8_rows = Fp8Rows::scaled_last;
        auto [tiles, defaults] = architecture_of(engine, architecture).candidates(problem);
        if (defaults_only) tiles.resize(defaults);
        return tiles;
      },
      "engine"_a, "dtype"_a, "transpose"_a, "architecture"_a = nb::none(),
      "defaults_only"_a = false);
  module.def("layer_plan", &layer_plan, "architecture"_a, "tokens"_a, "top_k"_a, "experts"_a,
             "hidden"_a, "intermediate"_a, "dtype"_a);
  module.attr("INVARIANT_TOKENS") = kInvariantTokens;

  nb::class_<Mode>(module, "Mode")
      .def_ro("name", &Mode::name)
      .def_prop_ro("is_quantized",
                   [](const Mode& mode) { return mode.format.layout != Layout::plain; })
      .def_prop_ro("bits", [](const Mode& mode) { return mode.format.bits; })
      .def_prop_ro("group_size", [](const Mode& mode) { return mode.format.group; })
      .def_prop_ro("widths",
                   [](const Mode& mode) { return allowed(mode.format.bits, mode.widths); })
      .def_prop_ro("group_sizes",
                   [](const Mode& mode) { return allowed(mode.format.group, mode.groups); });
  module.def("modes", [] { return std::vector(std::begin(kModes), std::end(kModes)); });
  module.def("activation_kinds", &activation_names);
}

}  // namespace moe
