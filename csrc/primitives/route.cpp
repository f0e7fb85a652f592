#include "csrc/primitives/route.h"

#include "csrc/cpu/routing.h"
#include "csrc/primitives/types.h"

namespace moe {
namespace {

struct Route {
  static constexpr const char* kName = "MoeRoute";
  enum Operand { kLogits, kBias, kExpertScale };

  RouteParams fixed;

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = in[kLogits]->shape();
    shape.back() = fixed.top_k;
    return {shape, shape};
  }

  bool fits(const Operands& in) const {
    return std::all_of(in.begin(), in.end(), [&](const mx::array* array) {
      return !array || array->shape(-1) == fixed.experts;
    });
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {{"metal/route.metal"},
            template_id("route", shader_type(in[kLogits]->dtype())),
            kRouteSimds * 32};
  }

  RouteParams params(const Operands& in) const {
    RouteParams p = fixed;
    p.tokens = int(in[kLogits]->size() / p.experts);
    return p;
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>&) const {
    const RouteParams p = params(in);
    return {p, ceil_div(p.tokens, kRouteSimds), kRouteSimds * 32};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine&) const {
    const cpu::Router router{data_of<char>(in[kLogits]), element_of(in[kLogits]),
                             data_of<char>(in[kBias]),   data_of<char>(in[kExpertScale]),
                             data_of<int>(out[0]),       data_of<float>(out[1])};
    return [p = params(in), router] { cpu::route(p, router); };
  }

  bool operator==(const Route& other) const {
    return std::memcmp(&fixed, &other.fixed, sizeof(fixed)) == 0;
  }
};

}  // namespace

std::vector<mx::array> pick_experts(Builder& builder, const RouteParams& p, const mx::array& logits,
                                    const MaybeArray& bias, const MaybeArray& expert_scale) {
  return apply(builder, Route{p},
               {{logits, Alignment::element},
                {bias, Alignment::element},
                {expert_scale, Alignment::element}},
               {mx::int32, mx::float32});
}

}  // namespace moe
