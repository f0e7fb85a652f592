#include "csrc/primitives/matmul.h"

#include "csrc/cpu/matmul.h"
#include "csrc/plan/plan.h"
#include "csrc/primitives/strides.h"
#include "portable/tiles.h"

namespace moe {
namespace {

// The order of MOE_MATMUL_OPERANDS. A GEMM's table, and the row scales, come next.
enum Operand {
  kX,
  kIds,
  kSourceIds,
  kExpertMap,
  kLoraIds,
  kLoraRows,
  kUp,
  kGate = kUp + 6,
  kTable = kGate + 6
};
enum MatrixOperand { kCodes, kScales, kBiases, kBias, kColumnScales, kLoraB };

std::string name_of(Codes codes) {
  std::string name;
  for (uint64_t letters = uint64_t(codes); letters != 0; letters >>= 8) name += char(letters);
  return name;
}

std::string shader_file(const Format& format) {
  return "formats/" + (format.layout == Layout::plain ? "plain" : name_of(format.codes)) + ".h";
}

std::string shader_format(const Format& format) {
  const std::string name = name_of(format.codes);
  const std::string codes = format.layout == Layout::plain
                                ? template_id("moe::codes::plain", name)
                                : template_id("moe::codes::" + name, format.bits);
  return template_id("moe::Format", codes, format.group, shader_type(format.scale),
                     format.layout == Layout::blocks);
}

bool is_view(const mx::array* array) { return array && !array->flags().row_contiguous; }

// What a node knows of one matrix before its arrays are evaluated.
struct Stack {
  Format format;
  bool is_preshuffled;
  bool codes_in_vectors;
  bool scales_in_vectors;
  int lora_rank;

  // A bit for each of the matrix's operands that is a view which the kernels can read.
  uint32_t strided(const mx::array* const* in) const {
    const auto strides = [](const mx::array* array, bool in_vectors) {
      const bool is_aligned = !in_vectors || array->offset() % int(Alignment::vector) == 0;
      return is_aligned ? stack_strides(*array) : std::nullopt;
    };
    uint32_t bits = 0;
    if (is_view(in[kCodes]) && strides(in[kCodes], codes_in_vectors)) bits |= 1 << kCodes;
    if (is_view(in[kScales]) && !is_preshuffled) {
      // Scales and biases share their offsets.
      const auto own = strides(in[kScales], scales_in_vectors);
      if (own && (!in[kBiases] || own == strides(in[kBiases], scales_in_vectors))) {
        bits |= 1 << kScales | 1 << kBiases;
      }
    }
    if (is_view(in[kBias]) && in[kBias]->ndim() == 2 &&
        std::min(in[kBias]->strides(0), in[kBias]->strides(1)) >= 0 &&
        span_of(*in[kBias]) <= INT_MAX) {
      bits |= 1 << kBias;
    }
    return bits;
  }

  // By now, whatever is still a view is one of those.
  static void follow_strides(const mx::array* const* in, MatrixParams& p) {
    if (is_view(in[kCodes])) {
      const StackStrides codes = *stack_strides(*in[kCodes]);
      p.expert_rows = codes.matrix / in[kCodes]->shape(-1);
      p.row_step = codes.row / in[kCodes]->shape(-1);
    }
    if (is_view(in[kScales])) {
      const StackStrides scales = *stack_strides(*in[kScales]);
      p.expert_stride = scales.matrix;
      p.row_stride = scales.row;
    }
    if (is_view(in[kBias])) {
      p.bias_expert_stride = int(in[kBias]->strides(0));
      p.bias_stride = int(in[kBias]->strides(1));
    }
  }

  bool operator==(const Stack&) const = default;
};

struct Matmul {
  static constexpr const char* kName = "MoeMatmul";

  SlotLayout layout;
  Tile tile;
  int table_rows;  // Of the tiles that the table was sorted for, or 0 with no table.
  bool is_invariant;
  Stack up;
  std::optional<Stack> gate;
  bool transpose;
  Activation activation;
  Element out_type;
  int lora_experts;
  MatmulParams fixed;  // All but what depends on the batch, or on strides.

  bool has_blocks_of_x() const { return tile.loop && tile.loop->fp8_rows == Fp8Rows::in_blocks; }

  const mx::array* row_scales(const Operands& in) const {
    return has_blocks_of_x() ? nullptr : in.back();
  }

  int projections() const { return gate ? 2 : 1; }

  int out_width() const {
    return gate && activation == Activation::identity ? 2 * fixed.N : fixed.N;
  }

  mx::Shape slot_shape(const Operands& in) const {
    const mx::Shape& x = in[kX]->shape();
    return in[kIds] ? in[kIds]->shape() : mx::Shape(x.begin(), x.end() - layout.source_axes);
  }

