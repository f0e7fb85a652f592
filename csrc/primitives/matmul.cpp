#include "csrc/primitives/matmul.h"

#include "csrc/choose/choose.h"
#include "csrc/cpu/matmul.h"
#include "portable/tiles.h"

namespace moe {
namespace {

// The order of MOE_MATMUL_OPERANDS. A tiled kernel's table, and the weights, come next.
enum Operand { kX, kIds, kSourceIds, kExpertMap, kUp, kGate = kUp + 5, kTable = kGate + 5 };
enum MatrixOperand { kCodes, kScales, kBiases, kBias, kGlobalScale };

std::string shader_format(const Format& format) {
  constexpr const char* kCodeNames[] = {"integer", "e2m1", "e4m3"};
  return template_id("moe::Format", std::string("moe::Code::") + kCodeNames[int(format.code)],
                     format.bits, format.group, shader_type(format.scale));
}

struct Matmul {
  static constexpr const char* kName = "MoeMatmul";

  SlotLayout layout;
  Tile tile;
  Format up_format;
  std::optional<Format> gate_format;
  bool transpose;
  Activation activation;
  Element out_type;
  MatmulParams fixed;  // All but what depends on the batch.

  const mx::array* weights(const Operands& in) const { return in.back(); }

  int projections() const { return gate_format ? 2 : 1; }

  mx::Shape slot_shape(const Operands& in) const {
    const mx::Shape& x = in[kX]->shape();
    return in[kIds] ? in[kIds]->shape() : mx::Shape(x.begin(), x.end() - layout.source_axes);
  }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = slot_shape(in);
    if (layout.source_axes == 2) shape.push_back(in[kX]->shape(-2));
    if (weights(in)) shape.pop_back();
    shape.push_back(fixed.N);
    return {shape};
  }

  bool fits(const Operands& in) const {
    const auto holds = [&](int first, const Format& format) {
      const int64_t weights = int64_t(layout.experts) * fixed.K * fixed.N;
      return int64_t(in[first + kCodes]->nbytes()) * 8 == weights * format.bits;
    };
    const int width = in[kX]->shape(-1);
    return layout.fits(in[kX], in[kIds], in[kSourceIds]) &&
           (width == fixed.K || width == (fixed.K + 15) / 16 * 16) && holds(kUp, up_format) &&
           (!gate_format || holds(kGate, *gate_format)) &&
           (!weights(in) || weights(in)->shape() == slot_shape(in));
  }

  MatmulParams params(const Operands& in) const {
    MatmulParams p = fixed;
    p.slots = layout.params(in[kX], in[kIds], in[kSourceIds], in[kExpertMap]);
    p.slots_per_output = weights(in) ? weights(in)->shape(-1) : 1;
    p.weight_type = element_of(weights(in));
    return p;
  }

  Shader shader(const Operands& in, const Engine&) const {
    constexpr const char* kActivationNames[] = {"identity", "swiglu", "swiglu_oai", "swiglu_capped",
                                                "geglu",    "situ",   "relu2"};
    const std::string x = shader_type(in[kX]->dtype());
    const std::string matmul = template_id(
        "moe::Matmul", x, shader_type(out_type), shader_format(up_format),
        shader_format(gate_format.value_or(up_format)), gate_format.has_value(),
        std::string("moe::Activation::") + kActivationNames[int(activation)], transpose);
    const auto gemm = [&](const char* file, const std::string& engine, int threads) {
      return Shader{"metal/gemm.metal", file, template_id("gemm", matmul, engine), threads};
    };
    const auto staged = [&](const char* file, const char* engine) {
      // A step holds as many bytes of float32 as it would of a 16-bit type.
      const int depth = std::max(32, tile.bk * 2 / int(in[kX]->itemsize()));
      return gemm(file, template_id(engine, x, tile.bm, tile.bn, depth), threads());
    };

    switch (tile.loop) {
      case Loop::direct:
        return {transpose ? "metal/gemv.metal" : "metal/gevm.metal", nullptr,
                template_id(transpose ? "gemv" : "gevm", matmul), kMostGemvSimds * 32};
      case Loop::vector:
        return gemm("metal/engines/vector.h", template_id("moe::VectorEngine", tile.bm, tile.bn),
                    threads());
      case Loop::simdgroup:
        return staged("metal/engines/simdgroup.h", "moe::SimdgroupEngine");
      case Loop::nax:
        return staged("metal/engines/nax.h", "moe::NaxEngine");
      case Loop::mma:
        return staged("cuda/mma.h", "moe::MmaEngine");
      case Loop::wgmma:
        break;
    }
    const int bits = up_format.bits | gate_format.value_or(up_format).bits;
    const int row_bytes = fixed.K / 8 * (bits & -bits) | 16;
    const int bytes = hopper_shared_bytes(tile);
    Shader shader =
        gemm("cuda/wgmma.h",
             template_id("moe::WgmmaEngine", x, tile.bm, tile.bn, tile.bk, tile.producers,
                         tile.split_k, tile.occupancy, bytes, row_bytes & -row_bytes,
                         fixed.K % tile.bk != 0, fixed.N % 2 == 0),
             threads());
    shader.occupancy = tile.occupancy;
    shader.dynamic_bytes = bytes;
    return shader;
  }

