#include "csrc/bindings/bindings.h"

namespace moe {

void bind_routing(nb::module_& module) {
  nb::enum_<Score>(module, "Score")
      .value("softmax", Score::softmax)
      .value("sigmoid", Score::sigmoid)
      .value("sqrt_softplus", Score::sqrt_softplus);
  nb::enum_<Rank>(module, "Rank")
      .value("score", Rank::score)
      .value("rounded", Rank::rounded)
      .value("logit", Rank::logit);
  nb::class_<RouteOptions>(module, "RouteOptions")
      .def(nb::init<Score, Rank, bool, bool, int, bool>())
      .def_ro("score", &RouteOptions::score)
      .def_ro("rank", &RouteOptions::rank)
      .def_ro("ties_to_higher", &RouteOptions::ties_to_higher)
      .def_ro("group_ties_to_higher", &RouteOptions::group_ties_to_higher)
      .def_ro("group_best_of", &RouteOptions::group_best_of)
      .def_ro("losers_score_zero", &RouteOptions::losers_score_zero);
  def_op(module, "route", &route, "logits"_a, "top_k"_a, "bias"_a.none(), "groups"_a.none(),
         "top_groups"_a.none(), "normalize"_a, "scale"_a, "expert_scale"_a.none(), "options"_a);
  def_op(module, "permute", &permute, "x"_a, "table"_a, "sources"_a);
  def_op(module, "unpermute", &unpermute, "rows"_a, "row_to_slot"_a, "slot_to_row"_a,
         "weights"_a.none());
  def_op(module, "unpermute_gradient", &unpermute_gradient, "rows"_a, "row_to_slot"_a, "weights"_a,
         "cotangent"_a);
  def_op(module, "sort_experts", &sort_experts, "op"_a, "ids"_a, "num_experts"_a, "block_size"_a,
         "capacity"_a.none(), "max_rows"_a.none(), "expert_map"_a.none(),
         "fills_with_slot_count"_a);
}

}  // namespace moe