  std::vector<mx::Shape> shapes(const Operands& in) const {
    mx::Shape shape = slot_shape(in);
    if (layout.source_axes == 2) shape.push_back(in[kX]->shape(-2));
    if (row_scales(in)) shape.pop_back();
    shape.push_back(out_width());
    return {shape};
  }

  bool fits(const Operands& in) const {
    const auto holds = [&](int first, const Stack& stack) {
      const int64_t weights = int64_t(layout.experts) * fixed.K * fixed.N;
      const mx::array* b = in[first + kLoraB];
      return int64_t(in[first + kCodes]->nbytes()) * 8 == weights * stack.format.bits &&
             (!b || (b->shape(0) >= lora_experts && b->shape(transpose ? 1 : 2) == fixed.N &&
                     b->shape(transpose ? 2 : 1) == stack.lora_rank));
    };
    const int width = in[kX]->shape(-1);
    return layout.fits(in[kX], in[kIds], in[kSourceIds]) &&
           (width == fixed.K || width == (fixed.K + 15) / 16 * 16) && holds(kUp, up) &&
           (!gate || holds(kGate, *gate)) &&
           (!row_scales(in) || row_scales(in)->shape() == slot_shape(in)) &&
           (!has_blocks_of_x() ||
            in.back()->shape() == mx::Shape{in[kX]->shape(0), int(ceil_div(width, kFp8Block))});
  }

  uint32_t strided(const Operands& in) const {
    return up.strided(&in[kUp]) << kUp | (gate ? gate->strided(&in[kGate]) << kGate : 0);
  }

  MatmulParams params(const Operands& in) const {
    MatmulParams p = fixed;
    p.slots = layout.params(in[kX], in[kIds], in[kSourceIds], in[kExpertMap]);
    p.slots_per_output = row_scales(in) ? row_scales(in)->shape(-1) : 1;
    p.row_scale_type = element_of(row_scales(in));
    Stack::follow_strides(&in[kUp], p.up);
    Stack::follow_strides(&in[kGate], p.gate);
    return p;
  }

  Shader shader(const Operands& in, const Engine&) const {
    const Format& gate_format = (gate ? *gate : up).format;
    const std::string x =
        in[kX]->dtype() == mx::uint8 ? shader_type(Element::e4m3) : shader_type(in[kX]->dtype());
    const mx::array* b = in[kUp + kLoraB] ? in[kUp + kLoraB] : in[kGate + kLoraB];
    const std::string lora = template_id("moe::Lora", shader_type(b ? b->dtype() : mx::float32),
                                         up.lora_rank, gate ? gate->lora_rank : 0);
    const std::string matmul =
        template_id("moe::Matmul", x, shader_type(out_type), shader_format(up.format),
                    shader_format(gate_format), gate.has_value(),
                    "moe::activation::" + activation_names()[int(activation)], transpose,
                    tile.loop && row_scales(in), lora);
    return matmul_shader(tile, {.matmul = matmul,
                                .files = {shader_file(up.format), shader_file(gate_format)},
                                .x = x,
                                .x_bytes = int(in[kX]->itemsize()),
                                .bits = up.format.bits | gate_format.bits,
                                .transpose = transpose,
                                .K = fixed.K,
                                .N = fixed.N});
  }

  Dispatch dispatch(const Operands& in, const std::vector<mx::array>& out) const {
    const MatmulParams p = params(in);
    Dispatch made = tile.loop ? gemm_dispatch(p) : gemv_dispatch(p, out[0]);
    made.by_expert = (1u << kTable) - (1u << kUp);
    made.experts_read =
        std::min(1.0, double(p.slots.count / p.slots.rows_per_id) / p.slots.experts);
    return made;
  }

  Dispatch gemm_dispatch(const MatmulParams& p) const {
    const int segment = table_rows ? 0 : p.slots.segment();
    const int row_tiles = table_rows ? table_tiles(p.slots, table_rows)
                                     : p.slots.count / segment * ceil_div(segment, tile.bm);
    const int band = std::min(tile.band, row_tiles);
    const int parts = std::max<int>(1, ceil_div(table_rows, tile.bm));
    int64_t groups =
        ceil_div(row_tiles, band) * band * ceil_div(p.N, tile.bn / projections()) * parts;
    if (tile.loop->most_groups) groups = std::min<int64_t>(groups, tile.loop->most_groups(tile));
    return {GemmParams{p, row_tiles, segment, band, parts}, groups, tile.loop->threads(tile)};
  }

  Dispatch gemv_dispatch(const MatmulParams& p, const mx::array& out) const {
    const int width = transpose ? kRowsPerSimd / projections() : kGevmColumns;
    const auto [split_slots, split_k] = choose_split(p, up.format, transpose, tile.split_k);
    return {GemvParams{p, split_slots, split_k},
            int64_t(out.size() / out_width()) * ceil_div(p.N, width), 32 * split_slots * split_k};
  }

