#include "csrc/primitives/backward.h"

#include "csrc/cpu/gradient.h"
#include "csrc/primitives/matmul.h"

namespace moe {
namespace {

template <typename Params>
bool same_bytes(const Params& a, const Params& b) {
  return std::memcmp(&a, &b, sizeof(Params)) == 0;
}

struct ActivationGradient {
  static constexpr const char* kName = "MoeActivationGradient";
  enum Operand { kProjected, kUnweighted, kWeights };

  Activation activation;
  bool is_gated;
  ActivationGradientParams params;

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape planes = in[kUnweighted]->shape(), slots(planes.begin(), planes.end() - 1);
    planes.insert(planes.begin(), is_gated ? kGatePlane + 1 : kGatePlane);
    return {planes, slots};
  }

  bool fits(const Operands& in) const {
    const size_t size = size_t(params.slots) * params.columns;
    return in[kUnweighted]->size() == size && in[kProjected]->size() == size * (is_gated ? 2 : 1) &&
           (!in[kWeights] || in[kWeights]->size() == size_t(params.slots));
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {{"metal/activation_gradient.metal"},
            template_id("activation_gradient", shader_type(in[kProjected]->dtype()), is_gated,
                        "moe::activation::" + activation_names()[int(activation)]),
            kGradientThreads};
  }

  Dispatch dispatch(const Operands&, const std::vector<mx::array>&) const {
    return {params, ceil_div(params.slots, kGradientThreads / 32), kGradientThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const cpu::ActivationGradient job{params,
                                      activation,
                                      is_gated,
                                      element_of(in[kProjected]),
                                      data_of<char>(in[kProjected]),
                                      data_of<char>(in[kUnweighted]),
                                      data_of<char>(in[kWeights]),
                                      data_of<char>(out[0]),
                                      data_of<float>(out[1])};
    return [job, set = engine.instruction_set] { cpu::run(job, set); };
  }

  bool operator==(const ActivationGradient& other) const {
    return activation == other.activation && is_gated == other.is_gated &&
           same_bytes(params, other.params);
  }
};

struct OuterSums {
  static constexpr const char* kName = "MoeOuterSums";
  enum Operand { kWide, kThin, kWeights, kTable, kIds };

  SlotParams slots;
  OuterSumsParams params;
  Element out_type;

  std::vector<mx::Shape> shapes(const Operands&) const {
    const OuterSumsParams& p = params;
    return {{p.experts, p.is_transposed ? p.wide : p.thin, p.is_transposed ? p.thin : p.wide}};
  }

  bool fits(const Operands& in) const {
    const size_t count = slots.count;
    return in[kIds]->size() * slots.rows_per_id == count &&
           in[kThin]->size() == count * params.thin_stride &&
           in[kWide]->size() * params.slots_per_wide_row == count * params.wide &&
           (!in[kWeights] || in[kWeights]->size() == count);
  }

  Shader shader(const Operands& in, const Engine&) const {
    return {{"metal/outer_sums.metal"},
            template_id("outer_sums", shader_type(in[kWide]->dtype()), shader_type(out_type)),
            kGradientThreads};
  }

  Dispatch dispatch(const Operands&, const std::vector<mx::array>&) const {
    const int64_t blocks = ceil_div(params.thin, kOuterThin) * ceil_div(params.wide, kOuterWide);
    return {params, params.experts * blocks, kGradientThreads};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const cpu::OuterSums job{params,
                             host_slots(slots, in[kIds], nullptr, nullptr),
                             data_of<char>(in[kWide]),
                             element_of(in[kWide]),
                             data_of<char>(in[kThin]),
                             element_of(in[kThin]),
                             data_of<char>(in[kWeights]),
                             data_of<char>(out[0]),
                             out_type};
    return [job, set = engine.instruction_set] { cpu::run(job, set); };
  }

  bool operator==(const OuterSums& other) const {
    return out_type == other.out_type && same_bytes(slots, other.slots) &&
           same_bytes(params, other.params);
  }
};

}  // namespace

std::pair<mx::array, mx::array> activation_gradient(Builder& builder, const mx::array& projected,
                                                    const mx::array& unweighted,
                                                    const MaybeArray& weights,
                                                    Activation activation,
                                                    ActivationParams params) {
  const int columns = unweighted.shape(-1);
  const ActivationGradient op{
      activation,
      projected.shape(-1) != columns,
      {int(unweighted.size() / columns), columns, element_of(pointer_to(weights)), params}};
  const std::vector<mx::array> made = apply(builder, op,
                                            {{projected, Alignment::vector},
                                             {unweighted, Alignment::vector},
                                             {weights, Alignment::element}},
                                            {unweighted.dtype(), mx::float32});
  return {made[0], made[1]};
}

mx::array sum_outer_products(Builder& builder, const SlotArrays& slots, const MaybeTable& table,
                             const mx::array& thin, const MaybeArray& weights,
                             const OuterOptions& options) {
  const SlotParams own = slots.params();
  const OuterSums op{own,
                     {.experts = own.experts,
                      .slots_per_wide_row = own.ids_per_source,
                      .wide = slots.x->shape(-1),
                      .thin = options.thin,
                      .first_thin = options.first_thin,
                      .thin_stride = thin.shape(-1),
                      .is_transposed = options.is_transposed,
                      .row_tiles = table ? table_tiles(own, table->tile_rows) : 0,
                      .weight_type = element_of(pointer_to(weights)),
                      .scale = options.scale},
                     element_of(options.type)};
  return apply(builder, op,
               {{slots.x, Alignment::vector},
                {thin, Alignment::element},
                {weights, Alignment::element},
                table ? Argument(table->array) : Argument(),
                slots.ids},
               {options.type})[0];
}

}  // namespace moe