  int threads() const {
    if (tile.loop == Loop::wgmma) return hopper_threads(tile);
    return tile.loop == Loop::vector ? 2 * tile.bn : 128;
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>& out) const {
    const MatmulParams p = params(in);
    if (tile.loop != Loop::direct) {
      const int segment = in[kTable] ? 0 : p.slots.segment();
      const int row_tiles =
          in[kTable] ? SortOptions{tile.bm}.rows(p.slots.count, p.slots.experts) / tile.bm
                     : p.slots.count / segment * ceil_div(segment, tile.bm);
      const int band = choose_band(in[kTable] ? p.slots.count / p.slots.experts : segment, tile);
      const int64_t across = ceil_div(p.N, tile.bn / projections());
      const int64_t tiles = ceil_div(row_tiles, band) * band * across;
      return {GemmParams{p, row_tiles, segment, band}, choose_groups(tile, tiles), threads()};
    }
    const int width = transpose ? kRowsPerSimd / projections() : kGevmColumns;
    const int64_t groups = int64_t(out[0].size() / p.N) * ceil_div(p.N, width);
    const Split split = choose_split(p, up_format, transpose, groups);
    return {GemvParams{p, split.split_slots, split.split_k}, groups,
            32 * split.split_slots * split.split_k};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const auto matrix = [&](const Format& format, int first) {
      return cpu::Matrix{format,
                         data_of<uint8_t>(in[first + kCodes]),
                         data_of<uint8_t>(in[first + kScales]),
                         data_of<uint8_t>(in[first + kBiases]),
                         data_of<uint8_t>(in[first + kBias]),
                         data_of<float>(in[first + kGlobalScale])};
    };
    const MatmulParams p = params(in);
    const cpu::Matmul matmul{
        .params = p,
        .slots = host_slots(p.slots, in[kIds], in[kSourceIds], in[kExpertMap]),
        .x = data_of<uint8_t>(in[kX]),
        .x_type = element_of(in[kX]),
        .up = matrix(up_format, kUp),
        .gate = gate_format ? std::optional(matrix(*gate_format, kGate)) : std::nullopt,
        .transpose = transpose,
        .activation = activation,
        .weights = data_of<uint8_t>(weights(in)),
        .out = data_of<uint8_t>(out[0]),
        .out_type = out_type,
        .int8_activations = engine.int8_activations};
    return [matmul, set = engine.instruction_set] { cpu::run(matmul, set); };
  }

  bool operator==(const Matmul& other) const {
    const auto settings = [](const Matmul& p) {
      return std::tie(p.layout, p.tile, p.up_format, p.gate_format, p.transpose, p.activation,
                      p.out_type);
    };
    return settings(*this) == settings(other) &&
           std::memcmp(&fixed, &other.fixed, sizeof(fixed)) == 0;
  }
};

void append(Arguments& operands, const Matrix* matrix, const Tile& tile) {
  if (!matrix) return operands.resize(operands.size() + kGate - kUp, {});
  const Alignment of_scales = tile.loop == Loop::wgmma ? Alignment::vector : Alignment::element;
  operands.insert(operands.end(), {{matrix->codes, Alignment::vector},
                                   {matrix->scales, of_scales},
                                   {matrix->biases, of_scales},
                                   {matrix->bias, Alignment::element},
                                   {matrix->global_scale, Alignment::element}});
}

}  // namespace

mx::array multiply(Builder& builder, const SlotArrays& slots, const MaybeArray& table,
                   const Matrix& up, const Matrix* gate, const MaybeArray& weights,
                   const MatmulOptions& options) {
  const Matmul op{.layout = slots.layout,
                  .tile = builder.plan.tile,
                  .up_format = up.format,
                  .gate_format = gate ? std::optional(gate->format) : std::nullopt,
                  .transpose = options.transpose,
                  .activation = options.activation,
                  .out_type = element_of(options.out_type),
                  .fixed = {.K = options.transpose ? up.length : up.w_rows,
                            .N = options.transpose ? up.w_rows : up.length,
                            .up = up.params,
                            .gate = gate ? gate->params : MatrixParams{0, 0, 0, 1},
                            .activation = options.activation_params}};
  Arguments operands{{slots.x, Alignment::vector}, slots.ids, slots.source_ids, slots.expert_map};
  append(operands, &up, op.tile);
  append(operands, gate, op.tile);
  if (op.tile.loop != Loop::direct) operands.push_back(table);
  operands.push_back({weights, Alignment::element});
  return apply(builder, op, operands, {options.out_type})[0];
}

}  // namespace moe