  std::function<void()> cpu_task(const Operands& in, std::vector<mx::array>& out,
                                 const Engine& engine) const {
    const auto matrix = [&](const Stack& stack, int first) {
      return cpu::Matrix{stack.format,
                         data_of<uint8_t>(in[first + kCodes]),
                         data_of<uint8_t>(in[first + kScales]),
                         data_of<uint8_t>(in[first + kBiases]),
                         data_of<uint8_t>(in[first + kBias]),
                         data_of<float>(in[first + kColumnScales]),
                         data_of<uint8_t>(in[first + kLoraB]),
                         element_of(in[first + kLoraB]),
                         stack.lora_rank};
    };
    const MatmulParams p = params(in);
    const cpu::Matmul matmul{.params = p,
                             .slots = host_slots(p.slots, in[kIds], in[kSourceIds], in[kExpertMap]),
                             .x = data_of<uint8_t>(in[kX]),
                             .x_type = element_of(in[kX]),
                             .up = matrix(up, kUp),
                             .gate = gate ? std::optional(matrix(*gate, kGate)) : std::nullopt,
                             .transpose = transpose,
                             .activation = activation,
                             .row_scales = data_of<uint8_t>(row_scales(in)),
                             .out = data_of<uint8_t>(out[0]),
                             .out_type = out_type,
                             .int8_activations = engine.int8_activations,
                             .is_invariant = is_invariant,
                             .lora_ids = data_of<uint32_t>(in[kLoraIds]),
                             .lora_rows = data_of<float>(in[kLoraRows])};
    return [matmul, set = engine.instruction_set] { cpu::run(matmul, set); };
  }

  bool operator==(const Matmul& other) const {
    const auto settings = [](const Matmul& p) {
      return std::tie(p.layout, p.tile, p.table_rows, p.lora_experts, p.is_invariant, p.up, p.gate,
                      p.transpose, p.activation, p.out_type);
    };
    return settings(*this) == settings(other) &&
           std::memcmp(&fixed, &other.fixed, sizeof(fixed)) == 0;
  }
};

// Adds the matrix's operands, or leaves their places empty.
std::optional<Stack> append(Arguments& operands, const Matrix* matrix, const MatmulOptions& options,
                            const Builder& builder) {
  if (!matrix) {
    operands.resize(operands.size() + kGate - kUp, {});
    return std::nullopt;
  }
  const bool scales_in_vectors = options.tile.loop && options.tile.loop->loads_scales_as_vectors;
  const Alignment of_scales = scales_in_vectors ? Alignment::vector : Alignment::element;
  operands.insert(operands.end(), {{matrix->codes, Alignment::vector},
                                   {matrix->scales, of_scales},
                                   {matrix->biases, of_scales},
                                   {matrix->bias, Alignment::element},
                                   {matrix->column_scales, Alignment::element},
                                   {matrix->lora_b, Alignment::vector}});
  return Stack{matrix->format, matrix->is_preshuffled, builder.engine.runs_shaders(),
               scales_in_vectors,
               matrix->lora_b ? matrix->lora_b->shape(options.transpose ? 2 : 1) : 0};
}

}  // namespace

const std::vector<std::string>& activation_names() {
#define MOE_NAME(name) #name,
  static const std::vector<std::string> names{MOE_ACTIVATIONS(MOE_NAME)};
#undef MOE_NAME
  return names;
}

mx::array multiply(Builder& builder, const SlotArrays& slots, const MaybeTable& table,
                   const Matrix& up, const Matrix* gate, const MaybeArray& row_scales,
                   const MatmulOptions& options) {
  Arguments operands{
      {slots.x, Alignment::vector}, slots.ids, slots.source_ids, slots.expert_map, {}, {}};
  if (options.lora_rows) {
    operands[kLoraIds] = *slots.lora_ids;
    operands[kLoraRows] = {*options.lora_rows, Alignment::vector};
  }
  const MaybeArray& lora_b = gate && gate->lora_b ? gate->lora_b : up.lora_b;
  const Matmul op{.layout = slots.layout,
                  .tile = options.tile,
                  .table_rows = options.tile.loop && table ? table->tile_rows : 0,
                  .is_invariant = builder.plan.is_invariant,
                  .up = *append(operands, &up, options, builder),
                  .gate = append(operands, gate, options, builder),
                  .transpose = options.transpose,
                  .activation = options.activation,
                  .out_type = element_of(options.out_type),
                  .lora_experts = lora_b ? lora_b->shape(0) : 0,
                  .fixed = {.K = options.transpose ? up.length : up.rows,
                            .N = options.transpose ? up.rows : up.length,
                            .up = up.params,
                            .gate = gate ? gate->params : MatrixParams{.rows_per_scale = 1},
                            .activation = options.activation_params}};
  if (op.tile.loop) operands.push_back(table ? Argument(table->array) : Argument());
  operands.push_back({row_scales, Alignment::element});
  return apply(builder, op, operands, {options.out_type})[0];
}

}  // namespace moe
