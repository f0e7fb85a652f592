#include "csrc/primitives/product.h"

#include "csrc/choose/choose.h"
#include "csrc/cpu/product.h"
#include "metal/portable/tiles.h"

namespace moe {
namespace {

// The order of MOE_PRODUCT_OPERANDS. A tiled kernel's table, and the weights, come next.
enum Operand { kX, kIds, kSourceIds, kExpertMap, kUp, kGate = kUp + 5, kTable = kGate + 5 };
enum MatrixOperand { kCodes, kScales, kBiases, kBias, kGlobalScale };

std::string shader_format(const Format& format) {
  constexpr const char* kCodeNames[] = {"integer", "e2m1", "e4m3"};
  return template_id("moe::Format", std::string("moe::Code::") + kCodeNames[int(format.code)],
                     format.bits, format.group, shader_type(format.scale));
}

struct Product {
  static constexpr const char* kName = "MoeProduct";

  SlotLayout layout;
  Tile tile;
  Format up_format;
  std::optional<Format> gate_format;
  bool lines_are_columns;
  Activation activation;
  Element out_type;
  ProductParams fixed;  // All but what depends on the batch.

  const mx::array* weights(const Operands& in) const { return in.back(); }

  int sides() const { return gate_format ? 2 : 1; }

  mx::Shape slot_shape(const Operands& in) const {
    const mx::Shape& x = in[kX]->shape();
    return in[kIds] ? in[kIds]->shape() : mx::Shape(x.begin(), x.end() - layout.source_axes);
  }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = slot_shape(in);
    if (layout.source_axes == 2) shape.push_back(in[kX]->shape(-2));
    if (weights(in)) shape.pop_back();
    shape.push_back(fixed.columns);
    return {shape};
  }

  bool fits(const Operands& in) const {
    const auto holds = [&](int first, const Format& format) {
      const int64_t weights = int64_t(layout.experts) * fixed.inner * fixed.columns;
      return int64_t(in[first + kCodes]->nbytes()) * 8 == weights * format.bits;
    };
    const int width = in[kX]->shape(-1);
    return layout.fits(in[kX], in[kIds], in[kSourceIds]) &&
           (width == fixed.inner || width == (fixed.inner + 15) / 16 * 16) &&
           holds(kUp, up_format) && (!gate_format || holds(kGate, *gate_format)) &&
           (!weights(in) || weights(in)->shape() == slot_shape(in));
  }

  ProductParams params(const Operands& in) const {
    ProductParams p = fixed;
    p.slots = layout.params(in[kX], in[kIds], in[kSourceIds], in[kExpertMap]);
    p.slots_per_output = weights(in) ? weights(in)->shape(-1) : 1;
    p.weight_type = element_of(weights(in));
    return p;
  }

  Shader shader(const Operands& in, const Engine&) const {
    constexpr const char* kActivationNames[] = {"identity", "swiglu", "swiglu_oai", "swiglu_capped",
                                                "geglu",    "situ",   "relu2"};
    const std::string x = shader_type(in[kX]->dtype());
    const std::string product = template_id(
        "moe::Product", x, shader_type(out_type), shader_format(up_format),
        shader_format(gate_format.value_or(up_format)), gate_format.has_value(),
        std::string("moe::Activation::") + kActivationNames[int(activation)], lines_are_columns);
    const auto tiled = [&](const char* file, const std::string& engine, int threads) {
      return Shader{"metal/tiled.metal", file, template_id("tiled", product, engine), threads};
    };
    const auto staged = [&](const char* file, const char* engine) {
      // A step holds as many bytes of float32 as it would of a 16-bit type.
      const int depth = std::max(32, tile.depth * 2 / int(in[kX]->itemsize()));
      return tiled(file, template_id(engine, x, tile.rows, tile.lines, depth), threads());
    };

    switch (tile.loop) {
      case Loop::direct:
        return {lines_are_columns ? "metal/matvec.metal" : "metal/vecmat.metal", nullptr,
                template_id(lines_are_columns ? "matvec" : "vecmat", product),
                kMostMatvecSimds * 32};
      case Loop::vector:
        return tiled("metal/engines/vector.h",
                     template_id("moe::VectorEngine", tile.rows, tile.lines), threads());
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
    const int line_bytes = fixed.inner / 8 * (bits & -bits) | 16;
    const int bytes = hopper_shared_bytes(tile);
    Shader shader =
        tiled("cuda/wgmma.h",
              template_id("moe::WgmmaEngine", x, tile.rows, tile.lines, tile.depth, tile.copiers,
                          tile.ways, tile.resident, bytes, line_bytes & -line_bytes,
                          fixed.inner % tile.depth != 0, fixed.columns % 2 == 0),
              threads());
    shader.resident = tile.resident;
    shader.dynamic_bytes = bytes;
    return shader;
  }

  int threads() const {
    if (tile.loop == Loop::wgmma) return hopper_threads(tile);
    return tile.loop == Loop::vector ? 2 * tile.lines : 128;
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>& out) const {
    const ProductParams p = params(in);
    if (tile.loop != Loop::direct) {
      const int run = in[kTable] ? 0 : p.slots.run();
      const int row_tiles =
          in[kTable] ? SortOptions{tile.rows}.rows(p.slots.count, p.slots.experts) / tile.rows
                     : p.slots.count / run * ceil_div(run, tile.rows);
      const int band = choose_band(in[kTable] ? p.slots.count / p.slots.experts : run, tile);
      const int64_t across = ceil_div(p.columns, tile.lines / sides());
      const int64_t tiles = ceil_div(row_tiles, band) * band * across;
      return {TiledParams{p, row_tiles, run, band}, choose_groups(tile, tiles), threads()};
    }
    const int width = lines_are_columns ? kLinesPerSimd / sides() : kVecmatColumns;
    const int64_t groups = int64_t(out[0].size() / p.columns) * ceil_div(p.columns, width);
    const Split split = choose_split(p, up_format, lines_are_columns, groups);
    return {MatvecParams{p, split.slot_ways, split.k_ways}, groups,
            32 * split.slot_ways * split.k_ways};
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
    const ProductParams p = params(in);
    const cpu::Product product{
        .params = p,
        .slots = host_slots(p.slots, in[kIds], in[kSourceIds], in[kExpertMap]),
        .x = data_of<uint8_t>(in[kX]),
        .x_type = element_of(in[kX]),
        .up = matrix(up_format, kUp),
        .gate = gate_format ? std::optional(matrix(*gate_format, kGate)) : std::nullopt,
        .lines_are_columns = lines_are_columns,
        .activation = activation,
        .weights = data_of<uint8_t>(weights(in)),
        .out = data_of<uint8_t>(out[0]),
        .out_type = out_type,
        .int8_activations = engine.int8_activations};
    return [product, set = engine.instruction_set] { cpu::run(product, set); };
  }

  bool operator==(const Product& other) const {
    const auto settings = [](const Product& p) {
      return std::tie(p.layout, p.tile, p.up_format, p.gate_format, p.lines_are_columns,
                      p.activation, p.out_type);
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
                   const ProductOptions& options) {
  const Product op{.layout = slots.layout,
                   .tile = builder.plan.tile,
                   .up_format = up.format,
                   .gate_format = gate ? std::optional(gate->format) : std::nullopt,
                   .lines_are_columns = options.lines_are_columns,
                   .activation = options.activation,
                   .out_type = element_of(options.out_type),
                   .fixed = {.inner = options.lines_are_columns ? up.length : up.lines,
                             .columns = options.lines_are_columns ? up.lines : up.length,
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
